#include "models/blocks/delta_net.h"

#include <math.h>

enum { MOST_TILES = 64 };

struct delta_net_block delta_net_configure(const struct scope *s, float epsilon)
{
    struct delta_net_block d = {.epsilon = epsilon};
    d.key_heads = config_size(s, "linear_num_key_heads", 16);
    d.key_dim = config_size(s, "linear_key_head_dim", 128);
    d.value_heads = config_size(s, "linear_num_value_heads", 32);
    d.value_dim = config_size(s, "linear_value_head_dim", 128);
    d.taps = config_size(s, "linear_conv_kernel_dim", 4);
    d.sigmoid_gate = config_word(s, "output_gate_type", "swish|silu|sigmoid") == 2;
    d.tiled = config_flag(s, "linear_value_heads_tiled", false) && d.value_heads > d.key_heads;
    config_require(s, !d.tiled || d.value_heads / d.key_heads <= MOST_TILES,
                   "a key head may have %d tiled value heads", MOST_TILES);
    config_require(s, !d.tiled || !s->adapter,
                   "its value heads are in another order than an adapter's, so it takes none");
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

yoke_array *short_conv(yoke_array *x, yoke_array *filter, size_t first_row)
{
    size_t taps = width_of(filter), items = shape_items(&filter->shape);
    if (items > width_of(x) * taps)
        filter =
            yoke_reshape(yoke_slice(yoke_reshape(filter, SHAPE(items)), first_row * taps, width_of(x) * taps),
                         SHAPE(width_of(x), taps));
    return yoke_apply(OP_SILU, yoke_convolve(x, filter));
}

/* Tiled value heads each get a copy of their key head. */
static yoke_array *key_heads_of(const struct delta_net_block *d, yoke_array *x)
{
    size_t heads = d->key_heads;
    yoke_array *all = x;
    for (; d->tiled && heads < d->value_heads && !graph_failed(x->graph); heads += d->key_heads)
        all = yoke_join(all, x);
    return split_heads(all, heads);
}

yoke_array *delta_attention(const struct delta_net_block *d, yoke_array *const qkv[3], yoke_array *log_decay,
                            yoke_array *beta_logits)
{
    yoke_array *q = with_length(key_heads_of(d, qkv[0]), 1 / sqrtf((float)d->key_dim));
    yoke_array *k = with_length(key_heads_of(d, qkv[1]), 1);
    yoke_array *v = split_heads(qkv[2], d->value_heads), *decay = yoke_apply(OP_EXP, log_decay);
    return yoke_delta_rule(q, k, v, decay, yoke_apply(OP_SIGMOID, beta_logits));
}

struct delta_net_inputs {
    yoke_array *qkv[3], *z, *a, *b;
};

/* Each key head has its value heads' b and then their a. */
static void project_ba(const struct scope *s, const struct delta_net_block *d, yoke_array *x,
                       struct delta_net_inputs *in)
{
    size_t group = d->value_heads / d->key_heads;
    yoke_array *ba = split_heads(linear(s, "in_proj_ba", x, 2 * d->value_heads), d->key_heads);
    in->b = yoke_flatten(yoke_slice(ba, 0, group));
    in->a = yoke_flatten(yoke_slice(ba, group, group));
}

static struct delta_net_inputs project_apart(const struct scope *s, const struct delta_net_block *d,
                                             yoke_array *x)
{
    size_t keys = d->key_heads * d->key_dim, values = d->value_heads * d->value_dim;
    struct delta_net_inputs in;
    yoke_array *qkv = linear(s, "in_proj_qkv", x, 2 * keys + values);
    in.z = linear(s, "in_proj_z", x, values);
    if (d->interleaved) {
        project_ba(s, d, x, &in);
    } else {
        in.a = linear(s, "in_proj_a", x, d->value_heads);
        in.b = linear(s, "in_proj_b", x, d->value_heads);
    }
    qkv = short_conv(qkv, parameter(s, "conv1d.weight", SHAPE(2 * keys + values, d->taps), 0.25f), 0);
    for (size_t i = 0; i < 3; i++)
        in.qkv[i] = yoke_slice(qkv, i * keys, i < 2 ? keys : values);
    return in;
}

static struct delta_net_inputs project_interleaved(const struct scope *s, const struct delta_net_block *d,
                                                   yoke_array *x)
{
    size_t values = d->value_heads / d->key_heads * d->value_dim,
           channels = d->key_heads * (2 * d->key_dim + values);
    struct delta_net_inputs in;
    yoke_array *qkvz =
        split_heads(linear(s, "in_proj_qkvz", x, channels + d->key_heads * values), d->key_heads);
    project_ba(s, d, x, &in);
    yoke_array *filter = parameter(s, "conv1d.weight", SHAPE(channels, d->taps), 0.25f);
    for (size_t i = 0; i < 3; i++)
        in.qkv[i] = short_conv(yoke_flatten(yoke_slice(qkvz, i * d->key_dim, i < 2 ? d->key_dim : values)),
                               filter, i * d->key_heads * d->key_dim);
    in.z = yoke_flatten(yoke_slice(qkvz, 2 * d->key_dim + values, values));
    return in;
}

yoke_array *delta_net(const struct scope *s, const char *name, const struct delta_net_block *d, yoke_array *x)
{
    struct scope own = enter(s, name);
    own.norm_offset = 0;
    struct delta_net_inputs in =
        (d->interleaved && !has(&own, "in_proj_qkv") ? project_interleaved : project_apart)(&own, d, x);
    yoke_array *rate =
        yoke_scale(yoke_apply(OP_EXP, parameter(&own, "A_log", SHAPE(d->value_heads), -2)), -1);
    yoke_array *time =
        yoke_apply(OP_SOFTPLUS, yoke_add(in.a, parameter(&own, "dt_bias", SHAPE(d->value_heads), 0)));
    yoke_array *y = delta_attention(d, in.qkv, yoke_multiply(time, rate), in.b);
    y = yoke_flatten(rms_norm(&own, "norm", y, d->epsilon));
    y = d->sigmoid_gate ? yoke_multiply(yoke_apply(OP_SIGMOID, in.z), y) : yoke_swiglu(in.z, y);
    return linear(&own, "out_proj", y, width_of(x));
}
