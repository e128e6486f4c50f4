#include "server/forward.h"

#include <math.h>
#include <stdlib.h>

#include "base/json_fields.h"
#include "base/system.h"

static size_t find_task(const struct catalog *catalog, const char *task)
{
    size_t model = 0;
    while (model < catalog->count && strcmp(catalog->entries[model].task, task) != 0)
        model++;
    return model;
}

/* Ollama's apps add a tag. */
static bool is_named(const struct catalog_entry *entry, const char *name)
{
    size_t size = strlen(entry->name);
    return name && strncmp(name, entry->name, size) == 0 &&
           (!name[size] || strcmp(name + size, ":latest") == 0);
}

size_t forward_choose(const struct catalog *catalog, const json_t *body, yoke_request_kind kind)
{
    for (size_t model = 0; model < catalog->count; model++)
        if (is_named(&catalog->entries[model], json_text(body, "model")))
            return model;
    size_t model = find_task(catalog, kind == YOKE_RERANK      ? "rerank"
                                      : kind == YOKE_EMBEDDING ? "embed"
                                                               : "generate");
    if (model == catalog->count && kind == YOKE_RERANK)
        model = find_task(catalog, "embed");
    return model < catalog->count ? model : 0;
}

/* As Go writes one, such as "1h30m". A number alone is seconds. */
static double parse_duration(const char *text)
{
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}, {"", 1}};
    double total = 0, sign = *text == '-' ? -1 : 1;
    for (text += sign < 0; *text;) {
        char *end;
        double count = strtod(text, &end);
        size_t unit = 0;
        while (!text_starts_with(end, units[unit].name))
            unit++;
        if (end == text || (*end && !*units[unit].name))
            return NAN;
        total += count * units[unit].seconds;
        text = end + strlen(units[unit].name);
    }
    return sign * total;
}

/* Ollama's, where less than nothing is for ever. */
static bool read_keep_alive(const json_t *body, double *seconds)
{
    const json_t *given = json_member(body, "keep_alive");
    *seconds = json_is_string(given)   ? parse_duration(json_string_value(given))
               : json_is_number(given) ? json_number_value(given)
                                       : NAN;
    *seconds = *seconds < 0 ? INFINITY : *seconds;
    return !given || !isnan(*seconds) || failure("keep_alive must be seconds, or a duration such as \"10m\"");
}

static bool claim(struct forward *forward, struct response *response)
{
    forward->claims = catalog_request(response->server->catalog, &forward->ticket, clock_now());
    return forward->claims || response_fail_with(response, yoke_error_code());
}

static bool await_model(struct forward *forward, struct response *response, double deadline, bool *granted)
{
    do {
        if (!catalog_await(response->server->catalog, &forward->ticket, deadline, granted))
            return response_fail_with(response, yoke_error_code());
        if (response_watch_client(response) == CLIENT_GONE)
            return false;
    } while (!*granted && clock_now() < deadline);
    return true;
}

/* A client may leave at a stream's last event, just before the model's server ends the body. */
static bool had_whole_reply(struct forward *forward, struct response *response)
{
    struct upstream *upstream = &forward->upstream;
    struct saved_error saved = error_save();
    bool ok = upstream->status == 200;
    for (size_t turn = 0; ok && turn < 2 && !upstream->ended; turn++)
        ok = upstream_advance(upstream, -1) && upstream->reply->size == 0;
    error_restore(&saved);
    if (ok && upstream->ended)
        response->status = 200;
    return ok && upstream->ended;
}

/* Waits until `deadline` at most for the model, and after that a moment for its server. */
static bool advance(struct forward *forward, struct response *response, double deadline)
{
    struct upstream *upstream = &forward->upstream;
    bool granted = upstream->reply;
    if (!granted && !await_model(forward, response, deadline, &granted))
        return false;
    if (!granted)
        return true;
    if (!upstream->reply) {
        upstream->reply = &response->output.text;
        if (!upstream_start(upstream, forward->ticket.port, response->server->catalog->key, forward->path,
                            forward->text))
            return response_fail_with(response, YOKE_FAILED);
    }
    enum client_state client = response_watch_client(response);
    if (client == CLIENT_GONE)
        return had_whole_reply(forward, response);
    return upstream_advance(upstream, client == CLIENT_QUIET ? response->socket : -1) ||
           response_fail_with(response, yoke_error_code());
}

