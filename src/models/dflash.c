/* DFlash and DFlash2, which propose a block of tokens in one pass.
 *
 * A chunk has two kinds of rows. Those of the context only write keys and values, which every layer makes
 * from the same projection of the model's tapped states. Those of the block are the last token and then mask
 * tokens, and each sees all the others. The next context writes over their keys. */
#include "base/json.h"
#include "models/blocks/decoder.h"
#include "models/draft_head.h"

enum { MOST_TAPS = 64, MOST_CONV_TAPS = 8 };

// clang-format off
static const char *const RENAMES[] = {
    "^encoder.fc.", "fc.",
    "^encoder.output_norm_enc.", "hidden_norm.",
    "_codebook.", "_table.", /* MLX adds ".weight" */
    "_codebook", "_table.weight",
    ".attention_sink_bias", ".sinks",
    NULL};
static const char ASSISTANT_DEFAULTS[] = JSON_TEXT({
    "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 5, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-05, "rope_theta": 5e5, "sliding_window": 2048,
    "block_size": 16, "mask_token_id": 201818, "target_layer_ids": [1, 13, 25, 37, 49], "use_swa": true});
// clang-format on

struct dflash {
    struct transformer transformer;
    bool slides;                  /* unless layer_types differs */
    size_t conv_taps, conv_group; /* DFlash2's */
    yoke_array *in_block;         /* [tokens, 1]: 1 or 0 */
    yoke_array *context;          /* zero in the block */
};

/* Meta's drafts are DFlash under a name of their own. */
static bool is_assistant(const json_t *config)
{
    return json_text_is(config, "model_type", "muse_glimmer_assistant");
}

static bool recognises(const json_t *config)
{
    return is_assistant(config) || json_is_object(json_member(config, "dflash_config"));
}

static json_t *settings(const json_t *config)
{
    json_t *settings = is_assistant(config)
                           ? json_parse("defaults", ASSISTANT_DEFAULTS, strlen(ASSISTANT_DEFAULTS))
                           : json_new_object();
    json_object_update(settings, config);
    json_object_update(settings, json_member(config, "dflash_config"));
    return settings;
}

/* A convolution along the block, whose taps are learned for each channel plus `dynamic` for each group. */
static yoke_array *convolve(const struct dflash *m, yoke_array *x, yoke_array *base, yoke_array *dynamic)
{
    size_t hidden = width_of(x), groups = hidden / m->conv_group;
    yoke_array *sum = NULL;
    x = yoke_multiply(x, m->in_block);
    for (size_t i = 0; i < m->conv_taps; i++) {
        x = i ? yoke_token_shift(x) : x;
        yoke_array *scaled = yoke_multiply(split_heads(x, groups),
                                           split_heads(yoke_slice(dynamic, i * groups, groups), groups));
        yoke_array *term =
            yoke_add(yoke_multiply(x, yoke_slice(base, i * hidden, hidden)), yoke_flatten(scaled));
        sum = sum ? yoke_add(sum, term) : term;
    }
    return sum;
}

/* DFlash2 convolves a sublayer's input and its output. The input decides the taps of both. */
struct conv_pair {
    yoke_array *base, *dynamic;
};

static yoke_array *convolve_input(const struct scope *s, const char *name, const struct dflash *m,
                                  yoke_array *x, struct conv_pair *output)
{
    if (!m->conv_taps)
        return x;
    struct scope in = enter(s, name);
    size_t fixed = m->conv_taps * width_of(x), varying = fixed / m->conv_group;
    yoke_array *base = yoke_reshape(parameter(&in, "base_kernel", SHAPE(2, m->conv_taps, width_of(x)), 0.5f),
                                    SHAPE(2 * fixed));
    yoke_array *dynamic = linear(&in, "kernel_projection", x, 2 * varying);
    *output = (struct conv_pair){yoke_slice(base, fixed, fixed), yoke_slice(dynamic, varying, varying)};
    return convolve(m, x, yoke_slice(base, 0, fixed), yoke_slice(dynamic, 0, varying));
}

static yoke_array *convolve_output(const struct dflash *m, yoke_array *x, struct conv_pair pair)
{
    return m->conv_taps ? convolve(m, x, pair.base, pair.dynamic) : x;
}

static yoke_array *layer(const struct scope *s, const struct dflash *m, size_t index, yoke_array *x)
{
    const struct transformer *t = &m->transformer;
    struct attention_block a = t->attention;
    struct conv_pair pair = {0};
    if (config_place(s, "no_rope_layers", index))
        a.rope = (struct rope){0};
    yoke_array *h =
        convolve_input(s, "attention_conv", m, rms_norm(s, "input_layernorm", x, t->decoder.epsilon), &pair);
    h = yoke_add(yoke_multiply(h, m->in_block), m->context);
    h = attention(s, "self_attn", &a, layer_window(s, index, t->window, m->slides), h);
    x = yoke_add(x, convolve_output(m, h, pair));
    h = convolve_input(s, "mlp_conv", m, rms_norm(s, "post_attention_layernorm", x, t->decoder.epsilon),
                       &pair);
    return yoke_add(x, convolve_output(m, gated_mlp(s, "mlp", &t->mlp, h), pair));
}

