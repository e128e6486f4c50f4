#include "models/vision/tower.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "hub/hub.h"

enum { MOST_TOWER_LAYERS = 256, LARGEST_TOKEN_SIDE = 1024 };

bool markup_text(const struct image_markup *markup, const char *text)
{
    return !markup->tokenizer ||
           tokenizer_encode(markup->tokenizer, text, strlen(text), false, markup->tokens);
}

bool markup_placeholders(const struct image_markup *markup, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!tokens_append(markup->tokens, &markup->tower->placeholder, 1))
            return false;
    return true;
}

const json_t *tower_config(const json_t *config)
{
    const json_t *own =
        json_member(config, json_member(config, "vision_config") ? "vision_config" : SEPARATE_VISION_CONFIG);
    return json_is_object(own) ? own : NULL;
}

/* NULL if the checkpoint has none of them. */
static const char *find_root(const struct tower_family *family, const struct checkpoint *checkpoint)
{
    for (const char *const *root = family->roots; *root; root++)
        for (size_t i = 0; i < checkpoint->tensors.count; i++)
            if (text_starts_with(checkpoint->tensors.items[i].key, *root))
                return *root;
    return checkpoint->random ? family->roots[0] : NULL;
}

bool tower_has_tensors(const struct tower_family *family, const struct checkpoint *checkpoint)
{
    return find_root(family, checkpoint);
}

/* transformers 5 saves the image processor within processor_config.json, and prefers it there. */
static json_t *read_processor_config(const struct tower_family *family, const struct checkpoint *checkpoint)
{
    if (!folder_exists(checkpoint->folder))
        return json_new_object();
    json_t *whole = json_read_object(checkpoint->folder, HUB_PROCESSOR_FILE, false);
    json_t *config = json_is_object(json_member(whole, "image_processor"))
                         ? json_incref(json_member(whole, "image_processor"))
                     : whole ? json_read_object(checkpoint->folder, HUB_IMAGE_PROCESSOR_FILE, false)
                             : NULL;
    json_decref(whole);
    if (!config || json_object_size(config) || checkpoint->random || !family->needs_processor_config)
        return config;
    error_set("%s has no " HUB_IMAGE_PROCESSOR_FILE, checkpoint->folder);
    json_decref(config);
    return NULL;
}

/* One number serves all channels. */
static float channel_value(const struct scope *processor, const char *key, size_t channel)
{
    const json_t *value =
        json_member(config_has(processor, key) ? processor->config : processor->defaults, key);
    value = json_is_array(value) ? json_array_get(value, channel) : value;
    config_require(processor, json_is_number(value), "the image processor's %s must be %d numbers", key,
                   CHANNELS);
    return (float)json_number_value(value);
}

static void configure_pixels(const struct scope *processor, struct tower *tower)
{
    tower->filter = config_count(processor, "resample", FILTER_BICUBIC);
    config_require(processor, tower->filter >= FILTER_LANCZOS && tower->filter <= FILTER_BICUBIC,
                   "the image processor's resample must be 1, 2 or 3");
    float factor = config_flag(processor, "do_rescale", true)
                       ? (float)config_positive(processor, "rescale_factor", 1.0 / UINT8_MAX)
                       : 1;
    bool normalises = config_flag(processor, "do_normalize", true);
    for (size_t channel = 0; channel < CHANNELS; channel++) {
        float mean = normalises ? channel_value(processor, "image_mean", channel) : 0;
        float deviation = normalises ? channel_value(processor, "image_std", channel) : 1;
        config_require(processor, deviation > 0, "the image processor's image_std must be positive");
        tower->scales[channel] = factor / deviation;
        tower->shifts[channel] = -mean / deviation;
    }
}

static yoke_array *record_input(struct graph *graph, size_t width)
{
    return graph_record(graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, width)});
}

