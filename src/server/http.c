#include "server/http.h"

#include <microhttpd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/system.h"
#include "base/text.h"
#include "server/access.h"
#include "server/routes.h"

enum { LARGEST_BODY = 32 << 20, LONGEST_DISCARDED = 512 << 20 };

/* A connection's buffers and the used part of its stack are reserved in the requests' memory. */
enum { MOST_CONNECTIONS = 512, FEWEST_CONNECTIONS = 8, CONNECTION_BYTES = 96 << 10 };

#ifdef YOKE_SANITIZED
enum { STACK_BYTES = 8 << 20 };
#else
enum { STACK_BYTES = 2 << 20 };
#endif

/* In seconds: for a client that sends nothing, for one that reads nothing, and for the last replies. */
enum { IDLE_SECONDS = 60, STALLED_SECONDS = 600, PARTING_SECONDS = 2 };

struct http_server {
    struct server *server;
    struct MHD_Daemon *daemon;
    atomic_size_t visits, connections;
};

struct visit {
    struct http_exchange exchange;
    size_t body_bytes;
    bool unread; /* whether it was refused before its body */
};

static const char *header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

static void add_headers(struct MHD_Response *mhd_response, struct MHD_Connection *connection,
                        const struct http_exchange *exchange)
{
    const struct response *response = &exchange->response;
    const char *origin = header(connection, "Origin"),
               *asked = header(connection, "Access-Control-Request-Headers");
    bool welcome = origin && response->status != 403,
         busy = response->status == 429 || response->status == 503;
    const char *const headers[][2] = {
        {"Content-Type", exchange->type},
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"Content-Security-Policy",
         "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
        {"Retry-After", busy ? "1" : NULL},
        {"WWW-Authenticate", response->status == 401 ? "Bearer" : NULL},
        {"Allow",
         response->status == 405 && exchange->route ? exchange->route->posted ? "POST" : "GET, HEAD" : NULL},
        {"X-Accel-Buffering", exchange_continues(exchange) ? "no" : NULL},
        {"Access-Control-Allow-Origin", welcome ? origin : NULL},
        {"Access-Control-Allow-Methods", welcome && exchange->preflight ? "GET, POST" : NULL},
        {"Access-Control-Allow-Headers", welcome && exchange->preflight ? asked : NULL},
    };
    for (size_t i = 0; i < COUNT_OF(headers); i++)
        if (headers[i][1])
            MHD_add_response_header(mhd_response, headers[i][0], headers[i][1]);
}

static ssize_t read_output(void *context, uint64_t position, char *bytes, size_t capacity)
{
    (void)position;
    struct http_exchange *exchange = context;
    struct response *response = &exchange->response;
    size_t size = output_read(&response->output, bytes, capacity);
    if (size == 0 && exchange_continues(exchange)) {
        exchange_continue(exchange);
        size = output_read(&response->output, bytes, capacity);
    }
    if (size > 0)
        return (ssize_t)size;
    return response->output.text.failed ? MHD_CONTENT_READER_END_WITH_ERROR
                                        : MHD_CONTENT_READER_END_OF_STREAM;
}

static enum MHD_Result respond(struct MHD_Connection *connection, struct visit *visit)
{
    struct http_exchange *exchange = &visit->exchange;
    const struct output *output = &exchange->response.output;
    exchange_record_if_complete(exchange);
    if (exchange->response.joined || exchange->forward.streams)
        exchange->type = exchange->response.adapter->framing == FRAMING_NDJSON
                             ? "application/x-ndjson"
                             : "text/event-stream; charset=utf-8";
    struct MHD_Response *mhd_response =
        exchange_continues(exchange) || output->list_count
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 16 << 10, read_output, exchange, NULL)
            : MHD_create_response_from_buffer(output->text.size, output->text.data, MHD_RESPMEM_PERSISTENT);
    if (!mhd_response)
        return MHD_NO;
    add_headers(mhd_response, connection, exchange);
    /* The time that the answer took must not count as the client's, and turning the timeout off resets it. */
    MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, 0);
    MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, STALLED_SECONDS);
    enum MHD_Result result = MHD_queue_response(connection, exchange->response.status, mhd_response);
    MHD_destroy_response(mhd_response);
    return result;
}

