#include "engine/choice.h"

#include <math.h>

#include "base/system.h"

static const struct tokens *prompt_of(const struct request_params *params, size_t index)
{
    return &params->prompts[index / params->copies];
}

static bool post_delta(void *context, const struct output_delta *delta)
{
    static const yoke_event_kind kinds[] = {[DELTA_REASONING] = YOKE_EVENT_REASONING,
                                            [DELTA_ANSWER] = YOKE_EVENT_TEXT,
                                            [DELTA_CALL] = YOKE_EVENT_TOOL_CALL,
                                            [DELTA_CALL_PART] = YOKE_EVENT_TOOL_CALL_DELTA,
                                            [DELTA_CALL_DROPPED] = YOKE_EVENT_TOOL_CALL_DROPPED};
    const struct choice *choice = context;
    return request_post(choice->request, &(yoke_event){kinds[delta->kind], choice->index, delta->text,
                                                       delta->size, .name = delta->name});
}

static bool post_token(const struct choice *choice, int32_t token, const struct score *scores, size_t count)
{
    yoke_logprob logprobs[1 + MOST_ALTERNATIVES];
    yoke_event event = {YOKE_EVENT_TOKEN, choice->index, .token = token, .logprobs = logprobs,
                        .logprob_count = choice->request->params.scored ? count : 0};
    for (size_t i = 0; i < event.logprob_count; i++)
        logprobs[i] = (yoke_logprob){scores[i].token, scores[i].value};
    return request_post(choice->request, &event);
}

static bool parse_text(struct choice *choice)
{
    bool ok =
        choice->text.size == 0 || output_parser_push(choice->parser, choice->text.data, choice->text.size);
    buffer_truncate(&choice->text, 0);
    return ok;
}

static bool finish(struct choice *choice)
{
    const struct generation *generation = &choice->generation;
    bool stopped = generation->finish && strcmp(generation->finish, "stop") == 0;
    if (!generation_flush(&choice->generation, &choice->text) || !parse_text(choice) ||
        !output_parser_finish(choice->parser, !stopped))
        return false;
    const json_t *stop = output_parser_stop(choice->parser);
    yoke_event event = {YOKE_EVENT_FINISH,
                        choice->index,
                        json_string_value(stop),
                        json_string_length(stop),
                        .token = generation->token,
                        .finish_reason = stop || stopped ? "stop" : "length",
                        .completion_tokens = generation->sampled,
                        .reasoning_tokens = choice->reasoning_tokens,
                        .cached_tokens = choice->cached_tokens,
                        .first_token_seconds = choice->first_token_at - choice->request->queued_at,
                        .decode_seconds = clock_now() - choice->first_token_at};
    if (stop && choice->request->params.keeps_stop_string &&
        !post_delta(choice, &(struct output_delta){DELTA_ANSWER, event.text, event.text_size, NULL}))
        return false;
    choice->finished = true;
    return request_post(choice->request, &event);
}

/* Reasoning that has used up its budget gets no other choice than to end, though not within a character. */
static bool must_conclude(const struct choice *choice)
{
    const struct request_params *params = &choice->request->params;
    return output_parser_reasoning(choice->parser) && choice->reasoning_tokens >= params->reasoning_budget &&
           params->conclusion.count > 0 && !choice->generation.detokenizer.pending_size;
}

/* One request's failure must not end the step for the others. */
static bool describe_token(struct sequence *sequence, size_t position, struct sample_request *sample_request)
{
    struct choice *choice = sequence->context;
    const struct request_params *params = &choice->request->params;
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
        request_fail_with_error(choice->request);
    return true;
}

/* Any matcher has followed the sample. */
static bool advance(struct choice *choice, const struct sample *sample)
{
    struct generation *generation = &choice->generation;
    generation->most = choice->most_tokens;
    choice->concluded += must_conclude(choice);
    choice->reasoning_tokens += output_parser_reasoning(choice->parser);
    if (!generation_advance(generation, sample, &choice->text) ||
        (!generation->stopped && !post_token(choice, sample->token, sample->scores, sample->score_count)) ||
        !parse_text(choice))
        return false;
    if (generation->finish || output_parser_stop(choice->parser))
        return finish(choice);
    if (choice->request->over)
        return true;
    return tokens_append(&choice->reply, &generation->token, 1) &&
           (!choice->sequence || tokens_append(&choice->sequence->tokens, &generation->token, 1));
}

