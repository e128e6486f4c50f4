/* Muse Spark: experts in a latent space, sliding layers with RoPE among full layers without it, and residuals
 * that mix by a learned gate. */
#include "models/blocks/decoder.h"
#include "models/blocks/moe.h"

struct muse_spark {
    struct decoder decoder;
    struct attention_block attention;
    struct moe_block experts;
    size_t window, kv_lora_rank;
    float post_epsilon, query_scale, temperature, multiplier, cap;
    bool converted; /* by mlx-lm, which folds the gates and the norms' ones, and fuses the projections */
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 202048, "hidden_size": 8192, "intermediate_size": 16384, "num_hidden_layers": 62,
    "num_attention_heads": 128, "num_key_value_heads": 16, "head_dim": 64,
    "max_position_embeddings": 1048576, "rms_norm_eps": 1e-05, "rope_theta": 500000,
    "sliding_window": 2048, "moe_intermediate_size": 4096, "num_local_experts": 256,
    "num_experts_per_tok": 8});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct muse_spark *m = self;
    m->converted = has(s, "layers.0.add_attn_alpha");
    s->norm_offset = m->converted ? 0 : 1;
    m->decoder = decoder_configure(s);
    m->attention = attention_configure(s, &m->decoder);
    m->attention.rope = rope_configure(s, &m->decoder, m->attention.width, 0);
    m->attention.rope.adjacent = has(s, "layers.0.self_attn.qkvg_proj");
    m->window = config_optional(s, "sliding_window");
    m->kv_lora_rank = config_size(s, "moe_hidden_size", 4096);
    m->post_epsilon = (float)config_positive(s, "post_norm_eps", 1e-8);
    m->query_scale = (float)config_positive(s, "qk_scale_factor", 5.4730064863875);
    m->temperature = (float)config_positive(s, "residual_gate_temperature", 0.3);
    m->multiplier = (float)config_positive(s, "output_multiplier", 0.1767766952966369);
    m->cap = (float)config_positive(s, "final_logit_softcapping", 20);
    m->experts = experts_configure(s, "num_local_experts", NULL, NULL);
    m->experts.scoring = SCORE_SIGMOID;
    m->experts.normalise = true;
    m->experts.epsilon = 1e-15f;
    m->experts.logit_scale = (float)config_positive(s, "router_logit_scale", m->multiplier);
    m->experts.output_scale = (float)config_positive(s, "routed_scaling_factor", 1);
    m->experts.mlx_name = "experts";
    config_require(s, config_count(s, "num_shared_experts", 0) == 0, "num_shared_experts must be 0");
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct muse_spark *m = self;
    return yoke_rms_norm(decoder_embed(s, &m->decoder), NULL, m->decoder.epsilon);
}

static yoke_array *gated_attention(const struct scope *s, const struct muse_spark *m, size_t index,
                                   yoke_array *x)
{
    enum { Q, K, V, GATE, PARTS };
    static const char *const names[] = {"q_proj", "k_proj", "v_proj", "gate_proj"};
    const struct attention_block *a = &m->attention;
    const size_t heads[] = {a->heads, a->n_kv_heads, a->n_kv_heads, a->heads};
    struct scope in = enter(s, "self_attn");
    yoke_array *parts[PARTS], *fused = NULL;
    struct scope part = in;
    part.joined = (struct placing){"qkvg_proj", .rows = 2 * (a->heads + a->n_kv_heads) * a->width};
    if (has(&in, part.joined.name))
        fused = linear(&in, part.joined.name, x, part.joined.rows);
    for (size_t i = 0; i < PARTS; part.joined.first_row += heads[i++] * a->width) {
        part.joined.interleaved = i <= K && a->width % 2 == 0 ? a->width : 0;
        parts[i] = split_heads(
            fused ? yoke_slice(fused, part.joined.first_row, heads[i] * a->width)
                  : linear_biased(&part, names[i], x, heads[i] * a->width, a->input_bias && i != GATE),
            heads[i]);
    }

    bool local = (m->decoder.layers - 1 - index) % 4 != 0;
    const json_t *theta = config_entry(s, "layer_rope_theta", index);
    yoke_array *q = yoke_scale(yoke_rms_norm(parts[Q], NULL, a->epsilon), m->query_scale);
    yoke_array *k = yoke_rms_norm(parts[K], NULL, a->epsilon);
    if (theta ? json_number_value(theta) != 0 : local) {
        q = rope(&a->rope, q);
        k = rope(&a->rope, k);
    }
    yoke_array *y =
        yoke_rms_norm(attend(q, k, parts[V], layer_window(s, index, m->window, local)), NULL, a->epsilon);
    y = yoke_multiply(y, yoke_apply(OP_SIGMOID, parts[GATE]));
    return linear_biased(&in, "o_proj", yoke_flatten(y), width_of(x), a->output_bias);
}

