#include "server/choice.h"

#include <math.h>

static const struct tokens *prompt_of(const struct params *params, size_t index)
{
    return &params->prompts[index / params->copies];
}

static bool post_piece(void *context, const struct output_delta *piece)
{
    const struct choice *choice = context;
    return request_post(choice->request, &(struct event){choice->index, EVENT_PIECE, .piece = *piece});
}

static bool post_scores(const struct choice *choice, const struct score *scores, size_t count)
{
    return !choice->request->params.scored ||
           request_post(choice->request,
                        &(struct event){choice->index, EVENT_SCORES, .scores = scores, .score_count = count});
}

static bool parse_text(struct choice *choice)
{
    bool ok =
        choice->text.size == 0 || reply_parser_push(choice->parser, choice->text.data, choice->text.size);
    buffer_truncate(&choice->text, 0);
    return ok;
}

static bool finish(struct choice *choice)
{
    const struct generation *generation = &choice->generation;
    struct finish_info *finish_info = &choice->finish_info;
    bool stopped = generation->finish && strcmp(generation->finish, "stop") == 0;
    if (!generation_flush(&choice->generation, &choice->text) || !parse_text(choice) ||
        !reply_parser_finish(choice->parser, !stopped))
        return false;
    finish_info->stop = reply_parser_stop(choice->parser);
    finish_info->cut_off = !finish_info->stop && !stopped;
    if (finish_info->stop && choice->request->params.keeps_stop_string &&
        !post_piece(choice, &(struct output_delta){DELTA_ANSWER, json_string_value(finish_info->stop),
                                                   json_string_length(finish_info->stop), NULL}))
        return false;
    finish_info->tokens = generation->sampled;
    choice->finished = true;
    return request_post(choice->request,
                        &(struct event){choice->index, EVENT_FINISH_INFO, .finish_info = *finish_info});
}

/* Reasoning that has used up its budget gets no other choice than to end, though not within a character. */
static bool must_conclude(const struct choice *choice)
{
    const struct params *params = &choice->request->params;
    return reply_parser_reasoning(choice->parser) &&
           choice->finish_info.reasoning_tokens >= params->reasoning_budget && params->conclusion.count > 0 &&
           !choice->generation.detokenizer.pending_size;
}

/* One request's failure must not end the step for the others. */
static bool describe_token(struct sequence *sequence, size_t position, struct sample_request *sample_request)
{
    struct choice *choice = sequence->context;
    const struct params *params = &choice->request->params;
    if (choice->request->over)
        return true;
    sample_request->scored = params->scored;
    sample_request->alternatives = params->alternatives;
    if (position + 1 < choice->prompt_tokens) {
        sample_request->mode = SAMPLE_SCORE;
        sample_request->token = sequence->tokens.ids[position + 1];
        return true;
    }
    sample_request->allowed =
        position + 1 - choice->prompt_tokens < params->min_tokens ? params->allowed_early : params->allowed;
    if (must_conclude(choice)) {
        sample_request->mode = SAMPLE_FORCE;
        sample_request->token = params->conclusion.ids[choice->concluded % params->conclusion.count];
    }
    if (choice->most_tokens > 0 && !generation_describe(&choice->generation, sample_request))
        request_fail(choice->request, 500, error_message());
    return true;
}

/* Any matcher has followed the sample. */
static bool advance(struct choice *choice, const struct sample *sample)
{
    struct generation *generation = &choice->generation;
    generation->most = choice->most_tokens;
    choice->concluded += must_conclude(choice);
    choice->finish_info.reasoning_tokens += reply_parser_reasoning(choice->parser);
    if (!generation_advance(generation, sample, &choice->text) ||
        (!generation->stopped && !post_scores(choice, sample->scores, sample->score_count)) ||
        !parse_text(choice))
        return false;
    if (generation->finish || reply_parser_stop(choice->parser))
        return finish(choice);
    return tokens_append(&choice->reply, &generation->token, 1) &&
           (!choice->sequence || tokens_append(&choice->sequence->tokens, &generation->token, 1));
}

static bool take_sample(struct choice *choice, const struct sample *sample)
{
    if (choice->unread < choice->prompt_tokens)
        return post_scores(choice, sample->scores, sample->score_count);
    if (!choice->prompted)
        choice->finish_info.cached_tokens = smaller(choice->sequence->skipped, choice->prompt_tokens - 1);
    choice->prompted = true;
    if (choice->most_tokens == 0)
        return finish(choice);
    if (!choice->request->masks)
        return advance(choice, sample);
    choice->sample = *sample;
    choice->mask.sample = &choice->sample;
    if (mask_worker_run(choice->request->masks, &choice->mask, choice->mask_seconds))
        return choice->request->over || advance(choice, sample);
    choice->awaits_mask = choice->sequence->held = true;
    return true;
}

