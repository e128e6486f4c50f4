#include "server/choice.h"

#include <math.h>

static const struct tokens *prompt_of(const struct order *order, size_t choice)
{
    return &order->prompts[choice / order->copies];
}

static bool post_piece(void *context, const struct output_delta *piece)
{
    const struct choice *seat = context;
    return task_post(seat->task, &(struct news){seat->choice, NEWS_PIECE, .piece = *piece});
}

static bool post_scores(const struct choice *seat, const struct score *scores, size_t count)
{
    return !seat->task->order.scored ||
           task_post(seat->task,
                     &(struct news){seat->choice, NEWS_SCORES, .scores = scores, .score_count = count});
}

static bool parse_text(struct choice *seat)
{
    bool ok = seat->text.size == 0 || reply_parser_push(seat->parser, seat->text.data, seat->text.size);
    buffer_truncate(&seat->text, 0);
    return ok;
}

static bool finish(struct choice *seat)
{
    const struct generation *generation = &seat->generation;
    struct finish_info *outcome = &seat->outcome;
    bool stopped = generation->finish && strcmp(generation->finish, "stop") == 0;
    if (!generation_flush(&seat->generation, &seat->text) || !parse_text(seat) ||
        !reply_parser_finish(seat->parser, !stopped))
        return false;
    outcome->stop = reply_parser_stop(seat->parser);
    outcome->cut_off = !outcome->stop && !stopped;
    if (outcome->stop && seat->task->order.keeps_stop_string &&
        !post_piece(seat, &(struct output_delta){PIECE_ANSWER, json_string_value(outcome->stop),
                                          json_string_length(outcome->stop), NULL}))
        return false;
    outcome->tokens = generation->sampled;
    seat->finished = true;
    return task_post(seat->task, &(struct news){seat->choice, NEWS_OUTCOME, .outcome = *outcome});
}

/* Reasoning that has used up its budget gets no other choice than to end, though not within a character. */
static bool must_conclude(const struct choice *seat)
{
    const struct order *order = &seat->task->order;
    return reply_parser_reasoning(seat->parser) &&
           seat->outcome.reasoning_tokens >= order->reasoning_budget && order->conclusion.count > 0 &&
           !seat->generation.detokenizer.pending_size;
}

/* One task's failure must not end the step for the others. */
static bool describe_token(struct sequence *sequence, size_t position, struct sample_request *request)
{
    struct choice *seat = sequence->context;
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
    request->allowed =
        position + 1 - seat->prompt_tokens < order->min_tokens ? order->allowed_early : order->allowed;
    if (must_conclude(seat)) {
        request->mode = SAMPLE_FORCE;
        request->token = order->conclusion.ids[seat->concluded % order->conclusion.count];
    }
    if (seat->most_tokens > 0 && !generation_describe(&seat->generation, request))
        task_fail(seat->task, 500, error_message());
    return true;
}

/* Any matcher has followed the sample. */
static bool advance(struct choice *seat, const struct sample *sample)
{
    struct generation *generation = &seat->generation;
    generation->most = seat->most_tokens;
    seat->concluded += must_conclude(seat);
    seat->outcome.reasoning_tokens += reply_parser_reasoning(seat->parser);
    if (!generation_advance(generation, sample, &seat->text) ||
        (!generation->stopped && !post_scores(seat, sample->scores, sample->score_count)) ||
        !parse_text(seat))
        return false;
    if (generation->finish || reply_parser_stop(seat->parser))
        return finish(seat);
    return tokens_append(&seat->reply, &generation->token, 1) &&
           (!seat->sequence || tokens_append(&seat->sequence->tokens, &generation->token, 1));
}

static bool take_sample(struct choice *seat, const struct sample *sample)
{
    if (seat->unread < seat->prompt_tokens)
        return post_scores(seat, sample->scores, sample->score_count);
    if (!seat->prompted)
        seat->outcome.cached_tokens = smaller(seat->sequence->skipped, seat->prompt_tokens - 1);
    seat->prompted = true;
    if (seat->most_tokens == 0)
        return finish(seat);
    if (!seat->task->masks)
        return advance(seat, sample);
    seat->sample = *sample;
    seat->mask.sample = &seat->sample;
    if (mask_worker_run(seat->task->masks, &seat->mask, seat->mask_seconds))
        return seat->task->over || advance(seat, sample);
    seat->awaits_mask = seat->sequence->held = true;
    return true;
}

/* These stand around all work for the task. The second takes how it went. */
static void enter_task(const struct choice *seat)
{
    memory_tracker_enter(seat->task->memory);
}

static void leave_task(const struct choice *seat, bool ok)
{
    memory_tracker_enter(NULL);
    if (!ok)
        task_fail(seat->task, 500, error_message());
}

