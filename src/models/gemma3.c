/* Gemma 3: norms on both sides of each sublayer, and five sliding layers to a full one, each with its own
 * RoPE. */
#include <math.h>

#include "models/blocks/decoder.h"

struct gemma3 {
    struct decoder decoder;
    struct attention_block full, sliding;
    struct mlp_block mlp;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256,
    "sliding_window": 4096, "query_pre_attn_scalar": 256, "rope_theta": 1000000,
    "rope_local_base_freq": 10000, "tie_word_embeddings": true});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct gemma3 *m = self;
    s->norm_offset = 1;
    m->decoder = decoder_configure(s);
    config_word(s, "hidden_activation", "gelu_pytorch_tanh");
    config_require(s, !config_flag(s, "use_bidirectional_attention", false),
                   "use_bidirectional_attention is not supported");
    m->full = attention_configure(s, &m->decoder);
    m->full.head_norms = true;
    m->full.scale = 1 / sqrtf((float)config_positive(s, "query_pre_attn_scalar", REQUIRED));
    m->sliding = m->full;
    m->full.rope =
        rope_configure_variant(s, &m->decoder, m->full.width, 0,
                               &(struct rope_variant){"full_attention", .theta_key = "rope_theta"});
    m->sliding.rope = rope_configure_variant(
        s, &m->decoder, m->full.width, 0,
        &(struct rope_variant){"sliding_attention", "rope_local_base_freq", .unscaled = true});
    m->mlp = (struct mlp_block){config_size(s, "intermediate_size", REQUIRED), .activation.kind = GEGLU};
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct gemma3 *m = self;
    m->decoder.embedding_scale = sqrtf((float)m->decoder.hidden);
    return yoke_scale(decoder_embed(s, &m->decoder), m->decoder.embedding_scale);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct gemma3 *m = self;
    float epsilon = m->decoder.epsilon;
    size_t window = layer_window(s, index, config_optional(s, "sliding_window"),
                                 (index + 1) % config_size(s, "sliding_window_pattern", 6));
    yoke_array *y = attention(s, "self_attn", window ? &m->sliding : &m->full, window,
                              rms_norm(s, "input_layernorm", x, epsilon));
    x = yoke_add(x, rms_norm(s, "post_attention_layernorm", y, epsilon));
    y = gated_mlp(s, "mlp", &m->mlp, rms_norm(s, "pre_feedforward_layernorm", x, epsilon));
    return yoke_add(x, rms_norm(s, "post_feedforward_layernorm", y, epsilon));
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    return soft_cap(decoder_head(s, self, x), 1, (float)config_real(s, "final_logit_softcapping", 0));
}

const struct family GEMMA3 = {sizeof(struct gemma3),           DEFAULTS, configure, embed, layer, head,
                              .stop_tokens = {"<end_of_turn>"}};
