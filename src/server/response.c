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

static void tell(struct transaction *transaction, enum moment moment, struct choice_output *choice)
{
    if (transaction->task->order.streams)
        transaction->dialect->tell(transaction, moment, choice);
}

static bool check_lengths(struct transaction *transaction, const struct order *order)
{
    const struct model *model = transaction->server->model;
    size_t context = order->context;
    for (const struct tokens *prompt = order->prompts; prompt < order->prompts + order->prompt_count;
         prompt++) {
        if (prompt->count == 0)
            return failure("the prompt is empty");
        if (prompt->count < context) {
            if (!model_check_tokens(model, prompt->ids, prompt->count))
                return false;
            continue;
        }
        transaction->code = "context_length_exceeded";
        /* Agents know these words, and shorten their history on them. */
        return failure(
            "prompt is too long: %zu tokens > %zu maximum; the maximum context length is %zu tokens%s%s",
            prompt->count, context - 1, context,
            context < model->decoder.context ? ", which is what memory holds" : "",
            order->cut_short ? "; only the start of the prompt was counted" : "");
    }
    return true;
}

/* What logprobs are known to need is reserved, so that a request is not refused after it was computed. A
 * buffer that grows takes up to twice its size. */
static bool reserve_logprobs(struct transaction *transaction, const struct order *order)
{
    size_t tokens = 0;
    for (size_t i = 0; order->scored && i < order->prompt_count; i++) {
        size_t prompt = order->prompts[i].count, reply = smaller(order->max_tokens, order->context - prompt);
        bool limited = order->max_tokens != SIZE_MAX || order->endless;
        tokens += order->copies * ((order->echoes ? prompt : 0) + (limited ? reply : 0));
    }
    return memory_tracker_reserve(&transaction->memory,
                                  2 * tokens * logprobs_token_size(order->alternatives));
}

bool transaction_begin(struct transaction *transaction, json_t *body)
{
    struct server *server = transaction->server;
    transaction->status = 500;
    if (!(transaction->task = task_create(body, &transaction->memory)))
        return false;
    struct order *order = &transaction->task->order;
    order->context = batcher_figures(&server->batcher).context;
    transaction->status = 400;
    if (!transaction->dialect->read(transaction, order) || !check_lengths(transaction, order))
        return false;
    transaction->status = 500;
    memory_tracker_shrink(&transaction->memory);
    if (!reserve_logprobs(transaction, order) ||
        !(transaction->choices = allocate(order_choices(order), sizeof *transaction->choices)))
        return false;
    for (size_t i = 0; i < order_choices(order); i++)
        transaction->choices[transaction->choice_count++] = (struct choice_output){
            .index = i, .logprobs = {.language = server->language, .alternatives = order->alternatives}};
    make_key(transaction->key);
    transaction->created = time(NULL);
    transaction->joined = batcher_join(&server->batcher, transaction->task, &transaction->status);
    if (!transaction->joined)
        return false;
    transaction->status = 200;
    tell(transaction, MOMENT_BEGIN, NULL);
    return true;
}

static bool open_block(struct transaction *transaction, struct choice_output *choice, const struct output_delta *piece)
{
    if (choice->block_count)
        tell(transaction, MOMENT_BLOCK_CLOSES, choice);
    size_t scored = choice->block_count ? last_block(choice)->end_score : 0;
    if (!reserve(&choice->blocks, &choice->capacity, choice->block_count + 1, sizeof *choice->blocks))
        return false;
    choice->blocks[choice->block_count++] =
        (struct content_block){piece->kind, .first_score = scored, .name = json_of_text(piece->name)};
    make_key(last_block(choice)->key);
    last_block(choice)->unfinished = piece->kind == PIECE_CALL;
    last_block(choice)->is_custom =
        piece->kind == PIECE_CALL && json_member(transaction->task->order.custom_tools, piece->name);
    choice->call_blocks += piece->kind == PIECE_CALL;
    tell(transaction, MOMENT_BLOCK_OPENS, choice);
    return true;
}

static bool grow_block(struct transaction *transaction, struct choice_output *choice, const char *text, size_t size)
{
    if (!buffer_append(&last_block(choice)->text, text, size))
        return false;
    last_block(choice)->end_score = choice->logprobs.count;
    tell(transaction, MOMENT_BLOCK_GROWS, choice);
    return true;
}

static void drop_held_call(struct choice_output *choice)
{
    buffer_free(&choice->held.name);
    buffer_free(&choice->held.text);
}

