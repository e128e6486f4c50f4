#include "models/blocks/decoder.h"

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct transformer *m = self;
    *m = transformer_configure(s, 0);
    m->attention.rope.adjacent = config_flag(s, "rope_traditional", false);
    m->window = config_has(s, "layer_types") ? config_optional(s, "sliding_window") : 0;
    m->mlp.bias = config_flag(s, "mlp_bias", false);
}

const struct family LLAMA = TRANSFORMER_FAMILY(DEFAULTS, configure);
