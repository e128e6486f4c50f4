#include "models/blocks/attention.h"

#include <math.h>

struct attention_block attention_configure(const struct scope *s, const struct decoder *decoder)
{
    struct attention_block a = {.heads = config_size(s, "num_attention_heads", REQUIRED),
                                .epsilon = decoder->epsilon};
    a.n_kv_heads = config_optional(s, "num_key_value_heads");
    a.n_kv_heads = a.n_kv_heads ? a.n_kv_heads : a.heads;
    a.width = config_size(s, "head_dim", decoder->hidden / a.heads);
    a.input_bias = a.output_bias = config_flag(s, "attention_bias", false);
    config_require(s, a.heads % a.n_kv_heads == 0,
                   "num_attention_heads (%zu) is not a multiple of num_key_value_heads (%zu)", a.heads,
                   a.n_kv_heads);
    return a;
}

size_t layer_window(const struct scope *s, size_t layer, size_t window, bool slides)
{
    slides = config_layer_word(s, "layer_types", layer, "full_attention|sliding_attention", slides);
    config_require(s, !slides || window, "layer %zu has sliding_attention, but no sliding_window is in use",
                   layer);
    return slides ? window : 0;
}

yoke_array *attend(yoke_array *q, yoke_array *k, yoke_array *v, size_t window)
{
    return yoke_attention(q, k, v, 1 / sqrtf((float)width_of(q)), (struct kv_cache){.window = window});
}

yoke_array *attention(const struct scope *s, const char *name, const struct attention_block *a, size_t window,
                      yoke_array *x)
{
    struct scope in = enter(s, name);
    size_t shared = a->n_kv_heads * a->width;
    yoke_array *q = linear_biased(&in, "q_proj", x, a->heads * a->width * (1 + a->gated), a->input_bias);
    yoke_array *k = split_heads(linear_biased(&in, "k_proj", x, shared, a->input_bias), a->n_kv_heads);
    yoke_array *v = split_heads(linear_biased(&in, "v_proj", x, shared, a->input_bias), a->n_kv_heads);
    yoke_array *gate = NULL;
    q = split_heads(q, a->heads);
    if (a->gated) {
        gate = yoke_apply(OP_SIGMOID, yoke_slice(q, a->width, a->width));
        q = yoke_slice(q, 0, a->width);
    }
    if (a->head_norms) {
        q = rms_norm(&in, "q_norm", q, a->epsilon);
        k = rms_norm(&in, "k_norm", k, a->epsilon);
    }
    q = rope(&a->rope, q);
    k = rope(&a->rope, k);
    if (a->rope.query_scales)
        q = yoke_multiply(q, a->rope.query_scales);
    yoke_array *y = attend(q, k, v, window);
    y = gate ? yoke_multiply(y, gate) : y;
    return linear_biased(&in, "o_proj", yoke_flatten(y), width_of(x), a->output_bias);
}
