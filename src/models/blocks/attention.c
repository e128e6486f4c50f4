#include "models/blocks/attention.h"

#include <math.h>

struct attention_block attention_configure(const struct scope *s, const struct decoder *decoder)
{
    struct attention_block a = {.heads = config_size(s, "num_attention_heads", REQUIRED),
                                .epsilon = decoder->epsilon};
    a.n_kv_heads = config_optional(s, "num_key_value_heads");
    a.n_kv_heads = a.n_kv_heads ? a.n_kv_heads : a.heads;
    a.width = config_size(s, "head_dim", decoder->hidden / a.heads);
    a.scale = 1 / sqrtf((float)a.width);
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

yoke_array *index_keys(yoke_array *keys, size_t stride)
{
    return yoke_kv_write(keys, NULL, (struct kv_cache){.stride = stride});
}

static yoke_array *attend_to(const struct scope *s, const char *name, const struct attention_block *a,
                             size_t window, struct selection selection, yoke_array *x)
{
    struct scope in = enter(s, name);
    size_t own = a->heads * a->width * (1 + a->gated), shared = a->n_kv_heads * a->width;
    const struct linear_part parts[] = {{"q_proj", own}, {"k_proj", shared}, {"v_proj", shared}};
    yoke_array *qkv[COUNT_OF(parts)];
    linears(&in, a->fused ? "qkv_proj" : NULL, parts, COUNT_OF(parts), a->input_bias, x, qkv);
    yoke_array *q = qkv[0], *k = qkv[1], *v = qkv[2], *gate = NULL;
    if (a->wide_norms) {
        q = rms_norm(&in, "q_norm", q, a->epsilon);
        k = rms_norm(&in, "k_norm", k, a->epsilon);
    }
    q = split_heads(q, a->heads);
    k = split_heads(k, a->n_kv_heads);
    v = split_heads(v, a->n_kv_heads);
    if (a->gated) {
        gate = yoke_apply(OP_SIGMOID, yoke_slice(q, a->width, a->width));
        q = yoke_slice(q, 0, a->width);
    }
    if (a->head_norms) {
        q = rms_norm(&in, "q_norm", q, a->epsilon);
        k = rms_norm(&in, "k_norm", k, a->epsilon);
    }
    if (a->rope.cosines) {
        q = rope(&a->rope, q);
        k = rope(&a->rope, k);
    }
    if (a->rope.query_scales)
        q = yoke_multiply(q, a->rope.query_scales);
    yoke_array *sinks = a->sinks ? parameter(&in, "sinks", SHAPE(a->heads), 0) : NULL;
    yoke_array *cache = yoke_kv_write(k, v, (struct kv_cache){window, .stride = selection.indices != NULL});
    yoke_array *y = yoke_attend(q, cache, sinks, selection.indices,
                                (struct attention){a->scale, a->mask, .block = selection.block});
    y = gate ? yoke_multiply(y, gate) : y;
    return linear_biased(&in, "o_proj", yoke_flatten(y), width_of(x), a->output_bias);
}

yoke_array *attention(const struct scope *s, const char *name, const struct attention_block *a, size_t window,
                      yoke_array *x)
{
    return attend_to(s, name, a, window, (struct selection){0}, x);
}

yoke_array *sparse_attention(const struct scope *s, const char *name, const struct attention_block *a,
                             struct selection selection, yoke_array *x)
{
    return attend_to(s, name, a, 0, selection, x);
}
