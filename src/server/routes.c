#include "server/routes.h"

#include <ctype.h>
#include <string.h>

#include "base/json_fields.h"
#include "base/system.h"
#include "base/text.h"
#include "server/markdown.h"
#include "server/page.h"
#include "server/status.h"
#include "server/tokenize.h"

/* A small model is there before a script's first request gives up. */
static const double LOADING_SECONDS = 60;

/* Apps compare it with the least version of Ollama that they need, so it cannot be our own. */
static const char OLLAMA_VERSION[] = "0.14.0";

static const char MODEL_PATH[] = "/v1/models/";

/* Takes `value`, which is NULL after a failure. */
static bool give_json(struct http_exchange *exchange, json_t *value)
{
    bool ok = value && json_append(&exchange->response.output.text, value);
    json_decref(value);
    exchange->type = "application/json";
    return ok;
}

/* A router keeps the text too, to pass it on. */
static json_t *take_body(struct http_exchange *exchange)
{
    struct buffer *text = &exchange->body;
    const char *name = "the request's body";
    json_t *body =
        text_decode(name, text) ? json_parse_within(name, text->data, text->size, DEEPEST_BODY) : NULL;
    bool routes = exchange->response.server->catalog;
    if (!routes)
        buffer_free(text);
    if (!body)
        return NULL;
    /* Rewriting it and writing it as text copy it up to twice, and JSON is only counted when it is parsed. */
    struct memory_tracker *memory = &exchange->response.memory;
    if (!json_is_object(body))
        error_set("the request's body must be a JSON object");
    else if (routes || memory_tracker_reserve(memory, 2 * memory->used))
        return body;
    json_decref(body);
    return NULL;
}

static bool answer_with_model(struct http_exchange *exchange, const char *path)
{
    (void)path;
    struct response *response = &exchange->response;
    const struct api_adapter *adapter = response->adapter;
    json_t *body = take_body(exchange), *answer = body && adapter->answer_without_model
                                                      ? adapter->answer_without_model(response, body)
                                                      : NULL;
    if (answer) {
        json_decref(body);
        return give_json(exchange, answer) && buffer_append_text(&response->output.text, "\n");
    }
    response->status = 400;
    exchange->type = "application/json";
    return body && response_begin(response, body) && (response->info->stream || response_await(response));
}

static bool count_tokens(struct http_exchange *exchange, const char *path)
{
    (void)path;
    json_t *body = take_body(exchange);
    size_t count = 0;
    exchange->response.status = 400;
    int32_t *ids = body ? response_tokenize(&exchange->response, body, &count) : NULL;
    bool ok = ids && give_json(exchange, json_pack("{s:I}", "input_tokens", (json_int_t)count));
    yoke_free(ids);
    return ok;
}

static bool convert_body(struct http_exchange *exchange,
                         bool (*answer)(struct response *response, json_t *body))
{
    json_t *body = take_body(exchange);
    exchange->response.status = 400;
    exchange->type = "application/json";
    return body && answer(&exchange->response, body);
}

static bool tokenize(struct http_exchange *exchange, const char *path)
{
    (void)path;
    return convert_body(exchange, tokenize_answer);
}

static bool detokenize(struct http_exchange *exchange, const char *path)
{
    (void)path;
    return convert_body(exchange, detokenize_answer);
}

static bool give_ollama_version(struct http_exchange *exchange, const char *path)
{
    (void)path;
    return give_json(exchange, json_pack("{s:s}", "version", OLLAMA_VERSION));
}

static bool forward_to_model(struct http_exchange *exchange)
{
    struct response *response = &exchange->response;
    size_t before = response->memory.used;
    json_t *body = take_body(exchange);
    size_t parsed = response->memory.used - smaller(before, response->memory.used);
    response->status = 400;
    exchange->type = "application/json";
    return body &&
           forward_begin(&exchange->forward, response, exchange->route->path, &exchange->body, body, parsed);
}

/* Of the body's `model`. */
static bool choose_model(struct http_exchange *exchange, size_t *model)
{
    struct catalog *catalog = exchange->response.server->catalog;
    json_t *body = catalog ? take_body(exchange) : NULL;
    bool ok = body || !catalog;
    *model = body ? forward_choose(catalog, body, YOKE_CHAT) : 0;
    exchange->response.status = ok ? 200 : 400;
    json_decref(body);
    return ok;
}

static bool find_model(struct http_exchange *exchange, const char *name, size_t *model)
{
    const struct server *server = exchange->response.server;
    for (*model = 0; *model < status_model_count(server); ++*model)
        if (strcmp(name, status_model_name(server, *model)) == 0 || strcmp(name, "default_model") == 0)
            return true;
    exchange->response.status = 404;
    exchange->response.code = "model_not_found";
    return failure("this server has no model %.200s", name);
}

