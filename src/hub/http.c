#include "hub/http.h"

#include <ctype.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/system.h"
#include "hub/hub.h"

/* Less than this in a timeout counts as silence, so that a trickle cannot hold us for ever. */
enum { LEAST_PROGRESS = 1024 };

/* A server that ignores ranges sends a file's start again for each, which only a short one can afford. */
enum { MOST_SKIPPED = 16 << 20 };

/* The hub's windows last 300 s. A request gives up after so many of them without progress. */
enum { LONGEST_WINDOW = 3600, MOST_WINDOWS = 4 };

static void (*announce_wait)(double seconds);

struct http_attempt {
    struct http_request *request;
    uint64_t first, position; /* the offset asked for, and that of the reply's next byte */
    curl_off_t heard;         /* bytes that had arrived when the deadline was set */
    double deadline;
    bool refused; /* we ended the transfer, and the error message says why */
};

enum http_outcome { DONE, TRY_AGAIN, FAILED };

static bool is_success(long status)
{
    return status == 200 || status == 206;
}

static bool is_cancelled(const struct http_request *request)
{
    return request->cancelled && *request->cancelled;
}

static uint64_t end_of(const struct http_request *request)
{
    return request->end ? request->end : request->size;
}

/* A request for headers need not follow the hub to its storage. */
static bool is_described(const struct http_request *request)
{
    return !request->receive && request->reply.status < 400 && *request->origin.etag && *request->origin.size;
}

/* Keeps the value if `line` is the header `name`. It may reach a terminal, so control codes go. */
static void keep_header(const char *line, size_t length, const char *name, char *value, size_t capacity)
{
    size_t start = strlen(name), count = 0;
    if (length < start || strncasecmp(line, name, start) != 0)
        return;
    for (size_t i = start; i < length && count + 1 < capacity; i++)
        if (line[i] >= ' ' && line[i] <= '~' && (count > 0 || line[i] != ' '))
            value[count++] = line[i];
    value[count] = '\0';
}

static size_t on_header(char *line, size_t one, size_t length, void *context)
{
    struct http_attempt *attempt = context;
    struct http_reply *reply = &attempt->request->reply;
    const char *space = memchr(line, ' ', length);
    if (length > 5 && memcmp(line, "HTTP/", 5) == 0 && space) { /* each redirect starts a new reply */
        *reply = (struct http_reply){0};
        for (size_t i = space - line + 1; i < length && isdigit((uint8_t)line[i]) && reply->status < 100; i++)
            reply->status = reply->status * 10 + line[i] - '0';
        attempt->position = reply->status == 206 ? attempt->first : 0;
    }
    keep_header(line, length, "X-Error-Code:", reply->code, sizeof reply->code);
    keep_header(line, length, "X-Error-Message:", reply->message, sizeof reply->message);
    keep_header(line, length, "Link:", reply->link, sizeof reply->link);
    keep_header(line, length, "RateLimit:", reply->rate_limit, sizeof reply->rate_limit);
    keep_header(line, length, "ETag:", reply->etag, sizeof reply->etag);
    keep_header(line, length, "Content-Length:", reply->length, sizeof reply->length);
    keep_header(line, length, "Content-Range:", reply->range, sizeof reply->range);
    struct http_origin *origin = &attempt->request->origin;
    keep_header(line, length, "X-Repo-Commit:", origin->commit, sizeof origin->commit);
    keep_header(line, length, "X-Linked-Etag:", origin->etag, sizeof origin->etag);
    keep_header(line, length, "X-Linked-Size:", origin->size, sizeof origin->size);
    return length <= 2 && is_described(attempt->request) ? 0 : one * length;
}

static bool check_range(const struct http_attempt *attempt)
{
    const struct http_request *request = attempt->request;
    if (request->reply.status == 200)
        return !request->end || attempt->first <= MOST_SKIPPED ||
               failure(
                   "%s ignores range requests; fetch the model on rank 0's machine with `yoke pull --whole`, "
                   "and it streams to the others from there",
                   request->url);
    char start[32];
    int length = snprintf(start, sizeof start, "bytes %llu-", (unsigned long long)attempt->first);
    return strncmp(request->reply.range, start, length) == 0 ||
           failure("%s sent the range '%s' when asked for %s; a mirror or proxy may be altering it",
                   request->url, request->reply.range, start);
}

