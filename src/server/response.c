#include "server/response.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <time.h>

#include "base/system.h"
#include "comm/stream.h"
#include "server/fields.h"
#include "server/tools.h"

static const double KEEP_ALIVE_SECONDS = 1;

static void make_key(char key[static ID_CAPACITY])
{
    unsigned char bytes[12];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(key, ID_CAPACITY, bytes, sizeof bytes);
}

static void tell(struct response *response, enum stream_event stream_event, struct choice_output *choice)
{
    if (response->request->params.streams)
        response->adapter->tell(response, stream_event, choice);
}

static bool check_lengths(struct response *response, const struct params *params)
{
    const struct model *model = response->server->model;
    size_t context = params->context;
    for (const struct tokens *prompt = params->prompts; prompt < params->prompts + params->prompt_count;
         prompt++) {
        if (prompt->count == 0)
            return failure("the prompt is empty");
        if (prompt->count < context) {
            if (!model_check_tokens(model, prompt->ids, prompt->count))
                return false;
            continue;
        }
        response->code = "context_length_exceeded";
        /* Agents know these words, and shorten their history on them. */
        return failure(
            "prompt is too long: %zu tokens > %zu maximum; the maximum context length is %zu tokens%s%s",
            prompt->count, context - 1, context,
            context < model->decoder.context ? ", which is what memory holds" : "",
            params->cut_short ? "; only the start of the prompt was counted" : "");
    }
    return true;
}

/* What logprobs are known to need is reserved, so that a request is not refused after it was computed. A
 * buffer that grows takes up to twice its size. */
static bool reserve_logprobs(struct response *response, const struct params *params)
{
    size_t tokens = 0;
    for (size_t i = 0; params->scored && i < params->prompt_count; i++) {
        size_t prompt = params->prompts[i].count,
               reply = smaller(params->max_tokens, params->context - prompt);
        bool limited = params->max_tokens != SIZE_MAX || params->endless;
        tokens += params->copies * ((params->echoes ? prompt : 0) + (limited ? reply : 0));
    }
    return memory_tracker_reserve(&response->memory, 2 * tokens * logprobs_token_size(params->alternatives));
}

bool response_begin(struct response *response, json_t *body)
{
    struct server *server = response->server;
    response->status = 500;
    if (!(response->request = request_create(body, &response->memory)))
        return false;
    struct params *params = &response->request->params;
    params->context = engine_figures(&server->engine).context;
    response->status = 400;
    if (!response->adapter->read(response, params) || !check_lengths(response, params))
        return false;
    response->status = 500;
    memory_tracker_shrink(&response->memory);
    if (!reserve_logprobs(response, params) ||
        !(response->choices = allocate(params_choices(params), sizeof *response->choices)))
        return false;
    for (size_t i = 0; i < params_choices(params); i++)
        response->choices[response->choice_count++] = (struct choice_output){
            .index = i,
            .logprobs = {.text_processor = server->text_processor, .alternatives = params->alternatives}};
    make_key(response->key);
    response->created = time(NULL);
    response->joined = engine_join(&server->engine, response->request, &response->status);
    if (!response->joined)
        return false;
    response->status = 200;
    tell(response, STREAM_EVENT_BEGIN, NULL);
    return true;
}

static bool open_block(struct response *response, struct choice_output *choice,
                       const struct output_delta *piece)
{
    if (choice->block_count)
        tell(response, STREAM_EVENT_BLOCK_CLOSES, choice);
    size_t scored = choice->block_count ? last_block(choice)->end_score : 0;
    if (!reserve(&choice->blocks, &choice->capacity, choice->block_count + 1, sizeof *choice->blocks))
        return false;
    choice->blocks[choice->block_count++] =
        (struct content_block){piece->kind, .first_score = scored, .name = json_of_text(piece->name)};
    make_key(last_block(choice)->key);
    last_block(choice)->unfinished = piece->kind == DELTA_CALL;
    last_block(choice)->is_custom =
        piece->kind == DELTA_CALL && json_member(response->request->params.custom_tools, piece->name);
    choice->call_blocks += piece->kind == DELTA_CALL;
    tell(response, STREAM_EVENT_BLOCK_OPENS, choice);
    return true;
}