static bool stream_held_call(struct transaction *transaction, struct choice_output *choice)
{
    const struct held_call *held = &choice->held;
    if (held->text.size == 0)
        return true;
    choice->streaming_call = true;
    bool ok = open_block(transaction, choice, &(struct output_delta){PIECE_CALL, .name = held->name.data}) &&
              grow_block(transaction, choice, held->text.data, held->text.size);
    drop_held_call(choice);
    return ok;
}

/* What is streamed cannot be taken back. So a short call is held, and can still become text if it is
 * malformed. */
static bool add_call_part(struct transaction *transaction, struct choice_output *choice, const struct output_delta *piece)
{
    enum { HELD_BYTES = 128 };
    struct held_call *held = &choice->held;
    if (choice->streaming_call)
        return grow_block(transaction, choice, piece->text, piece->size);
    return (held->name.size || buffer_append_text(&held->name, piece->name)) &&
           buffer_append(&held->text, piece->text, piece->size) &&
           (held->text.size < HELD_BYTES || stream_held_call(transaction, choice));
}

static bool end_call(struct transaction *transaction, struct choice_output *choice, const struct output_delta *piece)
{
    bool streamed = choice->streaming_call;
    choice->streaming_call = false;
    drop_held_call(choice);
    if (piece->kind == PIECE_CALL_DROPPED)
        return true;
    if (!streamed && !open_block(transaction, choice, piece))
        return false;
    size_t known = last_block(choice)->text.size;
    last_block(choice)->unfinished = false;
    choice->calls++;
    return grow_block(transaction, choice, piece->text + known, piece->size - known);
}

static bool add_piece(struct transaction *transaction, struct choice_output *choice, const struct output_delta *piece)
{
    if (piece->kind == PIECE_CALL_PART)
        return add_call_part(transaction, choice, piece);
    if (piece->kind == PIECE_CALL || piece->kind == PIECE_CALL_DROPPED)
        return end_call(transaction, choice, piece);
    bool continues = choice->block_count && last_block(choice)->kind == piece->kind;
    return (continues || open_block(transaction, choice, piece)) &&
           grow_block(transaction, choice, piece->text, piece->size);
}

static bool take_news(void *context, const struct news *news)
{
    struct transaction *transaction = context;
    struct choice_output *choice = &transaction->choices[news->choice];
    if (news->kind == NEWS_PIECE)
        return add_piece(transaction, choice, &news->piece);
    if (news->kind == NEWS_SCORES)
        return logprobs_add(&choice->logprobs, news->scores, news->score_count);
    choice->outcome = news->outcome;
    choice->ended = true;
    transaction->ended++;
    if (choice->block_count)
        tell(transaction, MOMENT_BLOCK_CLOSES, choice);
    tell(transaction, MOMENT_CHOICE_ENDS, choice);
    return true;
}

/* Waits a second at most, and returns whether the client is still there. One that sends its next request
 * early is only watched for errors. */
static bool await_news(const struct transaction *transaction, double deadline)
{
    ssize_t ahead = recv(transaction->socket, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT);
    if (ahead == 0 || (ahead < 0 && !stream_busy()))
        return false;
    struct pollfd watches[] = {{.fd = transaction->task->bell[0], .events = POLLIN},
                               {.fd = transaction->socket, .events = ahead > 0 ? 0 : POLLIN}};
    stream_wait(watches, COUNT_OF(watches), deadline);
    return !(watches[1].revents & (POLLERR | POLLHUP));
}

static bool collect(struct transaction *transaction, double deadline)
{
    if (!await_news(transaction, deadline)) {
        transaction->status = STATUS_GONE;
        return failure("the client left");
    }
    int status = transaction->status;
    /* What fails after the reply is whole is no longer its concern. */
    bool ok = task_collect(transaction->task, take_news, transaction, &status) ||
              transaction->ended == transaction->choice_count;
    transaction->status = ok ? transaction->status : status;
    return ok;
}

static void blame_memory(struct transaction *transaction)
{
    enum memory_refusal refusal = transaction->memory.refusal;
    if (refusal == MEMORY_GRANTED || transaction->status == STATUS_GONE)
        return;
    transaction->status = refusal == MEMORY_TOO_MUCH ? 413 : 429;
    transaction->code = NULL;
    if (refusal == MEMORY_TOO_MUCH)
        error_set(
            "the request needs more than the %.3g MB of memory that one may hold; send less, or lower n, "
            "max_tokens or top_logprobs",
            (double)memory_tracker_limit(transaction->memory.pool) / 1e6);
    else
        error_set("other requests hold the memory that this one needs; try again");
}

