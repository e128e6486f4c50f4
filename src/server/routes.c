#include "server/routes.h"

#include <ctype.h>

#include "base/system.h"
#include "base/text.h"
#include "server/fields.h"
#include "server/page.h"
#include "server/status.h"

/* A small model is there before a script's first request gives up. */
static const double LOADING_SECONDS = 60;

static const char MODEL_PATH[] = "/v1/models/";

/* Takes `value`, which is NULL after a failure. */
static bool give_json(struct http_exchange *request, json_t *value)
{
    bool ok = value && json_append(&request->transaction.output.text, value);
    json_decref(value);
    request->type = "application/json";
    return ok;
}

static json_t *take_body(struct http_exchange *request)
{
    struct buffer *text = &request->body;
    const char *name = "the request's body";
    json_t *body =
        text_decode(name, text) ? json_parse_within(name, text->data, text->size, DEEPEST_BODY) : NULL;
    buffer_free(text);
    if (!body)
        return NULL;
    /* A conversation is copied up to twice on its way to the template, where JSON is not counted. */
    struct memory_tracker *memory = &request->transaction.memory;
    if (!json_is_object(body))
        error_set("the request's body must be a JSON object");
    else if (memory_tracker_reserve(memory, 2 * memory->used))
        return body;
    json_decref(body);
    return NULL;
}

static bool answer_with_model(struct http_exchange *request, const char *path)
{
    (void)path;
    struct transaction *transaction = &request->transaction;
    json_t *body = take_body(request);
    transaction->status = 400;
    return body && transaction_begin(transaction, body) &&
           (transaction->task->order.streams || give_json(request, transaction_await(transaction)));
}

static bool count_tokens(struct http_exchange *request, const char *path)
{
    (void)path;
    json_t *body = take_body(request),
           *count = body ? count_message_tokens(request->transaction.server, body) : NULL;
    request->transaction.status = count ? 200 : 400;
    return give_json(request, count);
}

static bool give_models(struct http_exchange *request, const char *path)
{
    struct server *server = request->transaction.server;
    const char *name = strlen(path) > strlen(MODEL_PATH) ? path + strlen(MODEL_PATH) : NULL;
    if (name && strcmp(name, server->settings->name) != 0 && strcmp(name, "default_model") != 0) {
        request->transaction.status = 404;
        request->transaction.code = "model_not_found";
        return failure("this server has no model %.200s", name);
    }
    json_t *model = status_model(server), *id = json_member(model, "id");
    return give_json(request, name ? model
                                   : json_pack("{s:s, s:[o], s:b, s:O, s:O}", "object", "list", "data", model,
                                               "has_more", false, "first_id", id, "last_id", id));
}

static bool give_health(struct http_exchange *request, const char *path)
{
    (void)path;
    const char *health = status_health(request->transaction.server);
    bool well = strcmp(health, "ok") == 0;
    request->transaction.status = well ? 200 : 503;
    json_t *body =
        json_pack("{s:s, s:o*}", "status", health, "reason", well ? NULL : json_of_text(error_message()));
    json_t *missing = status_missing(request->transaction.server);
    if (json_array_size(missing))
        json_object_set(body, "missing", missing);
    json_decref(missing);
    return give_json(request, body);
}

static bool give_status(struct http_exchange *request, const char *path)
{
    (void)path;
    return give_json(request, status_whole(request->transaction.server));
}

static bool give_metrics(struct http_exchange *request, const char *path)
{
    (void)path;
    request->type = "text/plain; version=0.0.4; charset=utf-8";
    return status_metrics(request->transaction.server, &request->transaction.output.text);
}

static bool give_page(struct http_exchange *request, const char *path)
{
    bool style = strstr(path, ".css"), script = strstr(path, ".js");
    request->type = style    ? "text/css; charset=utf-8"
                    : script ? "text/javascript; charset=utf-8"
                             : "text/html; charset=utf-8";
    return buffer_append_text(&request->transaction.output.text, (const char *)(style    ? page_css
                                                                                : script ? page_js
                                                                                         : index_html));
}

static const struct route ROUTES[] = {
    {"/v1/chat/completions", true, false, &CHAT_DIALECT, answer_with_model},
    {"/chat/completions", true, false, &CHAT_DIALECT, answer_with_model},
    {"/v1/completions", true, false, &COMPLETION_DIALECT, answer_with_model},
    {"/v1/responses", true, false, &RESPONSES_DIALECT, answer_with_model},
    {"/v1/messages", true, false, &MESSAGES_DIALECT, answer_with_model},
    {"/v1/messages/count_tokens", true, false, &MESSAGES_DIALECT, count_tokens},
    {"/v1/models", false, false, NULL, give_models},
    {"/status", false, false, NULL, give_status},
    {"/metrics", false, false, NULL, give_metrics},
    {"/health", false, true, NULL, give_health},
    {"", false, true, NULL, give_page},
    {"/page.css", false, true, NULL, give_page},
    {"/page.js", false, true, NULL, give_page},
};

const struct route *route_for(const char *path)
{
    for (const struct route *route = ROUTES; route < ROUTES + COUNT_OF(ROUTES); route++) {
        size_t size = strlen(route->path);
        if (strncmp(path, route->path, size) == 0 &&
            (!path[size] || (path[size] == '/' && (!path[size + 1] || route->answer == give_models))))
            return route;
    }
    return NULL;
}

void request_refuse(struct http_exchange *request, int status)
{
    struct transaction *transaction = &request->transaction;
    transaction->status = status;
    transaction_note_failure(transaction);
    output_free(&transaction->output);
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    give_json(request, transaction->dialect->error(transaction->status, transaction->code, error_message()));
    memory_tracker_enter(tracker);
}

bool request_await_model(const struct http_exchange *request)
{
    struct server *server = request->transaction.server;
    if (request->route->open || request->preflight || batcher_await(&server->batcher, LOADING_SECONDS))
        return true;
    status_health(server);
    return false;
}

void request_answer(struct http_exchange *request, const char *path)
{
    struct transaction *transaction = &request->transaction;
    transaction->status = 200;
    if (!request->route->answer(request, path))
        request_refuse(request, transaction->status == 200 ? 500 : transaction->status);
}

/* A client's text must not start a line of its own, or steer a terminal. */
static void log_request(const struct http_exchange *request, int status)
{
    const struct transaction *transaction = &request->transaction;
    struct buffer line = {0};
    buffer_print(&line, "%s %d", request->line, status);
    if (*transaction->cause) {
        buffer_print(&line, ": %s", transaction->cause);
    } else if (status == 200) {
        struct usage_counts usage = transaction_usage(transaction);
        buffer_print(&line, ": %lld prompt tokens (%lld cached), %lld generated, %.2f s", usage.prompt,
                     usage.cached, usage.generated, clock_now() - transaction->task->queued_at);
    }
    for (size_t i = 0; i < line.size; i++)
        line.data[i] = iscntrl((unsigned char)line.data[i]) ? ' ' : line.data[i];
    if (!line.failed)
        transaction->server->settings->log(line.data);
    buffer_free(&line);
}

void request_free(struct http_exchange *request)
{
    const struct transaction *transaction = &request->transaction;
    int status = transaction->joined ? STATUS_GONE : transaction->status;
    bool for_model = request->route && request->route->answer == answer_with_model && !request->preflight;
    transaction->server->answered[status] += for_model;
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    if (transaction->server->settings->log && (for_model || *transaction->cause))
        log_request(request, status);
    memory_tracker_enter(tracker);
    transaction_free(&request->transaction);
    buffer_free(&request->body);
}
