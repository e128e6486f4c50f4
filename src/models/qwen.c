/* Qwen2, which has biases; Qwen3, which has norms on queries and keys instead; and Qwen3 with experts. */
#include "base/json.h"
#include "models/blocks/decoder.h"
#include "models/blocks/experts.h"

static void configure_qwen(struct scope *s, struct transformer *m, size_t shared_heads, size_t width)
{
    m->decoder = decoder_configure(s, 1e-6, 32768);
    m->attention = attention_configure(s, &m->decoder, shared_heads, width);
    m->attention.rope = rope_configure(s, &m->decoder, m->attention.width, 10000, 0);
    m->attention.head_norms = true;
    m->window = config_flag(s, "use_sliding_window", false) ? config_optional(s, "sliding_window", 4096) : 0;
    m->first_sliding = config_count(s, "max_window_layers", 28);
    m->mlp_width = config_size(s, "intermediate_size", REQUIRED);
}

static void configure_qwen2(struct scope *s, void *self)
{
    struct transformer *m = self;
    configure_qwen(s, m, 32, 0);
    m->attention.input_bias = true;
    m->attention.output_bias = m->attention.head_norms = false;
}

static void configure_qwen3(struct scope *s, void *self)
{
    configure_qwen(s, self, 32, 128);
}

struct qwen3_moe {
    struct transformer transformer;
    struct experts_block experts;
};

static void configure_moe(struct scope *s, void *self)
{
    struct qwen3_moe *m = self;
    configure_qwen(s, &m->transformer, 4, 0);
    m->transformer.first_sliding = 0;
    m->experts = experts_configure(s);
    m->experts.normalise = config_flag(s, "norm_topk_prob", false);
}

static bool has_experts(const struct scope *s, size_t layer)
{
    json_t *dense = json_member(s->config, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++)
        if (json_number_value(json_array_get(dense, i)) == (double)layer)
            return false;
    return (layer + 1) % config_size(s, "decoder_sparse_step", 1) == 0;
}

static yoke_array *moe_layer(const struct scope *s, const void *self, size_t index, yoke_array *x)
{
    const struct qwen3_moe *m = self;
    if (!has_experts(s, index))
        return transformer_layer(s, &m->transformer, index, x);
    struct scope mlp = enter(s, "mlp");
    x = transformer_attend(s, &m->transformer, index, x);
    yoke_array *h = rms_norm(s, "post_attention_layernorm", x, m->transformer.decoder.epsilon);
    return yoke_add(x, mixture(&mlp, &m->experts, h));
}

const struct family QWEN2 = TRANSFORMER_FAMILY(configure_qwen2);
const struct family QWEN3 = TRANSFORMER_FAMILY(configure_qwen3);
const struct family QWEN3_MOE = {sizeof(struct qwen3_moe), configure_moe, decoder_embed, moe_layer,
                                 .head = decoder_head};