/* These norms apply their weight first. */
static yoke_array *post_norm(const struct scope *s, const struct muse_spark *m, const char *name,
                             yoke_array *x)
{
    return yoke_rms_norm(yoke_multiply(x, norm_weight(s, name, width_of(x))), NULL, m->post_epsilon);
}

static yoke_array *feed_forward(const struct scope *s, const struct muse_spark *m, size_t index,
                                yoke_array *x)
{
    if (config_layer_word(s, "mlp_layer_types", index, "sparse|dense", 0))
        return gated_mlp(s, "mlp",
                         &(struct mlp_block){.width = config_size(s, "intermediate_size", REQUIRED)}, x);
    struct scope mlp = enter(s, "mlp");
    struct routing routing = route(&mlp, &m->experts, x);
    yoke_array *z = linear(&mlp, "pre_expert_proj", x, m->kv_lora_rank);
    z = rms_norm(&mlp, "pre_expert_norm", z, m->decoder.epsilon);
    z = post_norm(&mlp, m, "experts.post_expert_norm", run_experts(&mlp, &m->experts, routing, z));
    return linear(&mlp, "post_expert_proj", blend(routing, z), width_of(x));
}

struct gate_names {
    const char *gate, *alpha, *beta;
};

static yoke_array *mix(const struct scope *s, const struct muse_spark *m, struct gate_names names,
                       yoke_array *x, yoke_array *y)
{
    struct shape shape = SHAPE(width_of(x));
    yoke_array *alpha, *beta;
    if (m->converted) {
        alpha = parameter(s, names.alpha, shape, 0);
        beta = parameter(s, names.beta, shape, 0);
    } else {
        yoke_array *gate = yoke_scale(parameter(s, names.gate, shape, 0), 1 / m->temperature);
        beta = yoke_apply(OP_SIGMOID, gate);
        alpha = yoke_multiply(yoke_apply(OP_SIGMOID, yoke_scale(gate, -1)), yoke_shift(beta, 1));
        alpha = yoke_apply(OP_SQRT, yoke_maximum(alpha, yoke_scalar(s->graph, 1e-3f)));
    }
    x = yoke_multiply(x, alpha);
    return yoke_add(x, yoke_multiply(y, beta));
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    static const struct gate_names first = {"post_attention_residual_gate.gate", "add_attn_alpha",
                                            "add_attn_beta"};
    static const struct gate_names second = {"post_feedforward_residual_gate.gate", "add_ffn_alpha",
                                             "add_ffn_beta"};
    const struct muse_spark *m = self;
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    x = mix(s, m, first, x, yoke_rms_norm(gated_attention(s, m, index, h), NULL, m->post_epsilon));
    h = rms_norm(s, "pre_feedforward_layernorm", x, m->decoder.epsilon);
    return mix(s, m, second, x, post_norm(s, m, "post_feedforward_layernorm", feed_forward(s, m, index, h)));
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    const struct muse_spark *m = self;
    struct scope plain = *s;
    plain.norm_offset = 0;
    return soft_cap(decoder_head(&plain, &m->decoder, x), m->multiplier, m->cap);
}

const struct family MUSE_SPARK = {sizeof(struct muse_spark), DEFAULTS, configure, embed, layer, head,
                                  .stop_tokens = {"<|eot|>"}};