static bool is_ollamas(const struct response *response)
{
    return response->adapter->error == ollama_error;
}

/* A request without input, and with no time to keep the model, only unloads it. */
static bool unload(struct forward *forward, struct response *response, json_t *answer)
{
    catalog_dismiss(response->server->catalog, forward->ticket.model);
    if (json_member(answer, "done_reason"))
        field_set(answer, "done_reason", json_of_text("unload"));
    bool ok = json_append(&response->output.text, answer) && buffer_append_text(&response->output.text, "\n");
    json_decref(answer);
    response->status = ok ? 200 : 500;
    return ok;
}

bool forward_begin(struct forward *forward, struct response *response, const char *path,
                   const struct buffer *text, json_t *body, size_t body_bytes)
{
    const struct api_adapter *adapter = response->adapter;
    const json_t *stream = json_member(body, "stream");
    *forward = (struct forward){
        .ticket = {forward_choose(response->server->catalog, body, adapter->kind), .keep_alive = NAN},
        .path = path,
        .text = text,
        .streams = adapter->emit && (stream ? json_is_true(stream) : is_ollamas(response))};
    response->model = response->server->catalog->entries[forward->ticket.model].name;
    bool ok = !is_ollamas(response) || read_keep_alive(body, &forward->ticket.keep_alive);
    json_t *answer = forward->ticket.keep_alive == 0 && adapter->answer_without_model
                         ? adapter->answer_without_model(response, body)
                         : NULL;
    json_decref(body);
    memory_unclaim(body_bytes);
    memory_tracker_shrink(&response->memory);
    if (answer)
        return unload(forward, response, answer);
    const struct upstream *upstream = &forward->upstream;
    double deadline = forward->streams ? clock_now() + KEEP_ALIVE_SECONDS : INFINITY;
    ok = ok && claim(forward, response);
    while (ok && upstream->status != 200 && !upstream->ended && (upstream->reply || clock_now() < deadline))
        ok = advance(forward, response, deadline);
    if (!ok)
        return false;
    response->status = upstream->status ? upstream->status : 200;
    forward->streams &= response->status == 200;
    forward->continues = !upstream->ended;
    ok = response->status == 200 ||
         buffer_append(&response->output.text, upstream->error.data, upstream->error.size);
    if (upstream->ended)
        forward_free(forward, response);
    return ok;
}

static void keep_alive(struct response *response)
{
    if (response->adapter->framing != FRAMING_NDJSON)
        buffer_append_text(&response->output.text, ": loading\n\n");
    if (response->adapter->waiting_event)
        response_send(response, response->adapter->waiting_event(response));
}

/* A stream has its status already, so an error becomes its last event. */
static void end_in_error(struct forward *forward, struct response *response, json_t *refusal)
{
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    if (refusal)
        response->status = forward->upstream.status;
    else
        response_note_failure(response);
    if (forward->streams)
        response_send(response,
                      refusal ? refusal : response->adapter->error(response->status, NULL, error_message()));
    else
        response->output.text.failed = true;
    memory_tracker_enter(tracker);
}

void forward_continue(struct forward *forward, struct response *response)
{
    const struct upstream *upstream = &forward->upstream;
    double deadline = clock_now() + KEEP_ALIVE_SECONDS;
    bool ok = true;
    while (ok && !upstream->ended && response->output.text.size == 0) {
        ok = advance(forward, response, deadline);
        if (ok && !upstream->status && clock_now() >= deadline)
            keep_alive(response);
    }
    if (ok && !upstream->ended)
        return;
    if (!ok || upstream->status != 200)
        end_in_error(forward, response,
                     ok ? json_parse("the model's error", upstream->error.data, upstream->error.size) : NULL);
    forward->continues = false;
    forward_free(forward, response);
}

bool forward_load(struct forward *forward, struct response *response, size_t model)
{
    *forward = (struct forward){.ticket = {model, .keep_alive = NAN}};
    bool ok = claim(forward, response) && await_model(forward, response, INFINITY, &(bool){false});
    forward_free(forward, response);
    return ok;
}

void forward_free(struct forward *forward, struct response *response)
{
    upstream_free(&forward->upstream);
    if (forward->claims)
        catalog_release(response->server->catalog, &forward->ticket, clock_now());
    forward->claims = false;
}
