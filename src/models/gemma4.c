/* Gemma 4: sliding and full layers with heads of their own, and experts beside the MLP in some models. The
 * small ones have an embedding for each layer, and their later layers read the KV caches of earlier ones. */
#include <math.h>

#include "base/json.h"
#include "models/blocks/decoder.h"
#include "models/blocks/moe.h"

enum { FULL, SLIDING };

struct gemma4 {
    struct decoder decoder;
    struct attention_block attention[2];
    yoke_array *caches[2]; /* the latest of each type */
    size_t first_shared;
    struct moe_block experts;
    size_t input_width;       /* of each layer's own embedding; it may be 0 */
    yoke_array *layer_inputs; /* [tokens, layers * input_width] */
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256,
    "sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
    "tie_word_embeddings": true, "rope_parameters": {"sliding_attention": {"rope_theta": 10000},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}}});
// clang-format on

static const struct activation GELU = {.kind = GEGLU};

/* transformers saves the sizes of the full layers in per_layer_config, under their numbers. */
static void configure_full_layers(const struct scope *s, struct attention_block *a)
{
    const json_t *listed = json_member(s->config, "per_layer_config");
    const json_t *first = json_first(listed) ? json_value(json_first(listed)) : NULL;
    struct scope own = config_within(s, first);
    for (json_entry *entry = json_first(listed); entry; entry = json_next(entry))
        config_require(s, json_equal(json_value(entry), first),
                       "per_layer_config must be the same for all full layers");
    a->width = listed ? config_size(&own, "head_dim", a->width) : config_size(s, "global_head_dim", 512);
    if (listed)
        a->n_kv_heads = config_size(&own, "num_key_value_heads", a->n_kv_heads);
    else if (config_flag(s, "attention_k_eq_v", false))
        a->n_kv_heads = config_size(s, "num_global_key_value_heads", a->n_kv_heads);
}

static void configure(struct scope *s, void *self)
{
    static const char *const types[] = {"full_attention", "sliding_attention"};
    struct gemma4 *m = self;
    m->decoder = decoder_sizes(s);
    config_word(s, "hidden_activation", "gelu_pytorch_tanh");
    config_word(s, "use_bidirectional_attention", "vision");
    m->attention[FULL] = m->attention[SLIDING] = attention_configure(s, &m->decoder);
    configure_full_layers(s, &m->attention[FULL]);
    for (size_t type = FULL; type <= SLIDING; type++)
        m->attention[type].rope =
            rope_configure_variant(s, &m->decoder, m->attention[type].width, 0,
                                   &(struct rope_variant){types[type], .theta_key = "rope_theta"});
    m->first_shared =
        m->decoder.layers - smaller(config_count(s, "num_kv_shared_layers", 0), m->decoder.layers);
    m->input_width = config_count(s, "hidden_size_per_layer_input", 0);
    if (!config_flag(s, "enable_moe_block", false))
        return;
    m->experts = experts_configure(s, "num_experts", NULL, "top_k_experts");
    m->experts.activation = GELU;
    m->experts.normalise = true;
    m->experts.mlx_name = "experts.switch_glu";
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct gemma4 *m = self;
    float root = m->decoder.embedding_scale = sqrtf((float)m->decoder.hidden);
    yoke_array *x = yoke_scale(decoder_embed(s, &m->decoder), root);
    x = s->takes_images ? yoke_input_embeds(x) : x;
    if (!m->input_width)
        return x;
    size_t layers = m->decoder.layers, rows = config_size(s, "vocab_size_per_layer_input", REQUIRED);
    config_require(s, rows >= m->decoder.vocabulary, "vocab_size_per_layer_input is below vocab_size");
    const struct weight *table = find_weight(
        s, (struct weight){"embed_tokens_per_layer", .rows = rows, .columns = layers * m->input_width});
    if (!table)
        return graph_fail(s->graph);
    yoke_array *own = yoke_scale(yoke_embed(s->graph, table), sqrtf((float)m->input_width));
    yoke_array *made = yoke_scale(linear(s, "per_layer_model_projection", x, table->columns), 1 / root);
    made =
        yoke_flatten(rms_norm(s, "per_layer_projection_norm", split_heads(made, layers), m->decoder.epsilon));
    m->layer_inputs = yoke_scale(yoke_add(made, own), sqrtf(0.5f));
    return yoke_flatten(x); /* a layer's input comes after all that it uses */
}

