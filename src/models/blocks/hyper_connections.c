#include "models/blocks/hyper_connections.h"

enum { MOST_ITERATIONS = 1000 };

struct hyper_connections hyper_connections_configure(const struct scope *s, const struct decoder *decoder)
{
    struct hyper_connections h = {.norm_epsilon = decoder->epsilon};
    h.sinkhorn.size = config_size(s, "hc_mult", 4);
    h.sinkhorn.iterations = config_size(s, "hc_sinkhorn_iters", 20);
    h.sinkhorn.epsilon = (float)config_positive(s, "hc_eps", 1e-6);
    config_require(s, h.sinkhorn.size <= MOST_SINKHORN_SIZE && h.sinkhorn.iterations <= MOST_ITERATIONS,
                   "the limits for hc_mult and hc_sinkhorn_iters are %d and %d", MOST_SINKHORN_SIZE,
                   MOST_ITERATIONS);
    return h;
}

/* One matrix gives the logits of all of a sublayer's weights. Each kind has its own scale. */
struct stream_logits {
    yoke_array *products, *bases, *scales;
};

static struct stream_logits project(const struct scope *s, const char *prefix,
                                    const struct hyper_connections *h, yoke_array *streams, size_t width,
                                    size_t kinds)
{
    struct scope in = enter(s, prefix);
    in.path[strlen(in.path) - 1] = '\0';
    yoke_array *bases = parameter(&in, "base", SHAPE(width), 0),
               *scales = parameter(&in, "scale", SHAPE(kinds), 1);
    return (struct stream_logits){
        linear_exact(&in, "fn", yoke_rms_norm(streams, NULL, h->norm_epsilon), width), bases, scales};
}

static yoke_array *logits_of(const struct stream_logits *all, size_t kind, size_t first, size_t count)
{
    yoke_array *scale = yoke_slice(all->scales, kind, 1), *bases = yoke_slice(all->bases, first, count);
    return yoke_add(yoke_multiply(yoke_slice(all->products, first, count), scale), bases);
}

static yoke_array *pre_weights(const struct hyper_connections *h, const struct stream_logits *all)
{
    return yoke_shift(yoke_apply(OP_SIGMOID, logits_of(all, 0, 0, h->sinkhorn.size)), h->sinkhorn.epsilon);
}

struct stream_weights weigh_streams(const struct scope *s, const char *prefix,
                                    const struct hyper_connections *h, yoke_array *streams)
{
    size_t n = h->sinkhorn.size;
    struct stream_logits all = project(s, prefix, h, streams, (2 + n) * n, 3);
    struct stream_weights weights = {.pre = pre_weights(h, &all)};
    weights.post = yoke_scale(yoke_apply(OP_SIGMOID, logits_of(&all, 1, n, n)), 2);
    yoke_array *rows = yoke_flatten(yoke_softmax(split_heads(logits_of(&all, 2, 2 * n, n * n), n)));
    weights.mix = yoke_sinkhorn(yoke_shift(rows, h->sinkhorn.epsilon), h->sinkhorn);
    return weights;
}

yoke_array *weigh_head_streams(const struct scope *s, const char *prefix, const struct hyper_connections *h,
                               yoke_array *streams)
{
    struct stream_logits all = project(s, prefix, h, streams, h->sinkhorn.size, 1);
    return pre_weights(h, &all);
}

yoke_array *repeat_streams(yoke_array *x, size_t count)
{
    yoke_array *streams = x;
    for (size_t i = 1; i < count; i++)
        streams = yoke_join(streams, x);
    return streams;
}

yoke_array *read_streams(yoke_array *streams, yoke_array *weights)
{
    size_t n = width_of(weights);
    yoke_array *each = split_heads(weights, n);
    return yoke_flatten(yoke_sum(yoke_multiply(split_heads(streams, n), each), 2));
}

yoke_array *mean_of_streams(yoke_array *streams, size_t count)
{
    return yoke_scale(yoke_flatten(yoke_sum(split_heads(streams, count), 2)), 1 / (float)count);
}

yoke_array *spread_to_streams(yoke_array *y, yoke_array *weights)
{
    yoke_array *each = split_heads(weights, width_of(weights));
    return yoke_flatten(yoke_multiply(split_heads(y, 1), each));
}

yoke_array *write_streams(yoke_array *streams, const struct stream_weights *weights, yoke_array *y)
{
    size_t n = width_of(weights->post);
    yoke_array *from = yoke_reshape(streams, SHAPE(DIM_TOKENS, n, 1, width_of(y)));
    yoke_array *mixed =
        yoke_sum(yoke_multiply(from, yoke_reshape(weights->mix, SHAPE(DIM_TOKENS, n, n, 1))), 3);
    mixed = yoke_flatten(mixed);
    return yoke_add(mixed, spread_to_streams(y, weights->post));
}

yoke_array *project_mtp_streams(const struct scope *s, const char *next_name, yoke_array *next,
                                const char *state_name, yoke_array *state)
{
    size_t hidden = width_of(next), count = shape_back(&state->shape, 2);
    if (has(s, "eh_proj"))
        return yoke_flatten(
            linear(s, "eh_proj", yoke_join(split_heads(repeat_streams(next, count), count), state), hidden));
    next = linear(s, next_name, next, hidden);
    state = linear(s, state_name, state, hidden);
    return yoke_flatten(yoke_add(state, split_heads(next, 1)));
}