static void end_prefill(struct choice *choice)
{
    if (!choice->prompted) {
        choice->cached_tokens = smaller(choice->sequence->skipped, choice->prompt_tokens - 1);
        choice->first_token_at = clock_now();
    }
    choice->prompted = true;
}

static bool take_sample(struct choice *choice, const struct sample *sample)
{
    if (choice->unread < choice->prompt_tokens)
        return post_token(choice, sample->scores[0].token, sample->scores, sample->score_count);
    end_prefill(choice);
    if (choice->most_tokens == 0)
        return finish(choice);
    if (!choice->request->masks)
        return generation_match(&choice->generation, sample) && advance(choice, sample);
    choice->sample = *sample;
    choice->mask.sample = &choice->sample;
    if (mask_worker_run(choice->request->masks, &choice->mask, choice->mask_seconds))
        return choice->request->over || advance(choice, sample);
    choice->awaits_sample = choice->sequence->held = true;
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
        request_fail_with_error(choice->request);
}

static bool take_token(struct sequence *sequence, size_t position, const struct sample *sample)
{
    struct choice *choice = sequence->context;
    choice->unread = position + 1;
    enter_request(choice);
    leave_request(choice, choice->request->over || take_sample(choice, sample));
    return true;
}

static bool finish_pooling(struct choice *choice)
{
    const struct request_params *params = &choice->request->params;
    pooler_finish(&choice->pooler, &params->pooled_model->pooling, choice->prompt_tokens, params->dimensions,
                  params->normalizes);
    end_prefill(choice);
    choice->finished = true;
    choice->sequence->unread = choice->prompt_tokens;
    bool ok =
        request_post(choice->request,
                     &(yoke_event){YOKE_EVENT_FINISH, choice->index, .finish_reason = "stop",
                                   .cached_tokens = choice->cached_tokens,
                                   .first_token_seconds = choice->first_token_at - choice->request->queued_at,
                                   .values = choice->pooler.values, .value_count = params->dimensions});
    pooler_free(&choice->pooler);
    return ok;
}

static bool pool_row(struct sequence *sequence, size_t position, float *row)
{
    struct choice *choice = sequence->context;
    const struct model *model = choice->request->params.pooled_model;
    bool last = position + 1 == pooler_positions(&model->pooling, choice->prompt_tokens).end;
    choice->unread = position + 1;
    enter_request(choice);
    leave_request(choice, choice->request->over || (pooler_add(&choice->pooler, model, position, row) &&
                                                    (!last || finish_pooling(choice))));
    return true;
}

static bool post_logits(struct choice *choice, const float *logits)
{
    bool is_next = choice->unread >= choice->prompt_tokens;
    if (is_next)
        end_prefill(choice);
    if (is_next && choice->most_tokens > 0) {
        choice->awaits_sample = choice->sequence->held = true;
        choice->request->callers_token = TOKEN_AWAITED;
    }
    return request_post(choice->request,
                        &(yoke_event){YOKE_EVENT_LOGITS, .values = logits,
                                      .value_count = choice->generation.text_processor->vocabulary}) &&
           (!is_next || choice->most_tokens > 0 || finish(choice));
}

static bool pass_logits_on(struct sequence *sequence, size_t position, float *logits)
{
    struct choice *choice = sequence->context;
    choice->unread = position + 1;
    enter_request(choice);
    leave_request(choice, choice->request->over || post_logits(choice, logits));
    return true;
}

void choice_poll(struct choice *choice)
{
    struct yoke_request *request = choice->request;
    if (!choice->awaits_sample || choice->mask.busy || request->callers_token == TOKEN_AWAITED ||
        request->over)
        return;
    if (request->params.caller_samples)
        choice->sample =
            (struct sample){SAMPLE_OK, .token = atomic_exchange(&request->callers_token, TOKEN_UNWANTED)};
    choice->awaits_sample = false;
    if (choice->sequence)
        choice->sequence->held = false;
    enter_request(choice);
    leave_request(choice, advance(choice, &choice->sample));
}

void choice_cut_off(struct choice *choice)
{
    enter_request(choice);
    leave_request(choice, finish(choice));
}

static void fail(struct sequence *sequence, bool passing)
{
    const struct choice *choice = sequence->context;
    request_fail(choice->request, passing ? YOKE_UNAVAILABLE : YOKE_FAILED, error_message());
}

