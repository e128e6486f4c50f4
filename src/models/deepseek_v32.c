/* DeepSeek V3.2, and GLM-5 to 5.3: V3 with sparse attention. The two pair the indexer's items differently. */
#include "models/blocks/decoder.h"
#include "models/blocks/deepseek_moe.h"
#include "models/blocks/dsa.h"

struct deepseek_v32 {
    struct decoder decoder;
    struct dsa_block attention;
    struct deepseek_moe moe;
};

// clang-format off
static const char DEEPSEEK_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "max_position_embeddings": 163840, "q_lora_rank": 1536,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8,
    "topk_group": 4, "index_n_heads": 64});
static const char GLM_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 78,
    "num_attention_heads": 64, "max_position_embeddings": 202752, "rms_norm_eps": 1e-05,
    "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "index_n_heads": 32});
// clang-format on

static void configure_deepseek(struct scope *s, void *self)
{
    struct deepseek_v32 *m = self;
    m->decoder = decoder_configure(s);
    m->attention = dsa_configure(s, &m->decoder);
    m->moe = deepseek_moe_configure(s, &m->decoder, 0);
}

static void configure_glm(struct scope *s, void *self)
{
    struct deepseek_v32 *m = self;
    configure_deepseek(s, m);
    m->attention.adjacent = config_flag(s, "indexer_rope_interleave", true);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct deepseek_v32 *m = self;
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    x = yoke_add(x, dsa(s, "self_attn", &m->attention, index == s->layers || dsa_has_indexer(s, index), h));
    h = rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon);
    return yoke_add(x, deepseek_moe(s, &m->moe, index, h));
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    return deepseek_mtp(s, self, layer, state, next);
}

const struct family DEEPSEEK_V32 = {
    sizeof(struct deepseek_v32), DEEPSEEK_DEFAULTS, configure_deepseek, decoder_embed, layer, decoder_head,
    .predict = predict};
const struct family GLM_MOE_DSA = {
    sizeof(struct deepseek_v32),     GLM_DEFAULTS,      configure_glm, decoder_embed, layer, decoder_head,
    {"<|user|>", "<|observation|>"}, .predict = predict};
