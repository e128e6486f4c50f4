#include "server/response.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/descriptor.h"
#include "base/json_fields.h"
#include "base/system.h"
#include "server/chat_body.h"
#include "server/tools.h"

static void make_key(char key[static ID_CAPACITY])
{
    unsigned char bytes[12];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(key, ID_CAPACITY, bytes, sizeof bytes);
}

static void emit(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    if (response->info->stream)
        response->adapter->emit(response, event_kind, choice);
}

bool response_fail_with(struct response *response, yoke_code code)
{
    static const int statuses[] = {
        [YOKE_INVALID] = 400, [YOKE_CONTEXT_LENGTH] = 400, [YOKE_TOO_LARGE] = 413,
        [YOKE_BUSY] = 429,    [YOKE_UNAVAILABLE] = 503,    [YOKE_CANCELLED] = STATUS_GONE};
    response->status = code < COUNT_OF(statuses) && statuses[code] ? statuses[code] : 500;
    response->code = code == YOKE_CONTEXT_LENGTH ? "context_length_exceeded" : NULL;
    return false;
}

/* Takes the reference to `body`, which is all that the response's memory holds so far. */
static bool write_request(struct response *response, json_t *body, struct buffer *text)
{
    size_t body_bytes = response->memory.used;
    response->custom_tools = json_new_object();
    bool generates = response->adapter->kind == YOKE_CHAT || response->adapter->kind == YOKE_COMPLETION;
    bool ok =
        response->adapter->rewrite(response, body) &&
        (!generates || (aliases_rename(body) &&
                        chat_body_simplify(body, yoke_engine_takes_images(response->server->engine)))) &&
        json_append(text, body);
    json_decref(body);
    memory_unclaim(body_bytes);
    return ok || response_fail_with(response, YOKE_INVALID);
}

int32_t *response_tokenize(struct response *response, json_t *body, size_t *count)
{
    struct buffer text = {0};
    int32_t *ids = NULL;
    if (!json_member(body, "max_tokens"))
        field_set(body, "max_tokens", json_integer(1));
    if (write_request(response, body, &text) &&
        !(ids = yoke_engine_tokenize(response->server->engine, response->adapter->kind, text.data, text.size,
                                     count)))
        response_fail_with(response, yoke_error_code());
    buffer_free(&text);
    if (ids)
        response->status = 200;
    return ids;
}

bool response_begin(struct response *response, json_t *body)
{
    yoke_engine *engine = response->server->engine;
    struct buffer text = {0};
    bool ok = write_request(response, body, &text) &&
              ((response->request = yoke_submit(engine, response->adapter->kind, text.data, text.size)) ||
               response_fail_with(response, yoke_error_code()));
    buffer_free(&text);
    if (!ok)
        return false;
    const yoke_request_info *info = response->info = yoke_request_describe(response->request);
    if (!(response->choices = allocate(info->choice_count, sizeof *response->choices)))
        return response_fail_with(response, YOKE_FAILED);
    for (size_t i = 0; i < info->choice_count; i++)
        response->choices[response->choice_count++] = (struct choice_output){
            .index = i, .logprobs = {.engine = engine, .alternatives = info->top_logprobs}};
    make_key(response->key);
    response->created = time(NULL);
    response->submitted_at = clock_now();
    response->joined = true;
    response->status = 200;
    emit(response, STREAM_EVENT_BEGIN, NULL);
    return true;
}

static bool open_block(struct response *response, struct choice_output *choice, const yoke_event *delta)
{
    if (choice->block_count)
        emit(response, STREAM_EVENT_BLOCK_CLOSES, choice);
    size_t scored = choice->block_count ? last_block(choice)->end_score : 0;
    if (!reserve(&choice->blocks, &choice->capacity, choice->block_count + 1, sizeof *choice->blocks))
        return false;
    choice->blocks[choice->block_count++] =
        (struct content_block){delta->kind, .first_score = scored, .name = json_of_text(delta->name)};
    make_key(last_block(choice)->key);
    last_block(choice)->unfinished = delta->kind == YOKE_EVENT_TOOL_CALL;
    last_block(choice)->is_custom =
        delta->kind == YOKE_EVENT_TOOL_CALL && json_member(response->custom_tools, delta->name);
    choice->call_blocks += delta->kind == YOKE_EVENT_TOOL_CALL;
    emit(response, STREAM_EVENT_BLOCK_OPENS, choice);
    return true;
}

