/* Muse Glimmer: a dense model with Muse Spark's pattern of windows, and norms on both sides of each sublayer.
 */
#include "base/json.h"
#include "models/blocks/decoder.h"

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
    "num_attention_heads": 32, "max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128,
    "rms_norm_eps": 1e-05, "sliding_window": 2048});
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct transformer *m = self;
    s->norm_offset = 1;
    *m = transformer_configure(s, 0);
    m->window = config_optional(s, "sliding_window");
    config_word(s, "hidden_activation", "silu|swish");
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct transformer *m = self;
    return yoke_rms_norm(decoder_embed(s, &m->decoder), NULL, m->decoder.epsilon);
}

static yoke_array *gated_attention(const struct scope *s, const struct transformer *m, size_t index,
                                   yoke_array *x)
{
    const struct attention_block *a = &m->attention;
    struct scope in = enter(s, "self_attn");
    size_t own = a->heads * a->width, shared = a->n_kv_heads * a->width;
    yoke_array *q = split_heads(linear_biased(&in, "q_proj", x, own, a->input_bias), a->heads);
    yoke_array *k = split_heads(linear_biased(&in, "k_proj", x, shared, a->input_bias), a->n_kv_heads);
    yoke_array *v = split_heads(linear_biased(&in, "v_proj", x, shared, a->input_bias), a->n_kv_heads);
    yoke_array *gate = yoke_apply(OP_SIGMOID, linear(&in, "gate_proj", x, own));
    q = yoke_scale(yoke_rms_norm(q, NULL, a->epsilon), (float)config_positive(s, "qk_scale_factor", 3.87));
    k = yoke_rms_norm(k, NULL, a->epsilon);
    bool local = (s->layers - 1 - index) % 4 != 0;
    const json_t *theta = config_entry(s, "layer_rope_theta", index);
    if (theta ? json_number_value(theta) != 0 : local) {
        q = rope(&a->rope, q);
        k = rope(&a->rope, k);
    }
    yoke_array *y = yoke_flatten(attend(q, k, v, layer_window(s, index, m->window, local)));
    return linear_biased(&in, "o_proj", yoke_multiply(y, gate), width_of(x), a->output_bias);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct transformer *m = self;
    float epsilon = m->decoder.epsilon, post_epsilon = (float)config_positive(s, "post_norm_eps", 1e-8);
    yoke_array *y = gated_attention(s, m, index, rms_norm(s, "input_layernorm", x, epsilon));
    x = yoke_add(x, rms_norm(s, "post_attention_layernorm", y, post_epsilon));
    y = gated_mlp(s, "mlp", &m->mlp, rms_norm(s, "pre_feedforward_layernorm", x, epsilon));
    return yoke_add(x, rms_norm(s, "post_feedforward_layernorm", y, post_epsilon));
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    struct scope plain = *s;
    plain.norm_offset = 0;
    float multiplier = (float)config_positive(s, "output_multiplier", 0.19611613513818404);
    return soft_cap(decoder_head(&plain, self, x), multiplier,
                    (float)config_positive(s, "final_logit_softcapping", 20));
}

const struct family MUSE_GLIMMER = {sizeof(struct transformer), DEFAULTS, configure, embed, layer, head,
                                    .stop_tokens = {"<|eot|>"}};
