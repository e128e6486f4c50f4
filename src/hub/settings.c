#include "hub/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "hub/pack.h"

enum { LONGEST_TOKEN = 16 << 10, LARGEST_TOKEN_LIST = 1 << 20, LONGEST_TIMEOUT = 3600 };

/* The first variable that is set and not empty. `second` may be NULL. */
static const char *variable(const char *first, const char *second)
{
    const char *value = getenv(first);
    if (!(value && *value) && second)
        value = getenv(second);
    return value && *value ? value : NULL;
}

static bool is_true(const char *value)
{
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT_OF(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

static char *find_home(void)
{
    const char *home = variable("HF_HOME", NULL), *caches = variable("XDG_CACHE_HOME", NULL);
    return home ? path_expand(home, "") : path_expand(caches ? caches : "~/.cache", "/huggingface");
}

char *hub_own_cache(void)
{
    const char *named = variable("YOKE_CACHE", NULL);
    if (named)
        return path_expand(named, "");
    char *home = find_home(), *root = home ? format_text("%s/yoke", home) : NULL;
    free(home);
    return root;
}

static char *find_slices(void)
{
    char *root = hub_own_cache();
    char *slices = root ? format_text("%s/slices-%d", root, PACK_VERSION) : NULL;
    free(root);
    return slices;
}

static bool accept_token(struct hub_settings *settings, const char *source, const char *text)
{
    static const char blank[] = " \t\r\n";
    text += strspn(text, blank);
    int length = 0;
    while (length < LONGEST_TOKEN && isascii((unsigned char)text[length]) && isgraph(text[length]))
        length++;
    if (text[length + strspn(text + length, blank)])
        return failure("%s must hold one access token and nothing else", source);
    return length == 0 || (settings->token = format_text("%.*s", length, text));
}

/* `hf auth login` lists its tokens in an INI file beside the token file, a section for each. */
static bool has_expired(const char *token, const char *token_path)
{
    const char *slash = strrchr(token_path, '/');
    char *path = format_text("%.*sstored_tokens", slash ? (int)(slash + 1 - token_path) : 0, token_path);
    char *line = format_text("\nhf_token = %s\n", token);
    struct buffer list = {0};
    bool readable =
        path && line && access(path, R_OK) == 0 && file_read_text(path, LARGEST_TOKEN_LIST, &list);
    const char *found = readable ? strstr(list.data, line) : NULL;
    static const char key[] = "\nexpires_at = ";
    const char *expiry = found ? strstr(found, key) : NULL, *next = found ? strstr(found, "\n[") : NULL;
    bool expired = expiry && (!next || expiry < next) && strtoll(expiry + strlen(key), NULL, 10) < time(NULL);
    buffer_free(&list);
    free(line);
    free(path);
    return expired;
}

static bool read_token(struct hub_settings *settings, const char *home)
{
    if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN", NULL)))
        return true;
    const char *token = variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    const char *named = variable("HF_TOKEN_PATH", NULL);
    char *path = named ? path_expand(named, "") : format_text("%s/token", home);
    struct buffer text = {0};
    bool ok = path;
    /* In an HF_HOME that several people share, the token is one of theirs and closed to the others. */
    if (ok && !token && access(path, R_OK) == 0)
        ok = file_read_text(path, LONGEST_TOKEN, &text) && accept_token(settings, path, text.data);
    else if (ok && token)
        ok = accept_token(settings, "HF_TOKEN", token);
    settings->token_expired = ok && settings->token && has_expired(settings->token, path);
    buffer_free(&text);
    free(path);
    return ok;
}

static bool read_endpoint(struct hub_settings *settings)
{
    const char *endpoint = variable("HF_ENDPOINT", NULL);
    endpoint = endpoint ? endpoint : "https://huggingface.co";
    if (strncmp(endpoint, "https://", 8) != 0 && strncmp(endpoint, "http://", 7) != 0)
        return failure("HF_ENDPOINT must start with https:// or http://, but is '%s'", endpoint);
    int length = (int)strlen(endpoint);
    while (endpoint[length - 1] == '/')
        length--;
    return (settings->endpoint = format_text("%.*s", length, endpoint));
}

static bool read_timeout(const char *name, double *seconds)
{
    const char *text = variable(name, NULL);
    if (!text)
        return true;
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value >= 0))
        return failure("%s must be a number of seconds, but is '%s'", name, text);
    if (value > 0)
        *seconds = value < LONGEST_TIMEOUT ? value : LONGEST_TIMEOUT;
    return true;
}

bool hub_settings_read(struct hub_settings *settings)
{
    const char *authorities = variable("SSL_CERT_FILE", NULL);
    *settings = (struct hub_settings){
        .authority_file = authorities ? authorities : variable("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
        .authority_folder = variable("SSL_CERT_DIR", NULL),
        .offline = is_true(variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
        .answer_timeout = 10,
        .stall_timeout = 30,
    };
    const char *cache = variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    char *home = find_home();
    bool ok = home && (settings->cache = cache ? path_expand(cache, "") : format_text("%s/hub", home)) &&
              (settings->slices = find_slices()) && read_token(settings, home) && read_endpoint(settings) &&
              read_timeout("HF_HUB_ETAG_TIMEOUT", &settings->answer_timeout) &&
              read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", &settings->stall_timeout);
    free(home);
    return ok;
}

void hub_settings_free(struct hub_settings *settings)
{
    free(settings->endpoint);
    free(settings->cache);
    free(settings->slices);
    free(settings->token);
    *settings = (struct hub_settings){0};
}
