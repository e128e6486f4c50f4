/* GLM-5.3-Flash: three layers of KDA to one of sparse MLA without RoPE, on several residual streams. KDA is
 * Kimi delta attention, a delta rule with a decay for each key channel. */
#include "base/json.h"
#include "models/blocks/decoder.h"
#include "models/blocks/deepseek_moe.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/dsa.h"
#include "models/blocks/hyper_connections.h"

struct glm5_next {
    struct decoder decoder;
    struct hyper_connections streams;
    struct dsa_block attention;
    struct delta_net_block kda;
    float least_log_decay; /* 0 for no bound */
    struct deepseek_moe moe;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 154880, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 45,
    "num_attention_heads": 64, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-05,
    "q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256,
    "moe_intermediate_size": 2048, "n_routed_experts": 288, "num_experts_per_tok": 8, "index_n_heads": 32});
// clang-format on

// clang-format off
static const char *const RENAMES[] = {
    "hc_attn_", "attn_hc.",
    "hc_ffn_", "ffn_hc.",
    ".forget_gate.", ".",
    ".qkv_conv.conv.", ".conv1d.",
    NULL};
// clang-format on

/* Published configs have these in linear_attn_config. */
static void configure_kda(const struct scope *s, struct glm5_next *m)
{
    struct scope given = config_within(s, json_member(s->config, "linear_attn_config"));
    struct delta_net_block *d = &m->kda;
    d->key_heads = d->value_heads = config_size(&given, "num_heads", config_size(s, "linear_num_heads", 64));
    d->key_dim = d->value_dim = config_size(&given, "head_dim", config_size(s, "linear_head_dim", 128));
    d->taps = config_size(&given, "short_conv_kernel_size", config_size(s, "linear_conv_kernel_dim", 4));
    const json_t *bound = json_get(given.config, "gate_lower_bound");
    bound = bound ? bound : json_get(s->config, "linear_lower_bound");
    bool unbounded = json_is_null(bound) && !(given.config && config_flag(&given, "safe_gate", true));
    m->least_log_decay = json_is_number(bound) ? (float)json_number_value(bound) : unbounded ? 0 : -5;
    config_require(s, unbounded || m->least_log_decay < 0, "linear_lower_bound must be negative");
}

static void configure(struct scope *s, void *self)
{
    struct glm5_next *m = self;
    m->decoder = decoder_configure(s);
    m->streams = hyper_connections_configure(s, &m->decoder);
    m->attention = dsa_configure(s, &m->decoder);
    m->attention.mla.epsilon = m->decoder.epsilon;
    m->attention.pool = config_size(s, "index_kpool", 16);
    m->attention.with_tail = config_flag(s, "index_kpool_always_select_tail", true);
    config_require(s, m->attention.budget % m->attention.pool == 0,
                   "index_topk is not a multiple of index_kpool");
    config_require(s, m->attention.mla.rope_dim == 0, "qk_rope_head_dim must be 0");
    configure_kda(s, m);
    m->moe = deepseek_moe_configure(s, &m->decoder, (float)config_positive(s, "swiglu_limit", 10));
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct glm5_next *m = self;
    return repeat_streams(decoder_embed(s, &m->decoder), m->streams.sinkhorn.size);
}

static yoke_array *log_decay(const struct scope *s, const struct glm5_next *m, yoke_array *latent)
{
    size_t heads = m->kda.key_heads, width = heads * m->kda.key_dim;
    yoke_array *rate = yoke_apply(OP_EXP, parameter(s, "A_log", SHAPE(heads, 1), -2));
    yoke_array *time = split_heads(linear(s, "f_b_proj", latent, width), heads);
    time =
        yoke_add(time, yoke_reshape(parameter(s, "dt_bias", SHAPE(width), 0), SHAPE(heads, m->kda.key_dim)));
    if (m->least_log_decay)
        return yoke_scale(yoke_apply(OP_SIGMOID, yoke_multiply(time, rate)), m->least_log_decay);
    return yoke_scale(yoke_multiply(yoke_apply(OP_SOFTPLUS, time), rate), -1);
}

static yoke_array *kda(const struct scope *s, const struct glm5_next *m, yoke_array *x)
{
    static const char *const filters[] = {"q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"};
    const struct delta_net_block *d = &m->kda;
    struct scope in = enter(s, "self_attn");
    size_t width = d->key_heads * d->key_dim;
    yoke_array *qkv[3], *gates[3];
    linears(&in, has(&in, "qkv_proj") ? "qkv_proj" : NULL,
            (struct linear_part[]){{"q_proj", width}, {"k_proj", width}, {"v_proj", width}}, 3, false, x,
            qkv);
    linears(
        &in, has(&in, "fbg_a_proj") ? "fbg_a_proj" : NULL,
        (struct linear_part[]){{"f_a_proj", d->key_dim}, {"b_proj", d->key_heads}, {"g_a_proj", d->key_dim}},
        3, false, x, gates);
    yoke_array *fused =
        has(&in, "conv1d") ? parameter(&in, "conv1d.weight", SHAPE(3 * width, d->taps), 0) : NULL;
    for (size_t i = 0; i < 3; i++)
        qkv[i] = fused ? short_conv(qkv[i], fused, i * width)
                       : short_conv(qkv[i], parameter(&in, filters[i], SHAPE(width, d->taps), 0.25f), 0);
    yoke_array *y = delta_attention(d, qkv, log_decay(&in, m, gates[0]), gates[1]);
    yoke_array *gate = yoke_apply(OP_SIGMOID, linear(&in, "g_b_proj", gates[2], width));
    y = yoke_multiply(yoke_flatten(rms_norm(&in, "o_norm", y, m->decoder.epsilon)), gate);
    return linear(&in, "o_proj", y, width_of(x));
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct glm5_next *m = self;
    bool attends = config_layer_word(
        s, "layer_types", index,
        "linear_attention|indexed_attention|full_attention|deepseek_sparse_attention", index % 4 == 3);
    struct stream_weights weights = weigh_streams(s, "attn_hc.", &m->streams, x);
    yoke_array *h = rms_norm(s, "input_layernorm", read_streams(x, weights.pre), m->decoder.epsilon);
    x = write_streams(x, &weights,
                      attends ? dsa(s, "self_attn", &m->attention, dsa_has_indexer(s, index), h)
                              : kda(s, m, h));
    weights = weigh_streams(s, "ffn_hc.", &m->streams, x);
    h = rms_norm(s, "post_attention_layernorm", read_streams(x, weights.pre), m->decoder.epsilon);
    x = write_streams(x, &weights, deepseek_moe(s, &m->moe, index, h));
    return index + 1 < s->layers ? x : mean_of_streams(x, m->streams.sinkhorn.size);
}

/* It has one residual stream. */
static yoke_array *mtp_layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct glm5_next *m = self;
    x = yoke_add(
        x, dsa(s, "self_attn", &m->attention, true, rms_norm(s, "input_layernorm", x, m->decoder.epsilon)));
    return yoke_add(
        x, deepseek_moe(s, &m->moe, index, rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon)));
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    return deepseek_mtp(s, self, mtp_layer, state, next);
}

const struct family GLM5_NEXT = {
    sizeof(struct glm5_next),        DEFAULTS, configure,         embed, layer, decoder_head,
    {"<|user|>", "<|observation|>"}, predict,  .renames = RENAMES};
