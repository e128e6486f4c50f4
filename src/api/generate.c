#include "api/model.h"
#include "base/system.h"
#include "engine/sampler.h"

struct generation {
    yoke_model *model;
    yoke_generate_settings settings;
    struct sampler sampler;
    struct detokenizer detokenizer;
    struct tokens stops;
    size_t most, sampled, shown;
    double first_time, last_time;
};

void yoke_generate_defaults(yoke_generate_settings *settings, size_t size)
{
    const yoke_generate_settings defaults = {
        .size = size, .max_tokens = 100, .top_p = 1, .repetition_penalty = 1, .penalty_tokens = 20};
    memset(settings, 0, size);
    memcpy(settings, &defaults, smaller(size, sizeof defaults));
}

void yoke_interrupt(yoke_model *model)
{
    atomic_store(&model->scheduler.interrupted, true);
}

static bool gather_stops(struct generation *generation)
{
    const struct tokenizer *tokenizer = generation->model->tokenizer;
    const struct model *model = generation->model->leader.stage.model;
    const char *end_of_turn = model->family->end_of_turn;
    int32_t named[] = {tokenizer ? tokenizer_end(tokenizer) : -1,
                       tokenizer && end_of_turn ? tokenizer_find(tokenizer, end_of_turn) : -1};
    return tokens_append(&generation->stops, named, COUNT_OF(named)) &&
           tokens_append(&generation->stops, model->stops.ids, model->stops.count) &&
           tokens_append(&generation->stops, generation->settings.stop_tokens,
                         generation->settings.stop_token_count);
}

/* Returns whether the caller wants more. */
static bool show_text(struct generation *generation)
{
    const struct buffer *text = &generation->model->reply_text;
    size_t first = generation->shown;
    generation->shown = text->size;
    return first == text->size || !generation->settings.on_text ||
           generation->settings.on_text(generation->settings.context, text->data + first, text->size - first);
}

static bool take_token(struct sequence *sequence, size_t position, float *logits)
{
    struct generation *generation = sequence->context;
    yoke_model *model = generation->model;
    int32_t token;
    if (!sampler_choose(&generation->sampler, logits, sequence->tokens.ids, position + 1, &token))
        return false;
    generation->last_time = clock_now();
    if (generation->sampled++ == 0)
        generation->first_time = generation->last_time;
    for (size_t i = 0; i < generation->stops.count; i++)
        if (token == generation->stops.ids[i]) {
            model->reply.finish_reason = "stop";
            return true;
        }
    if (!tokens_append(&model->reply_tokens, &token, 1) ||
        !(model->tokenizer
              ? detokenizer_push(&generation->detokenizer, token, &model->reply_text)
              : buffer_print(&model->reply_text, "%s%d", generation->sampled > 1 ? " " : "", token)))
        return false;
    bool wanted = show_text(generation);
    if (generation->sampled == generation->most)
        model->reply.finish_reason = "length";
    return !wanted || generation->sampled == generation->most || tokens_append(&sequence->tokens, &token, 1);
}

static bool generate(struct generation *generation, const int32_t *prompt, size_t count)
{
    yoke_model *model = generation->model;
    yoke_reply *reply = &model->reply;
    struct sequence *sequence = &model->scheduler.sequences[0];
    double start = clock_now();
    if (!scheduler_submit(&model->scheduler, sequence, prompt, count, count - 1))
        return false;
    sequence->read = take_token;
    sequence->context = generation;
    generation->most = smaller(generation->settings.max_tokens, yoke_context(model) - count);
    *reply = (yoke_reply){.finish_reason = generation->most ? "interrupted" : "length",
                          .cached_tokens = sequence->sent};
    atomic_store(&model->scheduler.interrupted, generation->most == 0);
    model->scheduler.on_progress = generation->settings.on_progress;
    model->scheduler.progress_context = generation->settings.context;
    bool ok = scheduler_run(&model->scheduler);
    model->scheduler.on_progress = NULL;
    if (!ok || (model->tokenizer && !detokenizer_finish(&generation->detokenizer, &model->reply_text)))
        return false;
    show_text(generation);
    reply->text = model->reply_text.data;
    reply->text_size = model->reply_text.size;
    reply->tokens = model->reply_tokens.ids;
    reply->token_count = model->reply_tokens.count;
    if (generation->sampled > 0) {
        reply->first_token_seconds = generation->first_time - start;
        reply->prompt_tps = (double)(count - reply->cached_tokens) / reply->first_token_seconds;
    }
    if (generation->last_time > generation->first_time)
        reply->generation_tps =
            (double)(generation->sampled - 1) / (generation->last_time - generation->first_time);
    return true;
}

const yoke_reply *yoke_generate(yoke_model *model, const int32_t *prompt, size_t count,
                                const yoke_generate_settings *given)
{
    struct generation generation = {.model = model};
    const yoke_generate_settings *settings = &generation.settings;
    yoke_generate_defaults(&generation.settings, sizeof *settings);
    if (!api_adopt(&generation.settings, sizeof *settings, given) || !api_prepare_text(model))
        return NULL;
    struct sampling sampling = {
        .temperature = settings->temperature,
        .top_p = settings->top_p,
        .min_p = settings->min_p,
        .top_k = settings->top_k,
        .repetition_penalty = settings->repetition_penalty,
        .presence_penalty = settings->presence_penalty,
        .frequency_penalty = settings->frequency_penalty,
        .penalty_tokens = settings->penalty_tokens,
        .seed = settings->seed,
    };
    generation.detokenizer.tokenizer = model->tokenizer;
    model->reply_tokens.count = 0;
    buffer_truncate(&model->reply_text, 0);
    bool ok = (count > 0 || failure("the prompt is empty")) && buffer_append(&model->reply_text, "", 0) &&
              sampler_create(&generation.sampler, &sampling, yoke_vocabulary(model)) &&
              gather_stops(&generation) && generate(&generation, prompt, count);
    sampler_free(&generation.sampler);
    tokens_free(&generation.stops);
    return ok ? &model->reply : NULL;
}

struct listener {
    bool (*on_logits)(void *context, size_t position, const float *logits);
    void *context;
};

static bool pass_logits(struct sequence *sequence, size_t position, float *logits)
{
    const struct listener *listener = sequence->context;
    return listener->on_logits(listener->context, position, logits);
}

bool yoke_logits(yoke_model *model, const int32_t *tokens, size_t count,
                 bool (*on_logits)(void *context, size_t position, const float *logits), void *context)
{
    struct scheduler *scheduler = &model->scheduler;
    struct listener listener = {on_logits, context};
    if (!api_leads(model) || !scheduler_submit(scheduler, scheduler->sequences, tokens, count, 0))
        return false;
    scheduler->sequences->read = pass_logits;
    scheduler->sequences->context = &listener;
    atomic_store(&scheduler->interrupted, false);
    return scheduler_run(scheduler) && (!atomic_load(&scheduler->interrupted) || failure("interrupted"));
}