static size_t on_body(char *data, size_t one, size_t size, void *context)
{
    struct http_attempt *attempt = context;
    struct http_request *request = attempt->request;
    if (!is_success(request->reply.status) || !request->receive)
        return 0;
    if ((attempt->refused = !check_range(attempt)))
        return 0;
    /* A server that ignores the range sends again what we have, and goes on beyond what we want. */
    size_t known = smaller(request->offset - attempt->position, size);
    size_t taken = request->end ? smaller(request->end - attempt->position, size) : size;
    attempt->position += taken;
    if (request->size && attempt->position > request->size) {
        error_set("%s is longer than the hub's listing says", request->url);
        attempt->refused = true;
    } else if (known < taken) {
        attempt->refused = !request->receive(request->context, request->offset, data + known, taken - known);
        request->offset = attempt->position;
    }
    return attempt->refused ? 0 : one * taken;
}

static int on_tick(void *context, curl_off_t total, curl_off_t heard, curl_off_t to_send, curl_off_t sent)
{
    (void)total, (void)to_send, (void)sent;
    struct http_attempt *attempt = context;
    if (heard - attempt->heard >= LEAST_PROGRESS) {
        attempt->heard = heard;
        attempt->deadline = clock_now() + attempt->request->timeout;
    }
    return clock_now() > attempt->deadline || is_cancelled(attempt->request);
}

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

CURL *http_create_handle(bool secure)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    CURL *curl = curl_easy_init();
    if (!curl) {
        error_set("cannot start libcurl");
        return NULL;
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "yoke/" YOKE_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, secure ? "https" : "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS, (long)(CURLPROTO_HTTPS | (secure ? 0 : CURLPROTO_HTTP)));
#endif
    return curl;
}

static bool open_handle(struct http *http)
{
    const struct hub_settings *settings = http->settings;
    CURL *curl = http->curl = http_create_handle(strncmp(settings->endpoint, "https:", 6) == 0);
    if (!curl)
        return false;
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    if (settings->authority_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->authority_file);
    if (settings->authority_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->authority_folder);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    return true;
}

static enum http_outcome judge_status(const struct http_request *request)
{
    const struct http_reply *reply = &request->reply;
    error_set("%s answers HTTP %ld%s%s%s", request->url, reply->status, *reply->message ? ": " : "",
              reply->message, reply->status == 429 ? " (too many requests: wait, or set HF_TOKEN)" : "");
    return reply->status == 408 || reply->status == 429 || reply->status >= 500 ? TRY_AGAIN : FAILED;
}

static enum http_outcome judge_transfer(const struct http_request *request, CURLcode code, const char *detail)
{
    switch (code) {
    case CURLE_OK:
        if (request->offset >= end_of(request))
            return DONE;
        error_set("%s ends early", request->url);
        return TRY_AGAIN;
    case CURLE_ABORTED_BY_CALLBACK:
    case CURLE_OPERATION_TIMEDOUT:
        error_set("%s was silent for %g s", request->url, request->timeout);
        return TRY_AGAIN;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        error_set("cannot trust %s: %s; SSL_CERT_FILE names the certificates to trust", request->url, detail);
        return FAILED;
    default:
        error_set("cannot get %s: %s", request->url, detail);
        bool lasting = code == CURLE_URL_MALFORMAT || code == CURLE_UNSUPPORTED_PROTOCOL ||
                       code == CURLE_TOO_MANY_REDIRECTS;
        return lasting ? FAILED : TRY_AGAIN;
    }
}

static enum http_outcome try_once(const struct http *http, struct http_request *request)
{
    CURL *curl = http->curl;
    request->reply = (struct http_reply){0};
    request->origin = (struct http_origin){0};
    request->offset = request->size ? request->offset : 0;
    struct http_attempt attempt = {
        .request = request, .first = request->offset, .deadline = clock_now() + request->timeout};
    char range[48], detail[CURL_ERROR_SIZE] = "";
    int length = snprintf(range, sizeof range, "%llu-", (unsigned long long)request->offset);
    if (request->end)
        snprintf(range + length, sizeof range - length, "%llu", (unsigned long long)request->end - 1);
    curl_easy_setopt(curl, CURLOPT_URL, request->address ? request->address : request->url);
    /* libcurl withholds the token when a redirect changes the host, port or scheme. */
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request->address ? NULL : http->settings->token);
    curl_easy_setopt(curl, request->receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->offset || request->end ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)(request->timeout * 1000) + 1);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &attempt);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &attempt);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &attempt);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
    if (attempt.refused)
        return FAILED;
    if (is_described(request) || (request->size && request->offset == end_of(request)))
        return DONE;
    if (!is_success(request->reply.status) && (code == CURLE_OK || code == CURLE_WRITE_ERROR))
        return judge_status(request);
    return judge_transfer(request, code, *detail ? detail : curl_easy_strerror(code));
}