static bool give_ollama_models(struct http_exchange *exchange, const char *path)
{
    return give_json(exchange, status_ollama_models(exchange->response.server, strstr(path, "/ps")));
}

static bool show_ollama_model(struct http_exchange *exchange, const char *path)
{
    (void)path;
    size_t model;
    return choose_model(exchange, &model) &&
           give_json(exchange, status_ollama_model(exchange->response.server, model));
}

static bool give_models(struct http_exchange *exchange, const char *path)
{
    struct server *server = exchange->response.server;
    size_t model;
    if (strlen(path) <= strlen(MODEL_PATH))
        return give_json(exchange, status_models(server));
    return find_model(exchange, path + strlen(MODEL_PATH), &model) &&
           give_json(exchange, status_model(server, model));
}

/* Loading waits for the model, and unloading does not wait for its requests. */
static bool load_or_unload(struct http_exchange *exchange, const char *path)
{
    struct response *response = &exchange->response;
    struct catalog *catalog = response->server->catalog;
    json_t *body = take_body(exchange);
    size_t model = 0;
    response->status = 400;
    bool loads = !strstr(path, "unload");
    bool ok = body && field_needed(body, "model", JSON_STRING) &&
              find_model(exchange, json_text(body, "model"), &model) &&
              (catalog || loads || failure("a server without --models keeps its model loaded"));
    json_decref(body);
    if (!ok || (catalog && loads && !forward_load(&exchange->forward, response, model)))
        return false;
    if (!loads)
        catalog_dismiss(catalog, model);
    response->status = 200;
    return give_json(exchange, json_pack("{s:b}", "success", true));
}

static bool give_health(struct http_exchange *exchange, const char *path)
{
    (void)path;
    json_t *health = status_health(exchange->response.server);
    exchange->response.status = json_text_is(health, "status", "ok") ? 200 : 503;
    return give_json(exchange, health);
}

static bool give_status(struct http_exchange *exchange, const char *path)
{
    (void)path;
    return give_json(exchange, status_whole(exchange->response.server));
}

static bool give_metrics(struct http_exchange *exchange, const char *path)
{
    (void)path;
    exchange->type = "text/plain; version=0.0.4; charset=utf-8";
    return status_metrics(exchange->response.server, &exchange->response.output.text);
}

static bool give_markdown(struct http_exchange *exchange, const char *path)
{
    (void)path;
    json_t *body = take_body(exchange);
    struct buffer html = {0};
    bool ok = body && markdown_render(body, &html) &&
              memory_tracker_reserve(&exchange->response.memory, 3 * html.size) &&
              give_json(exchange, json_pack("{s:s%}", "html", html.data, html.size));
    exchange->response.status = ok ? 200 : 400;
    buffer_free(&html);
    json_decref(body);
    return ok;
}

static bool give_page(struct http_exchange *exchange, const char *path)
{
    const struct page_file *file = page_find(path);
    exchange->type = file->type;
    return buffer_append_text(&exchange->response.output.text, (const char *)file->text);
}

static const struct route ROUTES[] = {
    {"/v1/chat/completions", true, false, &CHAT_ADAPTER, answer_with_model},
    {"/chat/completions", true, false, &CHAT_ADAPTER, answer_with_model},
    {"/v1/completions", true, false, &COMPLETION_ADAPTER, answer_with_model},
    {"/v1/responses", true, false, &RESPONSES_ADAPTER, answer_with_model},
    {"/v1/messages", true, false, &MESSAGES_ADAPTER, answer_with_model},
    {"/v1/messages/count_tokens", true, false, &MESSAGES_ADAPTER, count_tokens},
    {"/v1/embeddings", true, false, &EMBEDDINGS_ADAPTER, answer_with_model},
    {"/v1/rerank", true, false, &RERANK_ADAPTER, answer_with_model},
    {"/v2/rerank", true, false, &RERANK_ADAPTER, answer_with_model},
    {"/tokenize", true, false, &CHAT_ADAPTER, tokenize},
    {"/detokenize", true, false, &CHAT_ADAPTER, detokenize},
    {"/api/chat", true, false, &OLLAMA_CHAT_ADAPTER, answer_with_model},
    {"/api/generate", true, false, &OLLAMA_GENERATE_ADAPTER, answer_with_model},
    {"/api/embed", true, false, &OLLAMA_EMBED_ADAPTER, answer_with_model},
    {"/api/embeddings", true, false, &OLLAMA_EMBEDDINGS_ADAPTER, answer_with_model},
    {"/api/version", false, false, NULL, give_ollama_version},
    {"/api/tags", false, false, NULL, give_ollama_models},
    {"/api/ps", false, false, NULL, give_ollama_models},
    {"/api/show", true, false, NULL, show_ollama_model},
    {"/v1/models", false, false, NULL, give_models},
    {"/models/load", true, false, NULL, load_or_unload},
    {"/models/unload", true, false, NULL, load_or_unload},
    {"/status", false, false, NULL, give_status},
    {"/metrics", false, false, NULL, give_metrics},
    {"/markdown", true, false, NULL, give_markdown},
    {"/health", false, true, NULL, give_health},
};

