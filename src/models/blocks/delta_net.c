#include "models/blocks/delta_net.h"

#include <math.h>

struct delta_net_block delta_net_configure(const struct scope *s, float epsilon)
{
    struct delta_net_block d = {.epsilon = epsilon};
    d.key_heads = config_size(s, "linear_num_key_heads", 16);
    d.key_dim = config_size(s, "linear_key_head_dim", 128);
    d.value_heads = config_size(s, "linear_num_value_heads", 32);
    d.value_dim = config_size(s, "linear_value_head_dim", 128);
    d.taps = config_size(s, "linear_conv_kernel_dim", 4);
    config_word(s, "output_gate_type", "swish|silu");
    config_require(s, d.value_heads % d.key_heads == 0,
                   "linear_num_value_heads (%zu) is not a multiple of linear_num_key_heads (%zu)",
                   d.value_heads, d.key_heads);
    return d;
}

/* Each head scaled to this length, with an epsilon of 1e-6 on its sum of squares. */
static yoke_array *with_length(yoke_array *x, float length)
{
    float width = (float)width_of(x);
    return yoke_scale(yoke_rms_norm(x, NULL, 1e-6f / width), length / sqrtf(width));
}

yoke_array *delta_net(const struct scope *s, const char *name, const struct delta_net_block *d, yoke_array *x)
{
    struct scope in = enter(s, name);
    in.norm_offset = 0;
    size_t keys = d->key_heads * d->key_dim, values = d->value_heads * d->value_dim;
    yoke_array *qkv = linear(&in, "in_proj_qkv", x, 2 * keys + values);
    yoke_array *z = linear(&in, "in_proj_z", x, values);
    yoke_array *a = linear(&in, "in_proj_a", x, d->value_heads);
    yoke_array *b = linear(&in, "in_proj_b", x, d->value_heads);

    yoke_array *filter = parameter(&in, "conv1d.weight", SHAPE(2 * keys + values, d->taps), 0.25f);
    qkv = yoke_apply(OP_SILU, yoke_convolve(qkv, filter));
    yoke_array *q =
        with_length(split_heads(yoke_slice(qkv, 0, keys), d->key_heads), 1 / sqrtf((float)d->key_dim));
    yoke_array *k = with_length(split_heads(yoke_slice(qkv, keys, keys), d->key_heads), 1);
    yoke_array *v = split_heads(yoke_slice(qkv, 2 * keys, values), d->value_heads);

    yoke_array *rate = yoke_scale(yoke_apply(OP_EXP, parameter(&in, "A_log", SHAPE(d->value_heads), -2)), -1);
    yoke_array *time =
        yoke_apply(OP_SOFTPLUS, yoke_add(a, parameter(&in, "dt_bias", SHAPE(d->value_heads), 0)));
    yoke_array *decay = yoke_apply(OP_EXP, yoke_multiply(time, rate));
    yoke_array *y = yoke_delta_rule(q, k, v, decay, yoke_apply(OP_SIGMOID, b));

    y = yoke_swiglu(z, yoke_flatten(rms_norm(&in, "norm", y, d->epsilon)));
    return linear(&in, "out_proj", y, width_of(x));
}