static bool take_token(struct sequence *sequence, size_t position, const struct sample *sample)
{
    struct choice *seat = sequence->context;
    seat->unread = position + 1;
    enter_task(seat);
    leave_task(seat, seat->task->over || take_sample(seat, sample));
    return true;
}

void seat_poll(struct choice *seat)
{
    if (!seat->awaits_mask || seat->mask.busy || seat->task->over)
        return;
    seat->awaits_mask = false;
    if (seat->sequence)
        seat->sequence->held = false;
    enter_task(seat);
    leave_task(seat, advance(seat, &seat->sample));
}

static void fail(struct sequence *sequence, bool passing)
{
    const struct choice *seat = sequence->context;
    task_fail(seat->task, passing ? 503 : 500, error_message());
}

void seat_create(struct choice *seat, struct yoke_request *task, size_t choice, const struct text_processor *language)
{
    const struct order *order = &task->order;
    size_t prompt_tokens = prompt_of(order, choice)->count;
    *seat = (struct choice){task,
                          choice,
                          prompt_tokens,
                          .generation = {language, &order->stops, order->max_tokens,
                                         /* A completion goes on within a text, so its first space counts. */
                                         .detokenizer.started = !order->form.syntax && !order->grammar},
                          .unread = order->echoes && order->scored ? 0 : prompt_tokens - 1,
                          .mask.generation = &seat->generation};
}

void seat_free(struct choice *seat)
{
    struct memory_tracker *before = memory_tracker_enter(seat->task->memory);
    generation_free(&seat->generation);
    reply_parser_free(seat->parser);
    tokens_free(&seat->reply);
    buffer_free(&seat->text);
    seat->generation.matcher = NULL;
    seat->parser = NULL;
    memory_tracker_enter(before);
}

bool seat_fit(struct choice *seat, size_t context)
{
    if (seat->prompt_tokens + seat->reply.count >= context)
        return false;
    seat->most_tokens = smaller(seat->task->order.max_tokens, context - seat->prompt_tokens);
    return true;
}

/* A step may add draft tokens, and the one after it may be queued ahead. */
size_t seat_reach(const struct choice *seat)
{
    return seat->prompt_tokens + smaller(seat->reply.count + MOST_UNSETTLED + 2, seat->most_tokens);
}

bool seat_prepare(struct choice *seat)
{
    if (seat->task->masks && !seat->mask_ordered) {
        seat->mask_ordered = true;
        mask_worker_run(seat->task->masks, &seat->mask, 0);
    }
    return !seat->mask.busy && !seat->awaits_mask && !seat->task->over;
}

static bool echo(struct choice *seat)
{
    const struct order *order = &seat->task->order;
    const json_t *text = json_array_get(order->echoes, seat->choice / order->copies);
    const struct output_delta piece = {PIECE_ANSWER, json_string_value(text), json_string_length(text), NULL};
    return post_scores(seat, &(struct score){prompt_of(order, seat->choice)->ids[0], NAN}, 1) &&
           post_piece(seat, &piece);
}

static bool start(struct choice *seat)
{
    const struct order *order = &seat->task->order;
    struct sampling sampling = order->sampling;
    sampling.seed += seat->choice % order->copies;
    seat->started = true;
    return generation_start(&seat->generation, &sampling) &&
           (seat->parser = reply_parser_create(&order->form, post_piece, seat)) &&
           (!order->echoes || echo(seat));
}

void seat_run(struct choice *seat, struct scheduler *scheduler, struct sequence *sequence)
{
    static const struct token_consumer consumer = {describe_token, take_token};
    const struct order *order = &seat->task->order;
    const struct tokens *prompt = prompt_of(order, seat->choice);
    seat->sequence = sequence;
    sequence->consumer = &consumer;
    sequence->sequential = order->grammar || order->conclusion.count > 0;
    sequence->fail = fail;
    sequence->context = seat;
    enter_task(seat);
    bool ok = (seat->started || start(seat)) &&
              scheduler_submit(scheduler, sequence, prompt->ids, prompt->count, seat->unread) &&
              tokens_append(&sequence->tokens, seat->reply.ids, seat->reply.count);
    leave_task(seat, ok);
    sequence->guesses.allowance =
        (struct allowance){prompt->count + seat->most_tokens, order->guesses, &seat->generation.sampling};
}

void seat_vacate(struct choice *seat, struct scheduler *scheduler)
{
    scheduler_release(scheduler, seat->sequence);
    enter_task(seat);
    tokens_free(&seat->sequence->tokens);
    leave_task(seat, true);
    seat->sequence = NULL;
}
