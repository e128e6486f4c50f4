#include "api/generate.h"

#include <math.h>

#include "base/json.h"
#include "base/system.h"
#include "engine/choice.h"
#include "engine/sampling_defaults.h"

// NOLINTNEXTLINE(misc-redundant-expression)
_Static_assert(YOKE_FROM_MODEL == SAMPLING_OPEN, "the settings are passed on as they are");

/* A request of one choice, which the caller's thread computes on the model's one sequence. */
struct generate_call {
    yoke_model *model;
    yoke_generate_settings settings;
    struct yoke_request request;
    struct choice choice;
    size_t timed_tokens;
    double first_time, last_time;
};

void yoke_generate_defaults(yoke_generate_settings *settings, size_t size)
{
    const yoke_generate_settings defaults = {
        size, SIZE_MAX, NAN, NAN, NAN, NAN, NAN, NAN, YOKE_FROM_MODEL, .penalty_tokens = YOKE_FROM_MODEL};
    memset(settings, 0, size);
    memcpy(settings, &defaults, smaller(size, sizeof defaults));
}

void yoke_interrupt(yoke_model *model)
{
    atomic_store(&model->scheduler.interrupted, true);
}

struct grammar *api_compile_schema(const char *text)
{
    json_t *schema = json_parse("the JSON schema", text, strlen(text));
    struct grammar *grammar = schema ? grammar_create() : NULL;
    if (grammar && !grammar_finish(grammar, grammar_json(grammar, schema, schema))) {
        grammar_free(grammar);
        grammar = NULL;
    }
    json_decref(schema);
    return grammar;
}

struct sampling api_sampling(const yoke_model *model, const yoke_generate_settings *settings)
{
    struct sampling sampling = {
        .temperature = settings->temperature,
        .top_p = settings->top_p,
        .min_p = settings->min_p,
        .top_k = settings->top_k,
        .repetition_penalty = settings->repetition_penalty,
        .presence_penalty = settings->presence_penalty,
        .frequency_penalty = settings->frequency_penalty,
        .penalty_tokens = {settings->penalty_tokens, settings->penalty_tokens, settings->penalty_tokens},
        .seed = settings->seed,
        .xtc_probability = settings->xtc_probability,
        .xtc_threshold = settings->xtc_threshold,
    };
    sampling_inherit(&sampling, &model->text_processor.sampling);
    return sampling;
}

static bool take_event(void *context, const yoke_event *event)
{
    struct generate_call *self = context;
    yoke_model *model = self->model;
    if (self->timed_tokens < self->choice.generation.sampled) {
        self->last_time = clock_now();
        if (self->timed_tokens++ == 0)
            self->first_time = self->last_time;
    }
    if (event->kind == YOKE_EVENT_TOKEN)
        return tokens_append(&model->reply_tokens, &event->token, 1);
    if (event->kind == YOKE_EVENT_FINISH) {
        model->reply.finish_reason = event->finish_reason;
        return true;
    }
    if (!buffer_append(&model->reply_text, event->text, event->text_size))
        return false;
    const char *added = model->reply_text.data + model->reply_text.size - event->text_size;
    if (self->settings.on_text && !self->settings.on_text(self->settings.context, added, event->text_size))
        self->request.over = true;
    return true;
}

static bool fill_params(struct generate_call *self, const int32_t *prompt, size_t count)
{
    yoke_model *model = self->model;
    const yoke_generate_settings *settings = &self->settings;
    const struct text_processor *text_processor = &model->text_processor;
    struct request_params *params = &self->request.params;
    *params = (struct request_params){.copies = 1,
                                      .max_tokens = settings->max_tokens,
                                      .drafts = SIZE_MAX,
                                      .sampling = api_sampling(model, settings),
                                      .form.prompt = &params->text};
    if (count == 0)
        return failure_as(YOKE_INVALID, "the prompt is empty");
    if (!params_make_prompts(params, 1) || !tokens_append(params->prompts, prompt, count) ||
        !image_spans_copy(&params->images, api_prompt(model, prompt, count).images) ||
        !tokens_append(&params->stops, text_processor->stops.ids, text_processor->stops.count) ||
        !tokens_append(&params->stops, settings->stop_tokens, settings->stop_token_count) ||
        !text_processor_spare_endings(text_processor, &params->sampling))
        return false;
    if (!settings->json_schema)
        return true;
    if (!(params->grammar = api_compile_schema(settings->json_schema)))
        return false;
    if (!model->token_trie)
        model->token_trie = text_processor_token_trie(text_processor);
    return (params->token_trie = model->token_trie);
}