static bool grow_block(struct response *response, struct choice_output *choice, const char *text, size_t size)
{
    if (!buffer_append(&last_block(choice)->text, text, size))
        return false;
    last_block(choice)->end_score = choice->logprobs.count;
    tell(response, STREAM_EVENT_BLOCK_GROWS, choice);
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
    bool ok = open_block(response, choice, &(struct output_delta){DELTA_CALL, .name = held->name.data}) &&
              grow_block(response, choice, held->text.data, held->text.size);
    drop_held_call(choice);
    return ok;
}

/* What is streamed cannot be taken back. So a short call is held, and can still become text if it is
 * malformed. */
static bool add_call_part(struct response *response, struct choice_output *choice,
                          const struct output_delta *piece)
{
    enum { HELD_BYTES = 128 };
    struct held_call *held = &choice->held;
    if (choice->streaming_call)
        return grow_block(response, choice, piece->text, piece->size);
    return (held->name.size || buffer_append_text(&held->name, piece->name)) &&
           buffer_append(&held->text, piece->text, piece->size) &&
           (held->text.size < HELD_BYTES || stream_held_call(response, choice));
}

static bool end_call(struct response *response, struct choice_output *choice,
                     const struct output_delta *piece)
{
    bool streamed = choice->streaming_call;
    choice->streaming_call = false;
    drop_held_call(choice);
    if (piece->kind == DELTA_CALL_DROPPED)
        return true;
    if (!streamed && !open_block(response, choice, piece))
        return false;
    size_t known = last_block(choice)->text.size;
    last_block(choice)->unfinished = false;
    choice->calls++;
    return grow_block(response, choice, piece->text + known, piece->size - known);
}

static bool add_piece(struct response *response, struct choice_output *choice,
                      const struct output_delta *piece)
{
    if (piece->kind == DELTA_CALL_PART)
        return add_call_part(response, choice, piece);
    if (piece->kind == DELTA_CALL || piece->kind == DELTA_CALL_DROPPED)
        return end_call(response, choice, piece);
    bool continues = choice->block_count && last_block(choice)->kind == piece->kind;
    return (continues || open_block(response, choice, piece)) &&
           grow_block(response, choice, piece->text, piece->size);
}

static bool take_event(void *context, const struct event *event)
{
    struct response *response = context;
    struct choice_output *choice = &response->choices[event->index];
    if (event->kind == EVENT_PIECE)
        return add_piece(response, choice, &event->piece);
    if (event->kind == EVENT_SCORES)
        return logprobs_add(&choice->logprobs, event->scores, event->score_count);
    choice->finish_info = event->finish_info;
    choice->ended = true;
    response->ended++;
    if (choice->block_count)
        tell(response, STREAM_EVENT_BLOCK_CLOSES, choice);
    tell(response, STREAM_EVENT_CHOICE_ENDS, choice);
    return true;
}

/* Waits a second at most, and returns whether the client is still there. One that sends its next request
 * early is only watched for errors. */
static bool await_event(const struct response *response, double deadline)
{
    ssize_t ahead = recv(response->socket, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT);
    if (ahead == 0 || (ahead < 0 && !stream_busy()))
        return false;
    struct pollfd watches[] = {{.fd = response->request->bell[0], .events = POLLIN},
                               {.fd = response->socket, .events = ahead > 0 ? 0 : POLLIN}};
    stream_wait(watches, COUNT_OF(watches), deadline);
    return !(watches[1].revents & (POLLERR | POLLHUP));
}

static bool collect(struct response *response, double deadline)
{
    if (!await_event(response, deadline)) {
        response->status = STATUS_GONE;
        return failure("the client left");
    }
    int status = response->status;
    /* What fails after the reply is whole is no longer its concern. */
    bool ok = request_collect(response->request, take_event, response, &status) ||
              response->ended == response->choice_count;
    response->status = ok ? response->status : status;
    return ok;
}