static struct dflash configure(const struct scope *s, const struct model *model)
{
    struct dflash m = {.transformer.decoder = draft_configure(s, model),
                       .slides = config_flag(s, "use_swa", false),
                       .conv_taps = config_count(s, "conv_kernel_size", 0)};
    struct transformer *t = &m.transformer;
    t->attention = attention_configure(s, &t->decoder);
    t->attention.rope = rope_configure(s, &t->decoder, t->attention.width, 0);
    t->attention.rope.adjacent = !config_flag(s, "rope_is_neox_style", true);
    t->attention.head_norms = true;
    t->attention.sinks = config_flag(s, "attention_sink_bias", false);
    t->attention.mask =
        config_flag(s, "causal", config_flag(s, "is_causal", false)) ? MASK_CAUSAL : MASK_NONE;
    t->mlp.width = config_size(s, "intermediate_size", REQUIRED);
    t->window = config_optional(s, config_has(s, "sliding_window") ? "sliding_window" : "swa_window_size");
    t->window += t->window && is_assistant(s->config); /* transformers counts it without the query */
    m.conv_group = m.conv_taps ? config_size(s, "conv_group_size", REQUIRED) : 1;
    config_require(s, m.conv_taps <= MOST_CONV_TAPS && t->decoder.hidden % m.conv_group == 0,
                   "conv_kernel_size must be at most %d, and conv_group_size must divide hidden_size",
                   MOST_CONV_TAPS);
    return m;
}

static void tap_layers(const struct scope *s, struct model *model)
{
    size_t layers[MOST_TAPS], count = json_array_size(json_member(s->config, "target_layer_ids"));
    size_t expected = config_size(s, "num_target_layers", model->decoder.layers);
    config_require(s, count > 0 && count <= MOST_TAPS, "target_layer_ids must list 1 to %d layers",
                   MOST_TAPS);
    config_require(s, expected == model->decoder.layers, "it was made for a model of %zu layers, not %zu",
                   expected, model->decoder.layers);
    for (size_t i = 0; i < count && !graph_failed(s->graph); i++) {
        layers[i] = config_large(s, "target_layer_ids", i);
        config_require(s, layers[i] < model->decoder.layers, "it reads layer %zu, but the model has %zu",
                       layers[i], model->decoder.layers);
    }
    if (!graph_failed(s->graph))
        model_tap_layers(model, layers, count);
}

/* Gives the projection with which the host weighs each pair of neighbouring candidates. */
static yoke_array *add_selector(const struct scope *s, struct block_draft *block, size_t vocabulary,
                                yoke_array *x)
{
    struct scope in = enter(s, "candidate_selector");
    struct weight table = {
        .rows = vocabulary, .columns = config_size(s, "selector_rank", REQUIRED), .sensitive = true};
    config_require(s, block->candidates <= smaller(vocabulary, MOST_SELECTOR_CANDIDATES),
                   "selector_top_k is %zu, but the limit is %d", block->candidates, MOST_SELECTOR_CANDIDATES);
    table.name = "predecessor_table";
    block->predecessors = find_weight(&in, table);
    table.name = "successor_table";
    block->successors = find_weight(&in, table);
    return linear(&in, "hidden_projection", x, table.columns);
}

static void record(const struct scope *s, struct model *model)
{
    struct speculator *speculator = &model->speculator;
    size_t untapped = model->decoder.state_width, hidden = model->decoder.hidden;
    tap_layers(s, model);
    struct dflash m = configure(s, model);
    struct block_draft *block = &speculator->block;
    *block =
        (struct block_draft){config_size(s, "block_size", 16), (int32_t)config_large(s, "mask_token_id", 0),
                             .candidates = config_count(s, "selector_top_k", 0)};
    config_require(s, block->size > 1 && (size_t)block->mask_token < model->decoder.vocabulary,
                   "block_size must be above 1, and mask_token_id within the vocabulary");
    size_t width = model->decoder.state_width;
    speculator->input =
        graph_record(s->graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, width + 1)});
    m.in_block = yoke_slice(speculator->input, width, 1);
    m.context = linear(s, "fc", yoke_slice(speculator->input, untapped, width - untapped), hidden);
    m.context = rms_norm(s, "hidden_norm", m.context, m.transformer.decoder.epsilon);
    float scale = (float)config_positive(s, "input_embedding_scale", 1) *
                  (model->decoder.embedding_scale ? model->decoder.embedding_scale : 1);
    yoke_array *x = yoke_scale(draft_embed(s, model), scale);
    for (size_t i = 0; i < m.transformer.decoder.layers && !graph_failed(s->graph); i++) {
        struct scope inner = enter_layer(s, i);
        x = layer(&inner, &m, i, x);
    }
    x = rms_norm(s, "norm", x, m.transformer.decoder.epsilon);
    speculator->states =
        block->candidates ? yoke_join(x, add_selector(s, block, model->decoder.vocabulary, x)) : x;
    x = draft_logits(s, model, block->candidates ? yoke_slice(speculator->states, 0, hidden) : x);
    float multiplier = (float)config_positive(s, "output_multiplier", 1),
          cap = (float)config_real(s, "final_logit_softcapping", 0);
    speculator->logits = cap ? soft_cap(x, multiplier, cap) : yoke_scale(x, multiplier);
}

const struct draft_family DFLASH = {recognises, settings, RENAMES, .record = record};