static void record(const struct scope *s, const struct scope *model, struct tower *tower)
{
    const struct tower_family *family = tower->family;
    size_t pixels = tower_patch_items(tower);
    yoke_array *x = tower->states[0] = record_input(s->graph, pixels + 2 * tower->taps);
    x = tower->taps
            ? family->embed(s, tower, yoke_slice(x, 0, pixels), yoke_slice(x, pixels, 2 * tower->taps))
            : family->embed(s, tower, x, NULL);
    for (size_t i = 0; i < tower->layers && !graph_failed(s->graph); i++)
        x = tower->states[i + 1] = family->layer(s, tower, i, x);
    if (family->finish)
        tower->states[tower->layers] = family->finish(s, model, tower, x);
    tower->merged = record_input(s->graph, tower->merge * tower->merge * tower->hidden);
    tower->embeddings = family->project(s, model, tower, tower->merged);
}

static bool configure_and_record(const struct scope *s, const struct scope *processor,
                                 const struct scope *model, struct tower *tower)
{
    struct arena *arena = &tower->graph->arena;
    tower->repeats = 1;
    tower->embedded = -1;
    configure_pixels(processor, tower);
    tower->family->configure(s, processor, tower);
    tower->most_tokens = smaller(tower->most_tokens, MOST_IMAGE_TOKENS);
    tower->embedded = tower->embedded < 0 ? tower->placeholder : tower->embedded;
    config_require(s, tower->layers <= MOST_TOWER_LAYERS && tower_token_side(tower) <= LARGEST_TOKEN_SIDE,
                   "a vision tower may have %d layers, and %d pixels for a token's side", MOST_TOWER_LAYERS,
                   LARGEST_TOKEN_SIDE);
    config_require(s, tower->most_tokens > 0, "the image processor's size leaves an image no token");
    if (!graph_check(tower->graph) ||
        !(tower->states = arena_allocate(arena, tower->layers + 1, sizeof *tower->states)) ||
        !(tower->windowed = arena_allocate(arena, tower->layers, sizeof *tower->windowed)))
        return false;
    record(s, model, tower);
    return graph_check(tower->graph);
}

/* A tower stays in its stored formats: it is small, and loses more to quantising than a language model. */
static bool record_as_stored(const struct scope *s, const struct scope *processor, const struct scope *model,
                             struct tower *tower)
{
    struct checkpoint *checkpoint = s->checkpoint, before = *checkpoint;
    checkpoint->policy = (struct quant_policy){0};
    checkpoint->vectors = NULL;
    checkpoint->quantization = checkpoint->random ? NULL : checkpoint->quantization;
    bool ok = configure_and_record(s, processor, model, tower);
    tower->vectors = checkpoint->vectors;
    before.arena = checkpoint->arena;
    *checkpoint = before;
    return ok;
}

struct tower *tower_open(const struct tower_family *family, const struct scope *language_model, size_t width)
{
    json_t *processor_config = read_processor_config(family, language_model->checkpoint);
    json_t *defaults = json_parse("defaults", family->defaults, strlen(family->defaults));
    json_t *processor_defaults =
        json_parse("defaults", family->processor_defaults, strlen(family->processor_defaults));
    struct tower *tower =
        processor_config && defaults && processor_defaults ? allocate(1, family->size) : NULL;
    bool ok = tower && (tower->graph = graph_create());
    if (ok) {
        struct scope model = {tower->graph, language_model->checkpoint, .config = language_model->config,
                              .outer = language_model->outer, .defaults = language_model->defaults};
        struct scope s = config_within(&model, tower_config(model.outer));
        struct scope processor = config_within(&model, processor_config);
        s = enter(&s, find_root(family, model.checkpoint));
        s.defaults = defaults;
        processor.defaults = processor_defaults;
        tower->family = family;
        tower->embedding_width = width;
        ok = record_as_stored(&s, &processor, &model, tower);
    }
    json_decref(processor_config);
    json_decref(defaults);
    json_decref(processor_defaults);
    if (!ok)
        tower_close(tower);
    return ok ? tower : NULL;
}

void tower_close(struct tower *tower)
{
    if (tower)
        graph_free(tower->graph);
    free(tower);
}
