/* DeepSeek V3 and Kimi K2: MLA, and experts chosen within the best groups. */
#include "models/blocks/decoder.h"
#include "models/blocks/deepseek_moe.h"
#include "models/blocks/mla.h"

struct deepseek_v3 {
    struct decoder decoder;
    struct mla_block attention;
    struct deepseek_moe moe;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "max_position_embeddings": 4096, "q_lora_rank": 1536,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8,
    "topk_group": 4});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct deepseek_v3 *m = self;
    m->decoder = decoder_configure(s);
    m->attention = mla_configure(s, &m->decoder);
    m->moe = deepseek_moe_configure(s, &m->decoder, 0);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct deepseek_v3 *m = self;
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    x = yoke_add(x, mla(s, "self_attn", &m->attention, h));
    h = rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon);
    return yoke_add(x, deepseek_moe(s, &m->moe, index, h));
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    return deepseek_mtp(s, self, layer, state, next);
}

/* Kimi K2 is of this family, and its first configs lack the end of its turns. */
const struct family DEEPSEEK_V3 = {
    sizeof(struct deepseek_v3), DEFAULTS, configure, decoder_embed, layer, decoder_head, {"<|im_end|>"},
    .predict = predict};