static bool grow_block(struct response *response, struct choice_output *choice, const char *text, size_t size)
{
    if (!buffer_append(&last_block(choice)->text, text, size))
        return false;
    last_block(choice)->end_score = choice->logprobs.count;
    emit(response, STREAM_EVENT_BLOCK_GROWS, choice);
    return true;
}

static void drop_held_call(struct choice_output *choice)
{
    buffer_free(&choice->held.name);
    buffer_free(&choice->held.text);
}

static bool stream_held_call(struct response *response, struct choice_output *choice)
{
    const struct held_call *held = &choice->held;
    if (held->text.size == 0)
        return true;
    choice->streaming_call = true;
    bool ok = open_block(response, choice, &(yoke_event){YOKE_EVENT_TOOL_CALL, .name = held->name.data}) &&
              grow_block(response, choice, held->text.data, held->text.size);
    drop_held_call(choice);
    return ok;
}

/* What is streamed cannot be taken back. So a short call is held, and can still become text if it is
 * malformed. */
static bool add_call_part(struct response *response, struct choice_output *choice, const yoke_event *delta)
{
    enum { HELD_BYTES = 128 };
    struct held_call *held = &choice->held;
    if (choice->streaming_call)
        return grow_block(response, choice, delta->text, delta->text_size);
    return (held->name.size || buffer_append_text(&held->name, delta->name)) &&
           buffer_append(&held->text, delta->text, delta->text_size) &&
           (held->text.size < HELD_BYTES || stream_held_call(response, choice));
}

static bool end_call(struct response *response, struct choice_output *choice, const yoke_event *delta)
{
    bool streamed = choice->streaming_call;
    choice->streaming_call = false;
    drop_held_call(choice);
    if (delta->kind == YOKE_EVENT_TOOL_CALL_DROPPED)
        return true;
    if (!streamed && !open_block(response, choice, delta))
        return false;
    size_t known = last_block(choice)->text.size;
    last_block(choice)->unfinished = false;
    choice->calls++;
    return grow_block(response, choice, delta->text + known, delta->text_size - known);
}

static bool add_delta(struct response *response, struct choice_output *choice, const yoke_event *delta)
{
    if (delta->kind == YOKE_EVENT_TOOL_CALL_DELTA)
        return add_call_part(response, choice, delta);
    if (delta->kind == YOKE_EVENT_TOOL_CALL || delta->kind == YOKE_EVENT_TOOL_CALL_DROPPED)
        return end_call(response, choice, delta);
    bool continues = choice->block_count && last_block(choice)->kind == delta->kind;
    return (continues || open_block(response, choice, delta)) &&
           grow_block(response, choice, delta->text, delta->text_size);
}

static bool take_event(struct response *response, const yoke_event *event)
{
    struct choice_output *choice = &response->choices[event->choice];
    if (event->kind == YOKE_EVENT_TOKEN)
        return !event->logprob_count ||
               logprobs_add(&choice->logprobs, event->logprobs, event->logprob_count);
    if (event->kind != YOKE_EVENT_FINISH)
        return add_delta(response, choice, event);
    if (event->value_count &&
        !buffer_append(&choice->values, event->values, event->value_count * sizeof *event->values))
        return false;
    choice->finish_info.cut_off = strcmp(event->finish_reason, "length") == 0;
    choice->finish_info.stop = event->text_size ? json_of_bytes(event->text, event->text_size) : NULL;
    choice->finish_info.tokens = event->completion_tokens;
    choice->finish_info.reasoning_tokens = event->reasoning_tokens;
    choice->finish_info.cached_tokens = event->cached_tokens;
    choice->finish_info.first_token_seconds = event->first_token_seconds;
    choice->finish_info.decode_seconds = event->decode_seconds;
    choice->ended = true;
    response->ended++;
    if (choice->block_count)
        emit(response, STREAM_EVENT_BLOCK_CLOSES, choice);
    emit(response, STREAM_EVENT_CHOICE_ENDS, choice);
    return true;
}

