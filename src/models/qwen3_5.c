/* Qwen3-Next, 3.5 and 3.8: three layers of gated DeltaNet to one of gated attention, with or without experts.
 */
#include "models/blocks/decoder.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/moe.h"

struct qwen3_5 {
    struct decoder decoder;
    struct attention_block attention;
    struct delta_net_block delta_net;
    struct moe_block experts; /* zeroed in a dense model */
    struct mlp_block dense, shared;
};

// clang-format off
static const char DENSE_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768});
static const char MOE_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256,
    "num_experts_per_tok": 8});
static const char NEXT_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
    "num_attention_heads": 16, "max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512,
    "num_experts_per_tok": 10, "partial_rotary_factor": 0.25});
// clang-format on

/* Published norms hold their weight less one. MLX adds the one, and also moves the convolutions' axes. */
static bool converted_by_mlx(const struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        if (strstr(checkpoint->tensors.items[i].key, "linear_attn.conv1d.weight"))
            return shape_back(&checkpoint->tensors.items[i].shape, 1) == 1;
    return false;
}

static void configure_mixers(struct scope *s, struct qwen3_5 *m)
{
    s->norm_offset = converted_by_mlx(s->checkpoint) ? 0 : 1;
    m->decoder = decoder_configure(s);
    m->attention = attention_configure(s, &m->decoder);
    m->attention.rope = rope_configure(s, &m->decoder, m->attention.width, 0.25);
    if (s->takes_images)
        m->attention.rope = rope_multimodal(s, &m->attention.rope);
    m->attention.head_norms = m->attention.gated = true;
    config_require(s, config_flag(s, "attn_output_gate", true), "attn_output_gate false is not supported");
    m->delta_net = delta_net_configure(s, m->decoder.epsilon);
    skip(s, "mtp.*");
}

static void configure_dense(struct scope *s, void *self)
{
    struct qwen3_5 *m = self;
    configure_mixers(s, m);
    m->dense.width = config_size(s, "intermediate_size", REQUIRED);
}

static void configure_moe(struct scope *s, void *self)
{
    struct qwen3_5 *m = self;
    configure_mixers(s, m);
    m->experts = experts_configure(s, "num_experts", NULL, NULL);
    m->experts.normalise = config_flag(s, "norm_topk_prob", true);
    m->shared.width = config_size(s, "shared_expert_intermediate_size", REQUIRED);
}

static void configure_next(struct scope *s, void *self)
{
    struct qwen3_5 *m = self;
    configure_moe(s, m);
    m->delta_net.interleaved = true;
    m->dense.width = config_size(s, "intermediate_size", REQUIRED);
}

static yoke_array *block(const struct scope *s, const struct qwen3_5 *m, bool attends, bool sparse,
                         yoke_array *x)
{
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    x = yoke_add(x, attends ? attention(s, "self_attn", &m->attention, 0, h)
                            : delta_net(s, "linear_attn", &m->delta_net, h));
    h = rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon);
    return yoke_add(x, sparse ? mixture_with_gated_shared(s, &m->experts, &m->shared, h)
                              : gated_mlp(s, "mlp", &m->dense, h));
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct qwen3_5 *m = self;
    bool attends = config_layer_word(s, "layer_types", index, "linear_attention|full_attention",
                                     (index + 1) % config_size(s, "full_attention_interval", 4) == 0);
    return block(s, m, attends, m->experts.count && (!m->dense.width || is_sparse_step(s, index)), x);
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    const struct qwen3_5 *m = self;
    struct scope mtp = enter(s, "mtp"), first = enter(&mtp, "layers.0");
    next = rms_norm(&mtp, "pre_fc_norm_embedding", next, m->decoder.epsilon);
    state = rms_norm(&mtp, "pre_fc_norm_hidden", state, m->decoder.epsilon);
    yoke_array *x = linear(&mtp, "fc", yoke_join(next, state), m->decoder.hidden);
    return rms_norm(&mtp, "norm", block(&first, m, true, m->experts.count, x), m->decoder.epsilon);
}

const struct family QWEN3_5 = {
    sizeof(struct qwen3_5), DENSE_DEFAULTS, configure_dense,   decoder_embed, layer,
    decoder_head,           {"<|im_end|>"}, .predict = predict};
const struct family QWEN3_5_MOE = {
    sizeof(struct qwen3_5), MOE_DEFAULTS,   configure_moe,     decoder_embed, layer,
    decoder_head,           {"<|im_end|>"}, .predict = predict};
const struct family QWEN3_NEXT = {sizeof(struct qwen3_5), NEXT_DEFAULTS, configure_next,
                                  decoder_embed,          layer,         decoder_head,
                                  {"<|im_end|>"},         predict,       .mlx_shifts_norms = true};
