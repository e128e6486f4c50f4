#include "hub/repository.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

bool is_plain_path(const char *name)
{
    for (const char *c = name; *c; c++)
        if ((uint8_t)*c < ' ' || *c == 0x7f || *c == '\\')
            return false;
    for (const char *part = name;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) /* empty, . or .. */
            return false;
        part += length;
        if (!*part)
            return true;
    }
}

/* The length of the organisation's or model's name that `text` starts with, or 0. */
static size_t name_length(const char *text)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    return *text == '.' || *text == '-' ? 0 : strspn(text, letters);
}

/* What follows the hub's host in an address, or NULL for anything else. */
static const char *path_in_url(const char *model)
{
    static const char *const schemes[] = {"https://", "http://", ""};
    static const char *const hosts[] = {"huggingface.co/", "www.huggingface.co/", "hf.co/"};
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        for (size_t j = 0; j < COUNT_OF(hosts); j++) {
            size_t scheme = strlen(schemes[i]), host = strlen(hosts[j]);
            if (strncmp(model, schemes[i], scheme) == 0 && strncmp(model + scheme, hosts[j], host) == 0)
                return model + scheme + host;
        }
    return NULL;
}

/* `rest` follows ORG/NAME in an address. A page within a revision has its name as one escaped segment. */
static const char *revision_in_url(struct repository *repository, const char *rest)
{
    static const char *const pages[] = {"/tree/", "/blob/", "/resolve/", "/commit/"};
    for (size_t i = 0; i < COUNT_OF(pages); i++) {
        if (strncmp(rest, pages[i], strlen(pages[i])) != 0)
            continue;
        rest += strlen(pages[i]);
        size_t length = strcspn(rest, "/?#");
        char *name =
            length && length <= LONGEST_ID ? curl_easy_unescape(NULL, rest, (int)length, NULL) : NULL;
        snprintf(repository->revision_in_url, sizeof repository->revision_in_url, "%s", name ? name : "");
        curl_free(name);
        return repository->revision_in_url;
    }
    return strchr("/?#", *rest) ? "main" : "";
}

static bool parse_id(struct repository *repository, const char *model)
{
    const char *path = path_in_url(model);
    model = path ? path : model;
    size_t owner = name_length(model);
    size_t name = owner && model[owner] == '/' ? name_length(model + owner + 1) : 0;
    size_t length = owner + 1 + name;
    if (!name || length > LONGEST_ID || (!path && model[length] && model[length] != '@'))
        return false;
    memcpy(repository->id, model, length);
    snprintf(repository->folder, sizeof repository->folder, "models--%.*s--%.*s", (int)owner, model,
             (int)name, model + owner + 1);
    if (model[length] == '@')
        repository->revision = model + length + 1;
    else
        repository->revision = revision_in_url(repository, model + length);
    return !strstr(repository->id, "--") && is_plain_path(repository->revision);
}

/* Cuts the variant off the name. In an address, it may be the GGUF file that the page is of. */
static bool take_variant(struct repository *repository)
{
    char *name = repository->name, *path = (char *)path_in_url(name), *file = path;
    for (int slashes = 0; file && slashes < 4; slashes++) /* ORG/NAME/blob/REVISION/ */
        file = strchr(file, '/') ? strchr(file, '/') + 1 : NULL;
    char *end = file ? strstr(file, ".gguf") : NULL, *colon = strchr(path ? path : name, ':');
    if (end) {
        char *unescaped = curl_easy_unescape(NULL, file, (int)(end - file + strlen(".gguf")), NULL);
        repository->variant = unescaped ? format_text("%s", unescaped) : NULL;
        curl_free(unescaped);
    } else if (colon && colon[1]) {
        repository->variant = format_text("%s", colon + 1);
        *colon = '\0';
    }
    return repository->variant || !(end || (colon && colon[1])) || failure("out of memory");
}

bool repository_open(struct repository *repository, const char *model)
{
    *repository = (struct repository){.http.settings = &repository->settings};
    if (file_exists(model))
        return failure("%s is a file; give a GGUF file, or the folder that holds the model's config.json",
                       model);
    if (!(repository->name = format_text("%s", model)) || !take_variant(repository))
        return false;
    if (!repository->variant && fnmatch("*.gguf", model, 0) == 0)
        return failure("there is no file '%s'", model);
    if (!parse_id(repository, repository->name))
        return failure("there is no folder '%s', and that is no model id such as ORG/NAME", model);
    return hub_settings_read(&repository->settings);
}

void repository_close(struct repository *repository)
{
    http_close(&repository->http);
    hub_settings_free(&repository->settings);
    json_decref(repository->listing);
    free(repository->name);
    free(repository->variant);
}

bool repository_path(const struct repository *repository, char path[PATH_MAX], const char *format, ...)
{
    int length = snprintf(path, PATH_MAX, "%s/%s/", repository->settings.cache, repository->folder);
    if (length < PATH_MAX) {
        va_list arguments;
        va_start(arguments, format);
        length += vsnprintf(path + length, PATH_MAX - length, format, arguments);
        va_end(arguments);
    }
    return length < PATH_MAX || failure("the path %.200s... is too long", path);
}

char *repository_file_url(const struct repository *repository, const char *revision, const char *name)
{
    struct buffer url = {0};
    buffer_print(&url, "%s/%s/resolve/", repository->settings.endpoint, repository->id);
    http_escape(&url, revision, "");
    buffer_append_text(&url, "/");
    http_escape(&url, name, "/");
    if (url.failed)
        buffer_free(&url);
    return url.data;
}

/* A public model needs no token, so one that has expired is dropped. */
static bool get_with_valid_token(struct repository *repository, struct http_request *request)
{
    struct hub_settings *settings = &repository->settings;
    if (http_get(&repository->http, request))
        return true;
    if (!settings->token || request->reply.status != 401 ||
        !(settings->token_expired || strcasestr(request->reply.message, "expired")))
        return false;
    settings->token_expired = true;
    free(settings->token);
    settings->token = NULL;
    return http_get(&repository->http, request);
}

bool repository_get(struct repository *repository, struct http_request *request)
{
    repository->refusal = 0;
    if (get_with_valid_token(repository, request))
        return true;
    const struct http_reply *reply = &request->reply;
    repository->rate_limited = reply->status == 429;
    const char *id = repository->id, *hub = repository->settings.endpoint;
    const char *advice = repository->settings.token
                             ? "check that your token (HF_TOKEN or `hf auth login`) is valid and may read it"
                             : "set HF_TOKEN or run `hf auth login`";
    if (reply->status == 401 || reply->status == 403 || reply->status == 404)
        repository->refusal = reply->status;
    if (repository->settings.token_expired && (reply->status == 401 || reply->status == 403))
        return failure("your Hugging Face token has expired, and %s does not offer %s without one; run `hf "
                       "auth login` again, or set HF_TOKEN",
                       hub, id);
    if (strcmp(reply->code, "GatedRepo") == 0)
        return failure("%s is gated: accept its terms at %s/%s, and %s", id, hub, id, advice);
    if (strcmp(reply->code, "RevisionNotFound") == 0)
        return failure("%s has no branch, tag or commit '%s'", id, repository->revision);
    /* The hub answers alike for a model that is private and one that does not exist. */
    if (repository->refusal && !repository->listing && strcmp(reply->code, "EntryNotFound") != 0)
        return failure(
            "%s is neither a folder nor a model that %s offers (HTTP %ld%s%s); check the spelling, "
            "and if it is private, %s",
            id, hub, reply->status, *reply->message ? ": " : "", reply->message, advice);
    return false;
}
