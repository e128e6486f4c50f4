/* Phi-3 and Phi-4: Llama with fused projections, and often with partial RoPE. */
#include "models/blocks/decoder.h"

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 4096, "rms_norm_eps": 1e-05});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct transformer *m = self;
    *m = transformer_configure(s, 1);
    m->attention.fused = m->mlp.fused = true;
    m->window = config_optional(s, "sliding_window");
    if (m->window >= m->decoder.context) /* as in the models with LongRoPE */
        m->window = 0;
}

const struct family PHI3 = {
    sizeof(struct transformer), DEFAULTS, configure, decoder_embed, transformer_layer, decoder_head,
    .stop_tokens = {"<|end|>"}};
