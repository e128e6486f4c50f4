#include "api/generate.h"

#include <math.h>

#include "base/json.h"
#include "base/system.h"
#include "engine/sampling_defaults.h"

// NOLINTNEXTLINE(misc-redundant-expression)
_Static_assert(YOKE_FROM_MODEL == SAMPLING_OPEN, "the settings are passed on as they are");

struct replying {
    yoke_model *model;
    yoke_generate_settings settings;
    struct generation generation;
    struct tokens stops;
    struct grammar *grammar;
    size_t shown;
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

static bool constrain(struct replying *self)
{
    yoke_model *model = self->model;
    return !self->settings.json_schema ||
           ((self->grammar = api_compile_schema(self->settings.json_schema)) &&
            (model->token_trie || (model->token_trie = text_processor_token_trie(&model->text_processor))) &&
            (self->generation.matcher = matcher_create(self->grammar, model->token_trie)));
}

/* Returns whether the caller wants more. */
static bool show_text(struct replying *self)
{
    const struct buffer *text = &self->model->reply_text;
    size_t first = self->shown;
    self->shown = text->size;
    return first == text->size || !self->settings.on_text ||
           self->settings.on_text(self->settings.context, text->data + first, text->size - first);
}

static bool describe_token(struct sequence *sequence, size_t position, struct sample_request *request)
{
    (void)position;
    return generation_describe(&((struct replying *)sequence->context)->generation, request);
}

static bool take_token(struct sequence *sequence, size_t position, const struct sample *sample)
{
    (void)position;
    struct replying *self = sequence->context;
    struct generation *generation = &self->generation;
    yoke_model *model = self->model;
    if (!generation_match(generation, sample) ||
        !generation_advance(generation, sample, &model->reply_text) ||
        !tokens_append(&model->reply_tokens, &generation->token, !generation->stopped))
        return false;
    self->last_time = clock_now();
    if (generation->sampled == 1)
        self->first_time = self->last_time;
    if (generation->finish)
        model->reply.finish_reason = generation->finish;
    return !show_text(self) || generation->finish || tokens_append(&sequence->tokens, &generation->token, 1);
}

static bool generate(struct replying *self, const int32_t *prompt, size_t count)
{
    yoke_model *model = self->model;
    yoke_reply *reply = &model->reply;
    struct generation *generation = &self->generation;
    struct sequence *sequence = &model->scheduler.sequences[0];
    atomic_store(&model->scheduler.interrupted, false);
    double start = clock_now();
    if (!scheduler_recover(&model->scheduler) ||
        !scheduler_submit(&model->scheduler, sequence, prompt, count, count - 1))
        return false;
    static const struct token_consumer consumer = {describe_token, take_token};
    sequence->read = NULL;
    sequence->consumer = &consumer;
    sequence->sequential = generation->matcher;
    sequence->context = self;
    generation->most = smaller(self->settings.max_tokens, yoke_context(model) - count);
    sequence->guesses.draft_limit =
        (struct draft_limit){count + generation->most, SIZE_MAX, &generation->sampling};
    *reply = (yoke_reply){.finish_reason = generation->most ? "interrupted" : "length",
                          .cached_tokens = sequence->sent};
    atomic_store(&model->scheduler.interrupted, generation->most == 0);
    model->scheduler.on_progress = self->settings.on_progress;
    model->scheduler.progress_context = self->settings.context;
    bool ok = scheduler_run(&model->scheduler);
    model->scheduler.on_progress = NULL;
    if (!ok || !generation_flush(generation, &model->reply_text))
        return false;
    show_text(self);
    reply->text = model->reply_text.data;
    reply->text_size = model->reply_text.size;
    reply->tokens = model->reply_tokens.ids;
    reply->token_count = model->reply_tokens.count;
    reply->guessed_tokens = sequence->guesses.tally.drafted;
    reply->accepted_tokens = sequence->guesses.tally.accepted;
    if (generation->sampled > 0) {
        reply->first_token_seconds = self->first_time - start;
        reply->prompt_tps = (double)(count - reply->cached_tokens) / reply->first_token_seconds;
    }
    if (self->last_time > self->first_time)
        reply->generation_tps = (double)(generation->sampled - 1) / (self->last_time - self->first_time);
    return true;
}

const yoke_reply *yoke_generate(yoke_model *model, const int32_t *prompt, size_t count,
                                const yoke_generate_settings *given)
{
    struct replying self = {.model = model,
                            .generation = {.text_processor = &model->text_processor, .stops = &self.stops}};
    const yoke_generate_settings *settings = &self.settings;
    yoke_generate_defaults(&self.settings, sizeof *settings);
    if (!api_adopt(&self.settings, sizeof *settings, given) || !api_prepare_text(model))
        return NULL;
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
    model->reply_tokens.count = 0;
    buffer_truncate(&model->reply_text, 0);
    bool ok =
        (count > 0 || failure("the prompt is empty")) && buffer_append(&model->reply_text, "", 0) &&
        tokens_append(&self.stops, model->text_processor.stops.ids, model->text_processor.stops.count) &&
        tokens_append(&self.stops, settings->stop_tokens, settings->stop_token_count) &&
        text_processor_spare_endings(&model->text_processor, &sampling) && constrain(&self) &&
        generation_start(&self.generation, &sampling) && generate(&self, prompt, count);
    generation_free(&self.generation);
    grammar_free(self.grammar);
    tokens_free(&self.stops);
    tokens_free(&sampling.spared);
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
