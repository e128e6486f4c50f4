/* Qwen2, which has biases; Qwen3, which has norms on queries and keys instead; and Qwen3 with experts. */
#include "models/blocks/decoder.h"
#include "models/blocks/moe.h"

// clang-format off
static const char QWEN2_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
    "sliding_window": 4096});
static const char QWEN3_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
    "max_position_embeddings": 32768, "sliding_window": 4096});
static const char MOE_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
    "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
    "sliding_window": 4096, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8});
// clang-format on

static void configure_qwen3(struct scope *s, void *self)
{
    struct transformer *m = self;
    *m = transformer_configure(s, 0);
    m->attention.head_norms = true;
    m->window = config_flag(s, "use_sliding_window", false) ? config_optional(s, "sliding_window") : 0;
    m->first_sliding = config_count(s, "max_window_layers", 28);
}

static void configure_qwen2(struct scope *s, void *self)
{
    struct transformer *m = self;
    configure_qwen3(s, m);
    m->attention.rope.adjacent = config_flag(s, "rope_traditional", false);
    m->attention.input_bias = true;
    m->attention.output_bias = m->attention.head_norms = false;
}

struct qwen3_moe {
    struct transformer transformer;
    struct moe_block experts;
};

static void configure_moe(struct scope *s, void *self)
{
    struct qwen3_moe *m = self;
    configure_qwen3(s, &m->transformer);
    m->transformer.first_sliding = 0;
    m->experts = experts_configure(s, "num_experts", NULL, NULL);
    m->experts.normalise = config_flag(s, "norm_topk_prob", false);
}

static yoke_array *moe_layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct qwen3_moe *m = self;
    if (!is_sparse_step(s, index))
        return transformer_layer(s, &m->transformer, index, x);
    struct scope mlp = enter(s, "mlp");
    x = transformer_attend(s, &m->transformer, index, x);
    yoke_array *h = rms_norm(s, "post_attention_layernorm", x, m->transformer.decoder.epsilon);
    return yoke_add(x, mixture(&mlp, &m->experts, h));
}

const struct family QWEN2 = TRANSFORMER_FAMILY(QWEN2_DEFAULTS, configure_qwen2);
const struct family QWEN3 = TRANSFORMER_FAMILY(QWEN3_DEFAULTS, configure_qwen3);
const struct family QWEN3_MOE = {
    sizeof(struct qwen3_moe), MOE_DEFAULTS, configure_moe, decoder_embed, moe_layer, .head = decoder_head};
