/* Mixtral, and MiniMax M2, which adds norms over all queries and all keys, partial RoPE and a sigmoid router.
 */
#include "models/blocks/decoder.h"
#include "models/blocks/moe.h"

struct mixtral {
    struct transformer transformer;
    struct moe_block experts;
};

// clang-format off
static const char MIXTRAL_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 131072, "num_key_value_heads": 8,
    "rms_norm_eps": 1e-05, "rope_theta": 1000000, "num_local_experts": 8, "num_experts_per_tok": 2});
static const char MINIMAX_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62,
    "num_attention_heads": 48, "max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128,
    "rope_theta": 5000000, "num_local_experts": 256, "num_experts_per_tok": 8});
// clang-format on

static const char *const RENAMES[] = {".mlp.", ".block_sparse_moe.", NULL};

static void configure_experts(const struct scope *s, struct mixtral *m)
{
    m->experts = experts_configure(s, "num_local_experts", "intermediate_size", NULL);
    m->experts.normalise = true;
}

static void configure_mixtral(struct scope *s, void *self)
{
    struct mixtral *m = self;
    m->transformer = transformer_configure(s, 0);
    m->transformer.window = config_optional(s, "sliding_window");
    configure_experts(s, m);
}

static void configure_minimax(struct scope *s, void *self)
{
    struct mixtral *m = self;
    size_t width = config_size(s, "head_dim", REQUIRED);
    m->transformer = transformer_configure(s, (double)config_size(s, "rotary_dim", width) / (double)width);
    m->transformer.attention.wide_norms = true;
    configure_experts(s, m);
    m->experts.scoring = SCORE_SIGMOID;
    m->experts.bias_name = "e_score_correction_bias";
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct mixtral *m = self;
    struct scope moe = enter(s, "block_sparse_moe");
    x = transformer_attend(s, &m->transformer, index, x);
    return yoke_add(x, mixture(&moe, &m->experts,
                               rms_norm(s, "post_attention_layernorm", x, m->transformer.decoder.epsilon)));
}

const struct family MIXTRAL = {
    sizeof(struct mixtral), MIXTRAL_DEFAULTS,  configure_mixtral, decoder_embed, layer,
    decoder_head,           .renames = RENAMES};
const struct family MINIMAX_M2 = {
    sizeof(struct mixtral), MINIMAX_DEFAULTS,  configure_minimax, decoder_embed, layer,
    decoder_head,           .renames = RENAMES};