void transaction_note_failure(struct transaction *transaction)
{
    blame_memory(transaction);
    error_copy(transaction->cause);
}

static void leave(struct transaction *transaction)
{
    if (transaction->joined)
        batcher_leave(&transaction->server->batcher, transaction->task);
    transaction->joined = false;
    transaction->over = true;
}

json_t *transaction_await(struct transaction *transaction)
{
    bool ok = true;
    while (ok && transaction->ended < transaction->choice_count)
        ok = collect(transaction, INFINITY);
    leave(transaction);
    return ok ? transaction->dialect->whole(transaction) : NULL;
}

/* Events that found no memory are dropped, and the error is outside the limit. */
static void fail_stream(struct transaction *transaction)
{
    if (transaction->output.text.failed) {
        output_free(&transaction->output);
        transaction->status = 500;
    }
    transaction_note_failure(transaction);
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    tell(transaction, MOMENT_FAILURE, NULL);
    memory_tracker_enter(tracker);
    leave(transaction);
}

static bool break_silence(struct transaction *transaction)
{
    struct choice_output *unended = NULL;
    buffer_print(&transaction->output.text, ": keepalive %zu/%zu\n\n", (size_t)transaction->task->progress,
                 transaction->task->order.prompts[0].count);
    for (size_t i = transaction->choice_count; i-- > 0;) {
        if (!stream_held_call(transaction, &transaction->choices[i]))
            return false;
        unended = transaction->choices[i].ended ? unended : &transaction->choices[i];
    }
    tell(transaction, MOMENT_SILENCE, unended);
    return true;
}

void transaction_await_events(struct transaction *transaction)
{
    struct buffer *events = &transaction->output.text;
    double deadline = clock_now() + KEEP_ALIVE_SECONDS;
    while (events->size == 0 && !transaction->over) {
        bool ok = collect(transaction, deadline);
        if (ok && transaction->ended == transaction->choice_count) {
            tell(transaction, MOMENT_END, NULL);
            leave(transaction);
        } else if (ok && events->size == 0 && clock_now() >= deadline) {
            ok = break_silence(transaction);
        }
        if (!ok || events->failed)
            fail_stream(transaction);
    }
}

void transaction_free(struct transaction *transaction)
{
    leave(transaction);
    if (transaction->task)
        batcher_await_task(&transaction->server->batcher, transaction->task);
    for (size_t i = 0; i < transaction->choice_count; i++) {
        struct choice_output *choice = &transaction->choices[i];
        for (size_t b = 0; b < choice->block_count; b++) {
            buffer_free(&choice->blocks[b].text);
            json_decref(choice->blocks[b].name);
        }
        deallocate(choice->blocks);
        drop_held_call(choice);
        logprobs_free(&choice->logprobs);
    }
    deallocate(transaction->choices);
    output_free(&transaction->output);
    json_decref(transaction->settings);
    task_free(transaction->task);
}

void transaction_send(struct transaction *transaction, json_t *event)
{
    struct buffer *events = &transaction->output.text;
    if (transaction->dialect->names_events)
        buffer_print(events, "event: %s\n", type_of(event, "error"));
    buffer_append_text(events, "data: ");
    json_append(events, event);
    buffer_append_text(events, "\n\n");
    transaction->event_count++;
    json_decref(event);
}

/* A prompt counts once for all of its choices, with the least that any of them found cached. */
struct usage_counts transaction_usage(const struct transaction *transaction)
{
    const struct order *order = &transaction->task->order;
    struct usage_counts usage = {0};
    for (size_t prompt = 0, first = 0; first < transaction->choice_count; prompt++, first += order->copies) {
        size_t cached = SIZE_MAX;
        for (size_t i = first; i < first + order->copies; i++) {
            const struct finish_info *outcome = &transaction->choices[i].outcome;
            cached = smaller(cached, outcome->cached_tokens);
            usage.generated += (json_int_t)outcome->tokens;
            usage.reasoning += (json_int_t)outcome->reasoning_tokens;
        }
        usage.prompt += (json_int_t)order->prompts[prompt].count;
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

json_t *new_logprobs(struct transaction *transaction, const struct choice_output *choice, enum logprobs_list list)
{
    return output_placeholder(&transaction->output, &choice->logprobs, list, choice->scores_told,
                              choice->logprobs.count);
}