static int refuse_size(void)
{
    error_set("the request's body is larger than the limit of %d MiB", LARGEST_BODY >> 20);
    return 413;
}

/* Gives 0, or the status with which to refuse a request by its headers. */
static int screen(struct MHD_Connection *connection, const struct http_exchange *exchange, const char *path,
                  const char *method)
{
    const struct server *server = exchange->response.server;
    const struct route *route = exchange->route;
    const char *host = header(connection, "Host"), *length = header(connection, "Content-Length"),
               *encoding = header(connection, "Content-Encoding");
    /* The other guards are against pages of other sites, which have no key. A preflight never carries one. */
    const char *authorization = header(connection, "Authorization"), *key = header(connection, "x-api-key");
    bool trusted =
        server->settings->api_key && (exchange->preflight || access_check_key(server, authorization, key));
    if (!trusted && (!access_check_host(server, host) ||
                     !access_check_origin(server, header(connection, "Origin"), host)))
        return 403;
    if (!trusted && !(route && route->open) && !exchange->preflight &&
        !access_check_key(server, authorization, key))
        return 401;
    if (!route) {
        error_set("there is no route %.200s", path);
        return 404;
    }
    bool gets = strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
    if (!exchange->preflight && !(route->posted ? strcmp(method, "POST") == 0 : gets)) {
        error_set("%.200s takes %s, not %.20s", path, route->posted ? "POST" : "GET", method);
        return 405;
    }
    if (encoding && strcmp(encoding, "identity") != 0) {
        error_set("bodies with Content-Encoding %.20s are not supported", encoding);
        return 415;
    }
    if (length && strtoull(length, NULL, 10) > LARGEST_BODY)
        return refuse_size();
    return exchange_await_model(exchange) ? 0 : 503;
}

static enum MHD_Result begin_visit(struct http_server *http, struct MHD_Connection *connection,
                                   const char *path, const char *method, void **state)
{
    struct visit *visit = *state = allocate(1, sizeof *visit);
    if (!visit)
        return MHD_NO;
    http->visits++;
    system_lower_priority();
    const struct route *route = route_for(path);
    const struct api_adapter *usual = text_starts_with(path, "/api/")           ? &OLLAMA_CHAT_ADAPTER
                                      : header(connection, "anthropic-version") ? &MESSAGES_ADAPTER
                                                                                : &CHAT_ADAPTER;
    visit->exchange = (struct http_exchange){
        route, strcmp(method, "OPTIONS") == 0,
        .response = {http->server, route && route->adapter ? route->adapter : usual,
                     MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
                     http->server->settings->name, .memory.pool = http->server->settings->memory,
                     .status = STATUS_GONE}};
    snprintf(visit->exchange.line, sizeof visit->exchange.line, "%.10s %s", method, path);
    int status = screen(connection, &visit->exchange, path, method);
    if (status == 0 && route && route->posted && !visit->exchange.preflight)
        memory_tracker_enter(&visit->exchange.response.memory);
    if (status == 0)
        return MHD_YES;
    visit->unread = true;
    exchange_refuse(&visit->exchange, status);
    return respond(connection, visit);
}

/* A body that has begun can be refused only at its end. One that is absurd loses its connection. */
static enum MHD_Result add_to_body(struct visit *visit, const char *data, size_t size)
{
    struct http_exchange *exchange = &visit->exchange;
    visit->body_bytes += size;
    bool wanted = exchange->route->posted && !exchange->preflight;
    if (wanted && (visit->body_bytes > LARGEST_BODY || !buffer_append(&exchange->body, data, size))) {
        buffer_free(&exchange->body);
        exchange->body.failed = true;
        memory_tracker_shrink(&exchange->response.memory);
    }
    return visit->body_bytes <= LONGEST_DISCARDED ? MHD_YES : MHD_NO;
}