void choice_create(struct choice *choice, struct yoke_request *request, size_t index,
                   const struct text_processor *text_processor)
{
    const struct request_params *params = &request->params;
    size_t prompt_tokens = prompt_of(params, index)->count;
    *choice = (struct choice){
        request,
        index,
        prompt_tokens,
        .generation = {text_processor, &params->stops, params->max_tokens,
                       .detokenizer.started = params->continues_text},
        .unread = params->echoes && (params->scored || params->caller_samples) ? 0 : prompt_tokens - 1,
        .mask.generation = &choice->generation};
    if (params->pooled_model)
        choice->unread = pooler_positions(&params->pooled_model->pooling, prompt_tokens).first;
}

void choice_free(struct choice *choice)
{
    struct memory_tracker *before = memory_tracker_enter(choice->request->memory);
    generation_free(&choice->generation);
    output_parser_free(choice->parser);
    tokens_free(&choice->reply);
    buffer_free(&choice->text);
    pooler_free(&choice->pooler);
    choice->generation.matcher = NULL;
    choice->parser = NULL;
    memory_tracker_enter(before);
}

bool choice_fit(struct choice *choice, size_t context)
{
    if (choice->request->params.pooled_model)
        return choice->prompt_tokens <= context;
    if (choice->prompt_tokens + choice->reply.count >= context)
        return false;
    choice->most_tokens = smaller(choice->request->params.max_tokens, context - choice->prompt_tokens);
    return true;
}

/* A step may add draft tokens, and the one after it may be queued ahead. */
size_t choice_kv_tokens(const struct choice *choice)
{
    return choice->prompt_tokens + smaller(choice->reply.count + MOST_UNVERIFIED + 2, choice->most_tokens);
}

bool choice_prepare(struct choice *choice)
{
    if (choice->request->masks && !choice->mask_ordered) {
        choice->mask_ordered = true;
        mask_worker_run(choice->request->masks, &choice->mask, 0);
    }
    return !choice->mask.busy && !choice->awaits_sample && !choice->request->over;
}

static bool echo(struct choice *choice)
{
    const struct request_params *params = &choice->request->params;
    const json_t *text = json_array_get(params->echoes, choice->index / params->copies);
    const struct output_delta delta = {DELTA_ANSWER, json_string_value(text), json_string_length(text), NULL};
    int32_t first = prompt_of(params, choice->index)->ids[0];
    return (!params->scored || post_token(choice, first, &(struct score){first, NAN}, 1)) &&
           post_delta(choice, &delta);
}

static bool start(struct choice *choice)
{
    const struct request_params *params = &choice->request->params;
    struct sampling sampling = params->sampling;
    sampling.seed += choice->index % params->copies;
    choice->started = true;
    if (params->grammar && !choice->request->masks &&
        !(choice->generation.matcher = matcher_create(params->grammar, params->token_trie)))
        return false;
    return generation_start(&choice->generation, &sampling) &&
           (choice->parser = output_parser_create(&params->form, post_delta, choice)) &&
           (!params->echoes || echo(choice));
}

void choice_run(struct choice *choice, struct scheduler *scheduler, struct sequence *sequence)
{
    static const struct token_consumer consumer = {describe_token, take_token};
    const struct request_params *params = &choice->request->params;
    const struct tokens *prompt = prompt_of(params, choice->index);
    choice->sequence = sequence;
    sequence->read = params->pooled_model ? pool_row : params->caller_samples ? pass_logits_on : NULL;
    sequence->consumer = sequence->read ? NULL : &consumer;
    sequence->second_segment = params->pooled_model ? params->second_segments[choice->index] : 0;
    sequence->sequential = params->grammar || params->conclusion.count > 0;
    sequence->fail = fail;
    sequence->context = choice;
    enter_request(choice);
    bool ok =
        (choice->started || params->pooled_model || start(choice)) &&
        scheduler_submit(scheduler, sequence, (struct prompt){prompt->ids, prompt->count, &params->images},
                         choice->unread) &&
        tokens_append(&sequence->tokens, choice->reply.ids, choice->reply.count);
    leave_request(choice, ok);
    sequence->drafts.draft_limit = (struct draft_limit){prompt->count + choice->most_tokens, params->drafts,
                                                        &choice->generation.sampling};
}

void choice_vacate(struct choice *choice, struct scheduler *scheduler)
{
    scheduler_release(scheduler, choice->sequence);
    enter_request(choice);
    tokens_free(&choice->sequence->tokens);
    image_spans_free_copy(&choice->sequence->images);
    leave_request(choice, true);
    choice->sequence = NULL;
}