enum client_state response_watch_client(struct response *response)
{
    struct pollfd watch = {.fd = response->socket};
    ssize_t ahead = recv(response->socket, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT);
    if (ahead < 0 && descriptor_busy())
        return CLIENT_QUIET;
    if (ahead > 0 && poll(&watch, 1, 0) <= 0)
        return CLIENT_AHEAD;
    response->status = STATUS_GONE;
    error_set("the client left");
    return CLIENT_GONE;
}

/* Waits a second at most. A stream stops at a batch's size, or an engine that is ahead would keep its events
 * from ever being sent. */
static bool collect(struct response *response, double deadline)
{
    enum { BATCH_BYTES = 16 << 10 };
    enum client_state client = response_watch_client(response);
    if (client == CLIENT_GONE)
        return false;
    struct pollfd watches[] = {{.fd = response->info->descriptor, .events = POLLIN},
                               {.fd = response->socket, .events = client == CLIENT_QUIET ? POLLIN : 0}};
    for (bool first = true; first || response->output.text.size < BATCH_BYTES; first = false) {
        const yoke_event *event = yoke_poll(response->request, 0);
        if (first && event->kind == YOKE_EVENT_NONE) {
            descriptors_wait(watches, COUNT_OF(watches), deadline);
            continue;
        }
        if (event->kind == YOKE_EVENT_NONE || event->kind == YOKE_EVENT_DONE)
            return true;
        if (event->kind == YOKE_EVENT_ERROR) {
            error_set("%s", event->text);
            return response_fail_with(response, event->code);
        }
        if (!take_event(response, event))
            return response_fail_with(response, YOKE_FAILED);
    }
    return true;
}

void response_note_failure(struct response *response)
{
    if (response->status != STATUS_GONE && memory_tracker_explain(&response->memory))
        response_fail_with(response, yoke_error_code());
    error_copy(response->cause);
}

static void leave(struct response *response)
{
    if (response->joined)
        yoke_cancel(response->request);
    response->joined = false;
    response->over = true;
}

bool response_await(struct response *response)
{
    bool ok = true;
    while (ok && response->ended < response->choice_count)
        ok = collect(response, INFINITY);
    leave(response);
    if (!ok || response->adapter->write_whole)
        return ok && response->adapter->write_whole(response);
    json_t *reply = response->adapter->whole(response);
    ok = reply && json_append(&response->output.text, reply);
    json_decref(reply);
    return ok;
}

/* Events that found no memory are dropped, and the error is outside the limit. */
static void fail_stream(struct response *response)
{
    if (response->output.text.failed) {
        output_free(&response->output);
        response->status = 500;
    }
    response_note_failure(response);
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    emit(response, STREAM_EVENT_FAILURE, NULL);
    memory_tracker_enter(tracker);
    leave(response);
}

static bool break_silence(struct response *response)
{
    struct choice_output *unended = NULL;
    if (response->adapter->framing != FRAMING_NDJSON)
        buffer_print(&response->output.text, ": keepalive %zu/%zu\n\n",
                     yoke_request_progress(response->request), response->info->prompt_tokens[0]);
    for (size_t i = response->choice_count; i-- > 0;) {
        if (!stream_held_call(response, &response->choices[i]))
            return false;
        unended = response->choices[i].ended ? unended : &response->choices[i];
    }
    emit(response, STREAM_EVENT_SILENCE, unended);
    return true;
}

void response_await_events(struct response *response)
{
    struct buffer *events = &response->output.text;
    double deadline = clock_now() + KEEP_ALIVE_SECONDS;
    while (events->size == 0 && !response->over) {
        bool ok = collect(response, deadline);
        if (ok && response->ended == response->choice_count) {
            emit(response, STREAM_EVENT_END, NULL);
            leave(response);
        } else if (ok && events->size == 0 && clock_now() >= deadline) {
            ok = break_silence(response);
        }
        if (!ok || events->failed)
            fail_stream(response);
    }
}