static void blame_memory(struct response *response)
{
    enum memory_refusal refusal = response->memory.refusal;
    if (refusal == MEMORY_GRANTED || response->status == STATUS_GONE)
        return;
    response->status = refusal == MEMORY_TOO_MUCH ? 413 : 429;
    response->code = NULL;
    if (refusal == MEMORY_TOO_MUCH)
        error_set(
            "the request needs more than the %.3g MB of memory that one may hold; send less, or lower n, "
            "max_tokens or top_logprobs",
            (double)memory_tracker_limit(response->memory.pool) / 1e6);
    else
        error_set("other requests hold the memory that this one needs; try again");
}

void response_note_failure(struct response *response)
{
    blame_memory(response);
    error_copy(response->cause);
}

static void leave(struct response *response)
{
    if (response->joined)
        engine_leave(&response->server->engine, response->request);
    response->joined = false;
    response->over = true;
}

json_t *response_await(struct response *response)
{
    bool ok = true;
    while (ok && response->ended < response->choice_count)
        ok = collect(response, INFINITY);
    leave(response);
    return ok ? response->adapter->whole(response) : NULL;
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
    tell(response, STREAM_EVENT_FAILURE, NULL);
    memory_tracker_enter(tracker);
    leave(response);
}

static bool break_silence(struct response *response)
{
    struct choice_output *unended = NULL;
    buffer_print(&response->output.text, ": keepalive %zu/%zu\n\n", (size_t)response->request->progress,
                 response->request->params.prompts[0].count);
    for (size_t i = response->choice_count; i-- > 0;) {
        if (!stream_held_call(response, &response->choices[i]))
            return false;
        unended = response->choices[i].ended ? unended : &response->choices[i];
    }
    tell(response, STREAM_EVENT_SILENCE, unended);
    return true;
}

void response_await_events(struct response *response)
{
    struct buffer *events = &response->output.text;
    double deadline = clock_now() + KEEP_ALIVE_SECONDS;
    while (events->size == 0 && !response->over) {
        bool ok = collect(response, deadline);
        if (ok && response->ended == response->choice_count) {
            tell(response, STREAM_EVENT_END, NULL);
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
    if (response->request)
        engine_await_request(&response->server->engine, response->request);
    for (size_t i = 0; i < response->choice_count; i++) {
        struct choice_output *choice = &response->choices[i];
        for (size_t b = 0; b < choice->block_count; b++) {
            buffer_free(&choice->blocks[b].text);
            json_decref(choice->blocks[b].name);
        }
        deallocate(choice->blocks);
        drop_held_call(choice);
        logprobs_free(&choice->logprobs);
    }
    deallocate(response->choices);
    output_free(&response->output);
    json_decref(response->settings);
    request_free(response->request);
}

void response_send(struct response *response, json_t *event)
{
    struct buffer *events = &response->output.text;
    if (response->adapter->names_events)
        buffer_print(events, "event: %s\n", type_of(event, "error"));
    buffer_append_text(events, "data: ");
    json_append(events, event);
    buffer_append_text(events, "\n\n");
    response->event_count++;
    json_decref(event);
}

/* A prompt counts once for all of its choices, with the least that any of them found cached. */
struct usage_counts response_usage(const struct response *response)
{
    const struct params *params = &response->request->params;
    struct usage_counts usage = {0};
    for (size_t prompt = 0, first = 0; first < response->choice_count; prompt++, first += params->copies) {
        size_t cached = SIZE_MAX;
        for (size_t i = first; i < first + params->copies; i++) {
            const struct finish_info *finish_info = &response->choices[i].finish_info;
            cached = smaller(cached, finish_info->cached_tokens);
            usage.generated += (json_int_t)finish_info->tokens;
            usage.reasoning += (json_int_t)finish_info->reasoning_tokens;
        }
        usage.prompt += (json_int_t)params->prompts[prompt].count;
        usage.cached += (json_int_t)cached;
    }
    return usage;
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
    size_t first = block->told;
    block->told = larger(first, input ? json_string_length(input) : block->text.size);
    json_t *added = block->told > first ? json_of_bytes(text + first, block->told - first) : json_of_text("");
    json_decref(input);
    return added;
}

json_t *new_logprobs(struct response *response, const struct choice_output *choice, enum logprobs_list list)
{
    return output_placeholder(&response->output, &choice->logprobs, list, choice->scores_told,
                              choice->logprobs.count);
}