static yoke_array *write_cache(const struct scope *s, const struct attention_block *a, size_t window,
                               yoke_array *x)
{
    size_t width = a->n_kv_heads * a->width;
    yoke_array *k = linear_biased(s, "k_proj", x, width, a->input_bias);
    yoke_array *v = !window && config_flag(s, "attention_k_eq_v", false)
                        ? k
                        : linear_biased(s, "v_proj", x, width, a->input_bias);
    v = yoke_rms_norm(split_heads(v, a->n_kv_heads), NULL, a->epsilon);
    k = rope(&a->rope, rms_norm(s, "k_norm", split_heads(k, a->n_kv_heads), a->epsilon));
    return yoke_kv_write(k, v, (struct kv_cache){.window = window});
}

static yoke_array *self_attention(const struct scope *s, struct gemma4 *m, size_t index, yoke_array *x)
{
    struct scope in = enter(s, "self_attn");
    size_t window = index + 1 < s->layers
                        ? layer_window(s, index, config_optional(s, "sliding_window"), (index + 1) % 6)
                        : 0;
    const struct attention_block *a = &m->attention[window ? SLIDING : FULL];
    yoke_array **cache = &m->caches[window ? SLIDING : FULL];
    yoke_array *q = linear_biased(&in, "q_proj", x, a->heads * a->width, a->input_bias);
    if (index < m->first_shared)
        *cache = write_cache(&in, a, window, x);
    else
        skip(&in, "[kv]_*");
    if (!*cache)
        return graph_refuse(s->graph, "layer %zu shares a KV cache, but no earlier layer is of its type",
                            index);
    q = rope(&a->rope, rms_norm(&in, "q_norm", split_heads(q, a->heads), a->epsilon));
    bool bidirectional = window && s->takes_images && config_has(s, "use_bidirectional_attention");
    yoke_array *y = yoke_attend(q, *cache, NULL, NULL,
                                (struct attention){.scale = 1, .bidirectional_images = bidirectional});
    return linear_biased(&in, "o_proj", yoke_flatten(y), width_of(x), a->output_bias);
}

static yoke_array *experts(const struct scope *s, const struct gemma4 *m, yoke_array *x)
{
    const struct moe_block *e = &m->experts;
    float epsilon = m->decoder.epsilon;
    yoke_array *gain =
        yoke_scale(parameter(s, "router.scale", SHAPE(width_of(x)), 1), 1 / sqrtf((float)width_of(x)));
    yoke_array *scores =
        yoke_softmax(linear_exact(s, "router.proj", yoke_rms_norm(x, gain, epsilon), e->count));
    struct routing routing = weigh_picks(e, scores, yoke_choose(scores, e->choice));
    yoke_array *scales =
        yoke_take_rows(parameter(s, "router.per_expert_scale", SHAPE(e->count, 1), 1), routing.places);
    routing.weights = yoke_multiply(routing.weights, yoke_flatten(scales));
    yoke_array *y = run_experts(s, e, routing, rms_norm(s, "pre_feedforward_layernorm_2", x, epsilon));
    return rms_norm(s, "post_feedforward_layernorm_2", blend(routing, y), epsilon);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct gemma4 *m = self;
    float epsilon = m->decoder.epsilon;
    yoke_array *y = self_attention(s, m, index, rms_norm(s, "input_layernorm", x, epsilon));
    x = yoke_add(x, rms_norm(s, "post_attention_layernorm", y, epsilon));
    bool doubled = index >= m->first_shared && config_flag(s, "use_double_wide_mlp", false);
    struct mlp_block mlp = {config_size(s, "intermediate_size", REQUIRED) * (1 + doubled),
                            .activation = GELU};
    y = gated_mlp(s, "mlp", &mlp, rms_norm(s, "pre_feedforward_layernorm", x, epsilon));
    if (m->experts.count) {
        y = rms_norm(s, "post_feedforward_layernorm_1", y, epsilon);
        y = yoke_add(y, experts(s, m, x));
    }
    x = yoke_add(x, rms_norm(s, "post_feedforward_layernorm", y, epsilon));
    if (m->input_width) {
        y = linear(s, "per_layer_input_gate", x, m->input_width);
        y = activate(&GELU, y, yoke_slice(m->layer_inputs, index * m->input_width, m->input_width));
        x = yoke_add(x, rms_norm(s, "post_per_layer_input_norm",
                                 linear(s, "per_layer_projection", y, width_of(x)), epsilon));
    }
    return yoke_multiply(x, parameter(s, "layer_scalar", SHAPE(1), 1));
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    return soft_cap(decoder_head(s, self, x), 1, (float)config_real(s, "final_logit_softcapping", 0));
}

const struct family GEMMA4 = {sizeof(struct gemma4),
                              DEFAULTS,
                              configure,
                              embed,
                              layer,
                              head,
                              .stop_tokens = {"<turn|>", "<|tool_response>"},
                              .embeds_images = true};
