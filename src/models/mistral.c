/* Mistral, and Ministral 3, which is the text model of Mistral Medium 3.5. */
#include "models/blocks/decoder.h"

// clang-format off
static const char MISTRAL_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096});
static const char MINISTRAL3_DEFAULTS[] = JSON_TEXT({
    "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 262144, "rms_norm_eps": 1e-05,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                        "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}});
// clang-format on

static void configure_mistral(struct scope *s, void *self)
{
    struct transformer *m = self;
    *m = transformer_configure(s, 0);
    m->attention.rope.adjacent = config_flag(s, "rope_traditional", false);
    m->window = config_optional(s, "sliding_window");
    m->mlp.bias = config_flag(s, "mlp_bias", false);
}

static void configure_ministral3(struct scope *s, void *self)
{
    struct transformer *m = self;
    *m = transformer_configure(s, 0);
    m->window = config_optional(s, "sliding_window");
    /* The small Ministrals rightly have mscale_all_dim 1, and they scale their queries instead. */
    if (m->attention.rope.all_dim_scale != 1 && !m->attention.rope.query_scales)
        *s->warning =
            "config.json has a non-zero mscale_all_dim. The first upload of Mistral Medium 3.5 had that by "
            "mistake, and it ruins long answers; for that model, set it to 0";
}

const struct family MISTRAL = TRANSFORMER_FAMILY(MISTRAL_DEFAULTS, configure_mistral);
const struct family MINISTRAL3 = TRANSFORMER_FAMILY(MINISTRAL3_DEFAULTS, configure_ministral3);
