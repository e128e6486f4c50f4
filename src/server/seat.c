#include "server/seat.h"

#include <math.h>

static const struct tokens *prompt_of(const struct order *order, size_t choice)
{
    return &order->prompts[choice / order->copies];
}

size_t seat_length(const struct order *order, size_t choice, size_t context)
{
    size_t prompt = prompt_of(order, choice)->count;
    return smaller(prompt + smaller(order->max_tokens, context), context);
}

static bool post_piece(void *context, const struct piece *piece)
{
    const struct seat *seat = context;
    return task_post(seat->task, &(struct news){seat->choice, NEWS_PIECE, .piece = *piece});
}

static bool post_scores(const struct seat *seat, const struct score *scores, size_t count)
{
    return !seat->task->order.scored ||
           task_post(seat->task,
                     &(struct news){seat->choice, NEWS_SCORES, .scores = scores, .score_count = count});
}

static bool parse_text(struct seat *seat)
{
    bool ok = seat->text.size == 0 || reply_parser_push(seat->parser, seat->text.data, seat->text.size);
    buffer_truncate(&seat->text, 0);
    return ok;
}

static bool finish(struct seat *seat, const struct sequence *sequence)
{
    const struct generation *generation = &seat->generation;
    struct outcome *outcome = &seat->outcome;
    if (!generation_flush(&seat->generation, &seat->text) || !parse_text(seat) ||
        !reply_parser_finish(seat->parser))
        return false;
    outcome->stop = reply_parser_stop(seat->parser);
    outcome->cut_off = !outcome->stop && (!generation->finish || strcmp(generation->finish, "length") == 0);
    outcome->tokens = generation->sampled;
    outcome->cached_tokens = smaller(sequence->skipped, seat->prompt_tokens - 1);
    seat->finished = true;
    return task_post(seat->task, &(struct news){seat->choice, NEWS_OUTCOME, .outcome = *outcome});
}

/* Reasoning that has used up its budget gets no other choice than to end, though not within a character. */
static bool must_conclude(const struct seat *seat)
{
    const struct order *order = &seat->task->order;
    return reply_parser_reasoning(seat->parser) &&
           seat->outcome.reasoning_tokens >= order->reasoning_budget && order->conclusion.count > 0 &&
           !seat->generation.detokenizer.pending_size;
}

/* One task's failure must not end the step for the others. */
static bool describe_token(struct sequence *sequence, size_t position, struct sample_request *request)
{
    struct seat *seat = sequence->context;
    const struct order *order = &seat->task->order;
    if (seat->task->over)
        return true;
    request->scored = order->scored;
    request->alternatives = order->alternatives;
    if (position + 1 < seat->prompt_tokens) {
        request->mode = SAMPLE_SCORE;
        request->token = sequence->tokens.ids[position + 1];
        return true;
    }
    if (must_conclude(seat)) {
        request->mode = SAMPLE_FORCE;
        request->token = order->conclusion.ids[seat->concluded % order->conclusion.count];
    }
    if (seat->generation.most > 0 && !generation_describe(&seat->generation, request))
        task_fail(seat->task, 500, error_message());
    return true;
}

static bool advance(struct seat *seat, struct sequence *sequence, size_t position,
                    const struct sample *sample)
{
    struct generation *generation = &seat->generation;
    if (position + 1 < seat->prompt_tokens)
        return post_scores(seat, sample->scores, sample->score_count);
    seat->prompted = true;
    if (generation->most == 0)
        return finish(seat, sequence);
    seat->concluded += must_conclude(seat);
    seat->outcome.reasoning_tokens += reply_parser_reasoning(seat->parser);
    if (!generation_advance(generation, sample, &seat->text) ||
        (!generation->stopped && !post_scores(seat, sample->scores, sample->score_count)) ||
        !parse_text(seat))
        return false;
    return generation->finish || reply_parser_stop(seat->parser)
               ? finish(seat, sequence)
               : tokens_append(&sequence->tokens, &generation->token, 1);
}

static bool take_token(struct sequence *sequence, size_t position, const struct sample *sample)
{
    struct seat *seat = sequence->context;
    if (!seat->task->over && !advance(seat, sequence, position, sample))
        task_fail(seat->task, 500, error_message());
    return true;
}

static void fail(struct sequence *sequence, bool passing)
{
    const struct seat *seat = sequence->context;
    task_fail(seat->task, passing ? 503 : 500, error_message());
}

bool seat_fit(struct seat *seat, size_t context)
{
    struct generation *generation = &seat->generation;
    if (seat->prompt_tokens + generation->sampled >= context)
        return false;
    generation->most = seat_length(&seat->task->order, seat->choice, context) - seat->prompt_tokens;
    return true;
}

static bool echo(struct seat *seat)
{
    const struct order *order = &seat->task->order;
    const json_t *text = json_array_get(order->echoes, seat->choice / order->copies);
    const struct piece piece = {PIECE_ANSWER, json_string_value(text), json_string_length(text), NULL};
    return post_scores(seat, &(struct score){prompt_of(order, seat->choice)->ids[0], NAN}, 1) &&
           post_piece(seat, &piece);
}

void seat_take(struct seat *seat, struct task *task, size_t choice, const struct language *language,
               struct scheduler *scheduler, struct sequence *sequence)
{
    static const struct tokens none = {0};
    static const struct token_consumer consumer = {describe_token, take_token};
    const struct order *order = &task->order;
    const struct tokens *prompt = prompt_of(order, choice);
    task->holders++;
    *seat =
        (struct seat){task, choice, prompt->count,
                      .generation = {language, order->endless && !order->grammar ? &none : &language->stops,
                                     /* A completion goes on within a text, so its first space counts. */
                                     .detokenizer.started = !order->form.syntax && !order->grammar}};
    struct sampling sampling = order->sampling;
    sampling.seed += choice % order->copies;
    sequence->consumer = &consumer;
    sequence->sequential = order->grammar || order->conclusion.count > 0;
    sequence->fail = fail;
    sequence->context = seat;
    if (!seat_fit(seat, scheduler->leader->budget.context))
        task_fail(task, 503, NO_ROOM_LEFT);
    else if (!generation_start(&seat->generation, &sampling) ||
             (order->grammar &&
              !(seat->generation.matcher = matcher_create(order->grammar, order->lexicon))) ||
             !(seat->parser = reply_parser_create(&order->form, post_piece, seat)) ||
             (order->echoes && !echo(seat)) ||
             !scheduler_submit(scheduler, sequence, prompt->ids, prompt->count,
                               order->echoes && order->scored ? 0 : prompt->count - 1))
        task_fail(task, 500, error_message());
    else
        sequence->guesses.allowance = (struct allowance){prompt->count + seat->generation.most,
                                                         order->guesses, &seat->generation.sampling};
}

void seat_leave(struct seat *seat)
{
    generation_free(&seat->generation);
    reply_parser_free(seat->parser);
    buffer_free(&seat->text);
    task_release(seat->task);
    *seat = (struct seat){0};
}