static enum MHD_Result handle(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *data, size_t *size,
                              void **state)
{
    (void)version;
    struct visit *visit = *state;
    size_t count = *size;
    *size = 0;
    if (!visit)
        return begin_visit(context, connection, path, method, state);
    if (count)
        return add_to_body(visit, data, count);
    if (visit->body_bytes > LARGEST_BODY) {
        visit->exchange.response.memory.refusal = MEMORY_GRANTED;
        exchange_refuse(&visit->exchange, refuse_size());
    } else if (visit->exchange.body.failed)
        exchange_refuse(&visit->exchange, 503);
    else if (visit->exchange.preflight)
        visit->exchange.response.status = 204;
    else
        exchange_answer(&visit->exchange, path);
    return respond(connection, visit);
}

/* Closing a socket with unread bytes resets it, and a client that is still sending would never see why. */
static void discard_rest(int socket)
{
    char bytes[16 << 10];
    shutdown(socket, SHUT_WR);
    for (double deadline = clock_now() + PARTING_SECONDS; clock_now() < deadline;) {
        descriptors_wait(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, deadline);
        ssize_t count = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT);
        if (count == 0 || (count < 0 && !descriptor_busy()))
            return;
    }
}

static void end_visit(void *context, struct MHD_Connection *connection, void **state,
                      enum MHD_RequestTerminationCode how)
{
    struct http_server *http = context;
    struct visit *visit = *state;
    if (!visit)
        return;
    exchange_free(&visit->exchange);
    memory_tracker_enter(NULL);
    memory_tracker_close(&visit->exchange.response.memory);
    if (visit->unread && how == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        discard_rest(visit->exchange.response.socket);
    MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, IDLE_SECONDS);
    http->visits--;
    deallocate(visit);
    *state = NULL;
}

/* Connections get a third of the requests' memory at most, which is not known while the model loads. */
static enum MHD_Result accept_connection(void *context, const struct sockaddr *address, socklen_t size)
{
    (void)address, (void)size;
    struct http_server *http = context;
    size_t limit = http->server->settings->memory->limit;
    return !limit || http->connections < larger(limit / 3 / CONNECTION_BYTES, FEWEST_CONNECTIONS) ? MHD_YES
                                                                                                  : MHD_NO;
}

static void count_connection(void *context, struct MHD_Connection *connection, void **state,
                             enum MHD_ConnectionNotificationCode event)
{
    (void)connection, (void)state;
    struct http_server *http = context;
    struct memory_pool *pool = http->server->settings->memory;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        http->connections++;
        pool->reserved += CONNECTION_BYTES;
    } else {
        http->connections--;
        pool->reserved -= CONNECTION_BYTES;
    }
}

/* A connection takes three descriptors, and macOS starts programs with 256. Returns how many fit. */
static unsigned make_room_for_connections(void)
{
    enum { OTHERS = 128, WANTED = 3 * MOST_CONNECTIONS + 8 * OTHERS };
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < WANTED) {
        limit.rlim_cur = limit.rlim_max < WANTED ? limit.rlim_max : WANTED;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    return smaller(MOST_CONNECTIONS, (larger(sysconf(_SC_OPEN_MAX), 2 * OTHERS) - OTHERS) / 3);
}

bool http_start(struct server *server)
{
    struct http_server *http = server->http = allocate(1, sizeof *http);
    int listener = http ? address_bind(&server->address) : -1;
    if (listener < 0 || (listen(listener, MOST_CONNECTIONS) != 0 &&
                         !system_failure("cannot listen on %s", server->address.text))) {
        descriptor_close(&listener);
        return false;
    }
    http->server = server;
    sigset_t all, before; /* its threads inherit the mask */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    http->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_AUTO | MHD_USE_ITC, 0,
        accept_connection, http, handle, http, MHD_OPTION_NOTIFY_CONNECTION, count_connection, http,
        MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_COMPLETED, end_visit, http,
        MHD_OPTION_CONNECTION_LIMIT, make_room_for_connections(), MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES, MHD_OPTION_END);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return http->daemon || failure("libmicrohttpd cannot start on %s", server->address.text);
}

void http_stop(struct http_server *http)
{
    if (http && http->daemon) {
        for (double deadline = clock_now() + PARTING_SECONDS; http->visits && clock_now() < deadline;)
            poll(NULL, 0, 10);
        MHD_stop_daemon(http->daemon);
    }
    deallocate(http);
}
