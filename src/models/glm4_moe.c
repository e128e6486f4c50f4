/* GLM-4.5 to 4.7: grouped-query attention with partial RoPE, and DeepSeek V3's experts. */
#include "models/blocks/decoder.h"
#include "models/blocks/deepseek_moe.h"

struct glm4_moe {
    struct transformer transformer;
    struct deepseek_moe moe;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46,
    "num_attention_heads": 96, "max_position_embeddings": 131072, "num_key_value_heads": 8,
    "rms_norm_eps": 1e-05, "moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8,
    "routed_scaling_factor": 1.0, "first_k_dense_replace": 1, "partial_rotary_factor": 0.5});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct glm4_moe *m = self;
    m->transformer = transformer_configure(s, 0.5);
    m->transformer.attention.head_norms = config_flag(s, "use_qk_norm", false);
    m->transformer.attention.output_bias = false;
    m->moe = deepseek_moe_configure(s, &m->transformer.decoder, 0);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct glm4_moe *m = self;
    float epsilon = m->transformer.decoder.epsilon;
    yoke_array *h = rms_norm(s, "input_layernorm", x, epsilon);
    x = yoke_add(x, attention(s, "self_attn", &m->transformer.attention, 0, h));
    h = rms_norm(s, "post_attention_layernorm", x, epsilon);
    return yoke_add(x, deepseek_moe(s, &m->moe, index, h));
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    return deepseek_mtp(s, self, layer, state, next);
}

const struct family GLM4_MOE = {
    sizeof(struct glm4_moe),         DEFAULTS,          configure, decoder_embed, layer, decoder_head,
    {"<|user|>", "<|observation|>"}, .predict = predict};
