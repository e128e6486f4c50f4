#include "server/transaction.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <time.h>

#include "base/system.h"
#include "comm/stream.h"
#include "server/fields.h"

static const double KEEP_ALIVE_SECONDS = 1;

static void make_key(char key[static ID_CAPACITY])
{
    unsigned char bytes[12];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(key, ID_CAPACITY, bytes, sizeof bytes);
}

static void tell(struct transaction *transaction, enum moment moment, struct reply *choice)
{
    if (transaction->task->order.streams)
        transaction->dialect->tell(transaction, moment, choice);
}

static bool check_lengths(struct transaction *transaction, const struct order *order)
{
    const struct model *model = transaction->server->model;
    size_t context = batcher_figures(&transaction->server->batcher).context;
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
            "prompt is too long: %zu tokens > %zu maximum; the maximum context length is %zu tokens%s",
            prompt->count, context - 1, context,
            context < model->decoder.context ? ", which is what memory holds" : "");
    }
    return true;
}

bool transaction_begin(struct transaction *transaction, json_t *body)
{
    struct server *server = transaction->server;
    transaction->status = 500;
    if (!(transaction->task = task_create(body)))
        return false;
    struct order *order = &transaction->task->order;
    transaction->status = 400;
    if (!transaction->dialect->read(transaction, order) || !check_lengths(transaction, order))
        return false;
    transaction->status = 500;
    if (!(transaction->choices = allocate(order_choices(order), sizeof *transaction->choices)))
        return false;
    for (size_t i = 0; i < order_choices(order); i++)
        transaction->choices[transaction->choice_count++] =
            (struct reply){.index = i, .scores = json_array()};
    make_key(transaction->key);
    transaction->created = time(NULL);
    transaction->joined = batcher_join(&server->batcher, transaction->task, &transaction->status);
    if (!transaction->joined)
        return false;
    transaction->status = 200;
    tell(transaction, MOMENT_BEGIN, NULL);
    return true;
}

static bool open_block(struct transaction *transaction, struct reply *choice, const struct piece *piece)
{
    if (choice->block_count)
        tell(transaction, MOMENT_BLOCK_CLOSES, choice);
    size_t scored = choice->block_count ? last_block(choice)->end_score : 0;
    if (!reserve(&choice->blocks, &choice->capacity, choice->block_count + 1, sizeof *choice->blocks))
        return false;
    choice->blocks[choice->block_count++] =
        (struct block){piece->kind, .first_score = scored, .name = json_of_text(piece->name)};
    make_key(last_block(choice)->key);
    choice->calls += piece->kind == PIECE_CALL;
    tell(transaction, MOMENT_BLOCK_OPENS, choice);
    return true;
}

static bool add_piece(struct transaction *transaction, struct reply *choice, const struct piece *piece)
{
    bool continues =
        choice->block_count && last_block(choice)->kind == piece->kind && piece->kind != PIECE_CALL;
    if ((!continues && !open_block(transaction, choice, piece)) ||
        !buffer_append(&last_block(choice)->text, piece->text, piece->size))
        return false;
    last_block(choice)->end_score = json_array_size(choice->scores);
    tell(transaction, MOMENT_BLOCK_GROWS, choice);
    return true;
}

/* JSON has no infinity, and OpenAI gives -9999 for what is all but impossible. */
static json_t *json_of_score(const struct language *language, struct score score)
{
    struct buffer text = {0};
    json_t *bytes = json_array();
    if (language->tokenizer)
        tokenizer_bytes(language->tokenizer, score.token, &text);
    else
        buffer_print(&text, "%d", score.token);
    for (size_t i = 0; i < text.size; i++)
        list_add(bytes, json_integer((uint8_t)text.data[i]));
    json_t *entry =
        json_pack("{s:i, s:o, s:o?, s:o}", "id", score.token, "token", json_of_bytes(text.data, text.size),
                  "logprob", isnan(score.value) ? NULL : json_real(fmax(score.value, -9999)), "bytes", bytes);
    buffer_free(&text);
    return entry;
}

static bool add_scores(const struct language *language, struct reply *choice, const struct news *news)
{
    json_t *entry = json_of_score(language, news->scores[0]), *alternatives = json_array();
    for (size_t i = 1; i < news->score_count; i++)
        list_add(alternatives, json_of_score(language, news->scores[i]));
    field_set(entry, "top_logprobs", alternatives);
    return list_add(choice->scores, entry);
}

static bool take_news(void *context, const struct news *news)
{
    struct transaction *transaction = context;
    struct reply *choice = &transaction->choices[news->choice];
    if (news->kind == NEWS_PIECE)
        return add_piece(transaction, choice, &news->piece);
    if (news->kind == NEWS_SCORES)
        return add_scores(transaction->server->language, choice, news);
    choice->outcome = news->outcome;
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

void transaction_await_events(struct transaction *transaction)
{
    double deadline = clock_now() + KEEP_ALIVE_SECONDS;
    while (transaction->events.size == 0 && !transaction->over) {
        bool ok = collect(transaction, deadline);
        if (!ok || transaction->ended == transaction->choice_count) {
            tell(transaction, ok ? MOMENT_END : MOMENT_FAILURE, NULL);
            leave(transaction);
        } else if (transaction->events.size == 0 && clock_now() >= deadline) {
            buffer_print(&transaction->events, ": keepalive %zu/%zu\n\n", (size_t)transaction->task->progress,
                         transaction->task->order.prompts[0].count);
            tell(transaction, MOMENT_SILENCE, NULL);
        }
        if (transaction->events.failed)
            leave(transaction);
    }
}

void transaction_free(struct transaction *transaction)
{
    leave(transaction);
    for (size_t i = 0; i < transaction->choice_count; i++) {
        struct reply *choice = &transaction->choices[i];
        for (size_t b = 0; b < choice->block_count; b++) {
            buffer_free(&choice->blocks[b].text);
            json_decref(choice->blocks[b].name);
        }
        free(choice->blocks);
        json_decref(choice->scores);
    }
    free(transaction->choices);
    buffer_free(&transaction->events);
    json_decref(transaction->settings);
    task_release(transaction->task);
}

void transaction_send(struct transaction *transaction, json_t *event)
{
    struct buffer *events = &transaction->events;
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
            const struct outcome *outcome = &transaction->choices[i].outcome;
            cached = smaller(cached, outcome->cached_tokens);
            usage.generated += (json_int_t)outcome->tokens;
            usage.reasoning += (json_int_t)outcome->reasoning_tokens;
        }
        usage.prompt += (json_int_t)order->prompts[prompt].count;
        usage.cached += (json_int_t)cached;
    }
    return usage;
}

json_t *block_text(const struct block *block)
{
    return json_of_bytes(block->text.data, block->text.size);
}

json_t *take_new_text(struct reply *choice)
{
    struct block *block = last_block(choice);
    size_t first = block->told;
    block->told = block->text.size;
    return json_of_bytes(block->text.data + first, block->text.size - first);
}

json_t *take_new_scores(struct reply *choice)
{
    json_t *scores = json_array();
    while (choice->scores_told < json_array_size(choice->scores))
        json_array_append(scores, json_array_get(choice->scores, choice->scores_told++));
    return scores;
}