/* The sequence keeps its KV cache for the next call, but nothing that points to this one. */
static bool run_choice(struct generate_call *self)
{
    struct scheduler *scheduler = &self->model->scheduler;
    struct sequence *sequence = scheduler->sequences;
    struct choice *choice = &self->choice;
    bool fits = choice_fit(choice, yoke_context(self->model));
    sequence->read = NULL;
    choice_run(choice, scheduler, sequence);
    self->model->reply = (yoke_reply){.cached_tokens = sequence->sent};
    bool computes = fits && choice->most_tokens > 0 && !self->request.over;
    atomic_store(&scheduler->interrupted, !computes);
    scheduler->on_progress = self->settings.on_progress;
    scheduler->progress_context = self->settings.context;
    bool ok = scheduler_run(scheduler);
    scheduler->on_progress = NULL;
    sequence->consumer = NULL;
    sequence->fail = NULL;
    if (ok && !choice->finished && self->request.code == YOKE_OK) {
        choice_cut_off(choice);
        self->model->reply.finish_reason = computes ? "interrupted" : "length";
    }
    return self->request.code == YOKE_OK ? ok : failure_as(self->request.code, "%s", self->request.message);
}

static void fill_reply(const struct generate_call *self, double start)
{
    yoke_model *model = self->model;
    yoke_reply *reply = &model->reply;
    const struct draft_counts *counts = &model->scheduler.sequences->drafts.counts;
    reply->text = model->reply_text.data;
    reply->text_size = model->reply_text.size;
    reply->tokens = model->reply_tokens.ids;
    reply->token_count = model->reply_tokens.count;
    reply->guessed_tokens = counts->drafted;
    reply->accepted_tokens = counts->accepted;
    if (self->timed_tokens > 0) {
        reply->first_token_seconds = self->first_time - start;
        reply->prompt_tps =
            (double)(self->choice.prompt_tokens - reply->cached_tokens) / reply->first_token_seconds;
    }
    if (self->last_time > self->first_time)
        reply->generation_tps = (double)(self->timed_tokens - 1) / (self->last_time - self->first_time);
}

static bool generate(struct generate_call *self)
{
    yoke_model *model = self->model;
    double start = clock_now();
    model->reply_tokens.count = 0;
    buffer_truncate(&model->reply_text, 0);
    atomic_store(&model->scheduler.interrupted, false);
    if (!buffer_append(&model->reply_text, "", 0) || !scheduler_recover(&model->scheduler))
        return false;
    choice_create(&self->choice, &self->request, 0, &model->text_processor);
    bool ok = run_choice(self);
    if (ok)
        fill_reply(self, start);
    choice_free(&self->choice);
    return ok;
}

const yoke_reply *yoke_generate(yoke_model *model, const int32_t *prompt, size_t count,
                                const yoke_generate_settings *given)
{
    struct generate_call self = {.model = model};
    yoke_generate_defaults(&self.settings, sizeof self.settings);
    if (!api_adopt(&self.settings, sizeof self.settings, given) || !api_prepare_text(model))
        return NULL;
    request_init(&self.request);
    self.request.listener = take_event;
    self.request.context = &self;
    bool ok = fill_params(&self, prompt, count) && generate(&self);
    image_spans_free_copy(&self.request.params.images); /* the pixels stay the model's */
    request_destroy(&self.request);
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
    if (!api_leads(model) ||
        !scheduler_submit(scheduler, scheduler->sequences, api_prompt(model, tokens, count), 0))
        return false;
    scheduler->sequences->read = pass_logits;
    scheduler->sequences->context = &listener;
    atomic_store(&scheduler->interrupted, false);
    return scheduler_run(scheduler) && (!atomic_load(&scheduler->interrupted) || failure("interrupted"));
}