static bool pause_for(const struct http_request *request, double seconds)
{
    for (double end = clock_now() + seconds; clock_now() < end && !is_cancelled(request);)
        poll(NULL, 0, 20);
    return !is_cancelled(request);
}

static void keep_address(const struct http *http, struct http_request *request)
{
    const char *endpoint = http->settings->endpoint, *address = NULL;
    curl_easy_getinfo(http->curl, CURLINFO_EFFECTIVE_URL, &address);
    size_t length = strlen(endpoint);
    long redirects = 0;
    curl_easy_getinfo(http->curl, CURLINFO_REDIRECT_COUNT, &redirects);
    if (redirects && address && !(strncmp(address, endpoint, length) == 0 && address[length] == '/'))
        request->address = format_text("%s", address);
}

/* One attempt, or two if the kept address fails. */
static enum http_outcome try_either(const struct http *http, struct http_request *request)
{
    if (request->address) {
        enum http_outcome outcome = try_once(http, request);
        if (outcome == DONE || is_success(request->reply.status) || is_cancelled(request))
            return outcome;
        free(request->address);
        request->address = NULL;
    }
    enum http_outcome outcome = try_once(http, request);
    if (request->keeps_address && is_success(request->reply.status))
        keep_address(http, request);
    return outcome;
}

/* The seconds until the next window, from a header such as `"resolvers";r=0;t=55`, or 0. */
static double window_remainder(const struct http_reply *reply)
{
    long seconds = -1, remaining = -1;
    for (const char *at = reply->rate_limit; (at = strchr(at, ';')) && (seconds < 0 || remaining != 0);) {
        at += 1 + strspn(at + 1, " ");
        if (strncmp(at, "r=", 2) == 0) {
            remaining = strtol(at + 2, NULL, 10);
            seconds = -1;
        } else if (strncmp(at, "t=", 2) == 0) {
            seconds = strtol(at + 2, NULL, 10);
        }
    }
    bool valid = reply->status == 429 && remaining == 0 && seconds >= 0 && seconds <= LONGEST_WINDOW;
    return valid ? (double)seconds + 1 : 0; /* the hub rounds down */
}

void hub_on_rate_limit(void (*announce)(double seconds))
{
    announce_wait = announce;
}

static void announce_once(double seconds)
{
    static _Atomic double quiet_until;
    double now = clock_now(), before = quiet_until;
    if (announce_wait && now >= before &&
        atomic_compare_exchange_strong(&quiet_until, &before, now + seconds))
        announce_wait(seconds);
}

bool http_get(struct http *http, struct http_request *request)
{
    if (!http->curl && !open_handle(http))
        return false;
    double deadline = clock_now() + request->patience;
    for (int failures = 0, windows = 0;; failures++) {
        uint64_t before = request->offset;
        enum http_outcome outcome = try_either(http, request);
        if (outcome != TRY_AGAIN)
            return outcome == DONE;
        if (request->size && request->offset - before >= LEAST_PROGRESS) {
            deadline = clock_now() + request->patience;
            failures = windows = 0;
        }
        curl_off_t asked = 0;
        curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &asked);
        double pause = asked > 0 ? (double)asked : 0.0625 * (1 << smaller(failures, 7));
        double remainder = window_remainder(&request->reply);
        if (remainder > 0 && request->patience > 0 && windows++ < MOST_WINDOWS) {
            pause = remainder;
            deadline = clock_now() + pause + request->patience;
            announce_once(pause);
        }
        if (clock_now() + pause > deadline || !pause_for(request, pause))
            return false;
    }
}

void http_close(struct http *http)
{
    curl_easy_cleanup(http->curl);
    http->curl = NULL;
}

void http_escape(struct buffer *url, const char *text, const char *keep)
{
    for (; *text; text++) {
        bool plain =
            (isascii((uint8_t)*text) && isalnum(*text)) || strchr("-._~", *text) || strchr(keep, *text);
        buffer_print(url, plain ? "%c" : "%%%02X", (uint8_t)*text);
    }
}