/* These stand around all work for the request. The second takes how it went. */
static void enter_request(const struct choice *choice)
{
    memory_tracker_enter(choice->request->memory);
}

static void leave_request(const struct choice *choice, bool ok)
{
    memory_tracker_enter(NULL);
    if (!ok)
        request_fail(choice->request, 500, error_message());
}

static bool take_token(struct sequence *sequence, size_t position, const struct sample *sample)
{
    struct choice *choice = sequence->context;
    choice->unread = position + 1;
    enter_request(choice);
    leave_request(choice, choice->request->over || take_sample(choice, sample));
    return true;
}

void choice_poll(struct choice *choice)
{
    if (!choice->awaits_mask || choice->mask.busy || choice->request->over)
        return;
    choice->awaits_mask = false;
    if (choice->sequence)
        choice->sequence->held = false;
    enter_request(choice);
    leave_request(choice, advance(choice, &choice->sample));
}

static void fail(struct sequence *sequence, bool passing)
{
    const struct choice *choice = sequence->context;
    request_fail(choice->request, passing ? 503 : 500, error_message());
}

void choice_create(struct choice *choice, struct yoke_request *request, size_t index,
                   const struct text_processor *text_processor)
{
    const struct params *params = &request->params;
    size_t prompt_tokens = prompt_of(params, index)->count;
    *choice =
        (struct choice){request,
                        index,
                        prompt_tokens,
                        .generation = {text_processor, &params->stops, params->max_tokens,
                                       /* A completion goes on within a text, so its first space counts. */
                                       .detokenizer.started = !params->form.tool_format && !params->grammar},
                        .unread = params->echoes && params->scored ? 0 : prompt_tokens - 1,
                        .mask.generation = &choice->generation};
}

void choice_free(struct choice *choice)
{
    struct memory_tracker *before = memory_tracker_enter(choice->request->memory);
    generation_free(&choice->generation);
    reply_parser_free(choice->parser);
    tokens_free(&choice->reply);
    buffer_free(&choice->text);
    choice->generation.matcher = NULL;
    choice->parser = NULL;
    memory_tracker_enter(before);
}

bool choice_fit(struct choice *choice, size_t context)
{
    if (choice->prompt_tokens + choice->reply.count >= context)
        return false;
    choice->most_tokens = smaller(choice->request->params.max_tokens, context - choice->prompt_tokens);
    return true;
}

/* A step may add draft tokens, and the one after it may be queued ahead. */
size_t choice_kv_tokens(const struct choice *choice)
{
    return choice->prompt_tokens + smaller(choice->reply.count + MOST_UNSETTLED + 2, choice->most_tokens);
}

bool choice_prepare(struct choice *choice)
{
    if (choice->request->masks && !choice->mask_ordered) {
        choice->mask_ordered = true;
        mask_worker_run(choice->request->masks, &choice->mask, 0);
    }
    return !choice->mask.busy && !choice->awaits_mask && !choice->request->over;
}

static bool echo(struct choice *choice)
{
    const struct params *params = &choice->request->params;
    const json_t *text = json_array_get(params->echoes, choice->index / params->copies);
    const struct output_delta piece = {DELTA_ANSWER, json_string_value(text), json_string_length(text), NULL};
    return post_scores(choice, &(struct score){prompt_of(params, choice->index)->ids[0], NAN}, 1) &&
           post_piece(choice, &piece);
}

static bool start(struct choice *choice)
{
    const struct params *params = &choice->request->params;
    struct sampling sampling = params->sampling;
    sampling.seed += choice->index % params->copies;
    choice->started = true;
    return generation_start(&choice->generation, &sampling) &&
           (choice->parser = reply_parser_create(&params->form, post_piece, choice)) &&
           (!params->echoes || echo(choice));
}

void choice_run(struct choice *choice, struct scheduler *scheduler, struct sequence *sequence)
{
    static const struct token_consumer consumer = {describe_token, take_token};
    const struct params *params = &choice->request->params;
    const struct tokens *prompt = prompt_of(params, choice->index);
    choice->sequence = sequence;
    sequence->consumer = &consumer;
    sequence->sequential = params->grammar || params->conclusion.count > 0;
    sequence->fail = fail;
    sequence->context = choice;
    enter_request(choice);
    bool ok = (choice->started || start(choice)) &&
              scheduler_submit(scheduler, sequence, prompt->ids, prompt->count, choice->unread) &&
              tokens_append(&sequence->tokens, choice->reply.ids, choice->reply.count);
    leave_request(choice, ok);
    sequence->guesses.draft_limit = (struct draft_limit){prompt->count + choice->most_tokens, params->guesses,
                                                         &choice->generation.sampling};
}

void choice_vacate(struct choice *choice, struct scheduler *scheduler)
{
    scheduler_release(scheduler, choice->sequence);
    enter_request(choice);
    tokens_free(&choice->sequence->tokens);
    leave_request(choice, true);
    choice->sequence = NULL;
}