void response_free(struct response *response)
{
    leave(response);
    yoke_request_free(response->request);
    for (size_t i = 0; i < response->choice_count; i++) {
        struct choice_output *choice = &response->choices[i];
        for (size_t b = 0; b < choice->block_count; b++) {
            buffer_free(&choice->blocks[b].text);
            json_decref(choice->blocks[b].name);
        }
        deallocate(choice->blocks);
        json_decref(choice->finish_info.stop);
        drop_held_call(choice);
        buffer_free(&choice->values);
        logprobs_free(&choice->logprobs);
    }
    deallocate(response->choices);
    output_free(&response->output);
    json_decref(response->settings);
    json_decref(response->custom_tools);
}

void response_send(struct response *response, json_t *event)
{
    struct buffer *events = &response->output.text;
    enum stream_framing framing = response->adapter->framing;
    if (framing == FRAMING_NAMED_SSE)
        buffer_print(events, "event: %s\n", type_of(event, "error"));
    if (framing != FRAMING_NDJSON)
        buffer_append_text(events, "data: ");
    json_append(events, event);
    buffer_append_text(events, framing == FRAMING_NDJSON ? "\n" : "\n\n");
    response->event_count++;
    json_decref(event);
}

/* A prompt counts once for all of its choices, with the least that any of them found cached. */
struct usage_counts response_usage(const struct response *response)
{
    size_t copies = response->choice_count ? response->choice_count / response->info->prompt_count : 0;
    struct usage_counts usage = {0};
    for (size_t prompt = 0, first = 0; first < response->choice_count; prompt++, first += copies) {
        size_t cached = SIZE_MAX;
        for (size_t i = first; i < first + copies; i++) {
            const struct choice_output *choice = &response->choices[i];
            cached = smaller(cached, choice->finish_info.cached_tokens);
            usage.generated += (json_int_t)choice->finish_info.tokens;
            usage.reasoning += (json_int_t)choice->finish_info.reasoning_tokens;
        }
        usage.prompt += (json_int_t)response->info->prompt_tokens[prompt];
        usage.cached += (json_int_t)cached;
    }
    return usage;
}

json_t *joined_text(const struct choice_output *choice, yoke_event_kind kind)
{
    struct buffer text = {0};
    for (size_t i = 0; i < choice->block_count; i++)
        if (choice->blocks[i].kind == kind)
            buffer_append(&text, choice->blocks[i].text.data, choice->blocks[i].text.size);
    json_t *string = text.failed ? NULL : json_of_bytes(text.data, text.size);
    buffer_free(&text);
    return string;
}

json_t *block_arguments(const struct content_block *block)
{
    json_t *arguments = json_parse("a call", block->text.data, block->text.size);
    return arguments ? arguments : json_pack("{s:o}", "arguments", block_text(block));
}

json_t *block_text(const struct content_block *block)
{
    json_t *input = block->is_custom ? tools_custom_input(&block->text) : NULL;
    return input ? input : json_of_bytes(block->text.data, block->is_custom ? 0 : block->text.size);
}

json_t *take_new_text(struct choice_output *choice)
{
    struct content_block *block = last_block(choice);
    json_t *input = block->is_custom ? block_text(block) : NULL;
    const char *text = input ? json_string_value(input) : block->text.data;
    size_t first = block->sent;
    block->sent = larger(first, input ? json_string_length(input) : block->text.size);
    json_t *added = block->sent > first ? json_of_bytes(text + first, block->sent - first) : json_of_text("");
    json_decref(input);
    return added;
}

json_t *new_logprobs(struct response *response, const struct choice_output *choice, enum logprobs_list list)
{
    return output_placeholder(&response->output, &choice->logprobs, list, choice->scores_sent,
                              choice->logprobs.count);
}