static const struct route PAGE_ROUTE = {"/", false, true, NULL, give_page};

const struct route *route_for(const char *path)
{
    for (const struct route *route = ROUTES; route < ROUTES + COUNT_OF(ROUTES); route++) {
        size_t size = strlen(route->path);
        if (strncmp(path, route->path, size) == 0 &&
            (!path[size] || (path[size] == '/' && (!path[size + 1] || route->answer == give_models))))
            return route;
    }
    return page_find(path) ? &PAGE_ROUTE : NULL;
}

void exchange_refuse(struct http_exchange *exchange, int status)
{
    struct response *response = &exchange->response;
    response->status = status;
    response_note_failure(response);
    forward_free(&exchange->forward, response);
    exchange->forward.streams = false;
    output_free(&response->output);
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    give_json(exchange, response->adapter->error(response->status, response->code, error_message()));
    memory_tracker_enter(tracker);
}

bool exchange_await_model(const struct http_exchange *exchange)
{
    struct server *server = exchange->response.server;
    if (exchange->route->open || exchange->preflight || server_await_open(server, LOADING_SECONDS))
        return true;
    json_t *health = status_health(server);
    error_set("%s", json_text(health, "reason") ? json_text(health, "reason") : "the model is still loading");
    json_decref(health);
    return false;
}

void exchange_answer(struct http_exchange *exchange, const char *path)
{
    struct response *response = &exchange->response;
    response->status = 200;
    bool forwards = response->server->catalog && exchange->route->adapter;
    if (!(forwards ? forward_to_model(exchange) : exchange->route->answer(exchange, path)))
        exchange_refuse(exchange, response->status == 200 ? 500 : response->status);
}

bool exchange_continues(const struct http_exchange *exchange)
{
    return exchange->response.joined || exchange->forward.continues;
}

/* A client's text must not start a line of its own, or steer a terminal. */
static void log_exchange(const struct http_exchange *exchange, int status)
{
    const struct response *response = &exchange->response;
    struct buffer line = {0};
    buffer_print(&line, "%s %d", exchange->line, status);
    if (*response->cause) {
        buffer_print(&line, ": %s", response->cause);
    } else if (status == 200 && response->request) {
        struct usage_counts usage = response_usage(response);
        buffer_print(&line, ": %lld prompt tokens (%lld cached), %lld generated, %.2f s", usage.prompt,
                     usage.cached, usage.generated, clock_now() - response->submitted_at);
    }
    for (size_t i = 0; i < line.size; i++)
        line.data[i] = iscntrl((unsigned char)line.data[i]) ? ' ' : line.data[i];
    if (!line.failed)
        response->server->settings->log(line.data);
    buffer_free(&line);
}

static void record_exchange(struct http_exchange *exchange, int status)
{
    const struct response *response = &exchange->response;
    if (exchange->recorded)
        return;
    exchange->recorded = true;
    bool for_model = exchange->route && exchange->route->answer == answer_with_model && !exchange->preflight;
    response->server->answered[status] += for_model;
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    bool is_logged_elsewhere = response->server->catalog; /* by the model's server */
    if (response->server->settings->log && ((for_model && !is_logged_elsewhere) || *response->cause))
        log_exchange(exchange, status);
    memory_tracker_enter(tracker);
}

void exchange_record_if_complete(struct http_exchange *exchange)
{
    if (!exchange_continues(exchange))
        record_exchange(exchange, exchange->response.status);
}

void exchange_continue(struct http_exchange *exchange)
{
    if (exchange->forward.continues)
        forward_continue(&exchange->forward, &exchange->response);
    else
        response_await_events(&exchange->response);
    exchange_record_if_complete(exchange);
}

void exchange_free(struct http_exchange *exchange)
{
    record_exchange(exchange, exchange_continues(exchange) ? STATUS_GONE : exchange->response.status);
    forward_free(&exchange->forward, &exchange->response);
    response_free(&exchange->response);
    buffer_free(&exchange->body);
}
