/* The operations that models are made of. */
#include <math.h>

#include "api/arrays.h"

/* A reshape between a fixed shape and one of tokens, in sequences of that length. */
static yoke_array *recast(yoke_array *x, struct shape shape, size_t length)
{
    return graph_record(
        x->graph, &(yoke_array){.operation = OP_RESHAPE, .shape = shape, .inputs = {x}, .length = length});
}

/* [sequences, tokens, ...] to [DIM_TOKENS, ...]. */
static yoke_array *as_tokens(yoke_array *x)
{
    struct shape shape = {x->shape.axes - 1, {DIM_TOKENS}};
    memcpy(shape.sizes + 1, x->shape.sizes + 2, (x->shape.axes - 2) * sizeof *shape.sizes);
    return recast(x, shape, x->shape.sizes[1]);
}

static yoke_array *as_sequences(yoke_array *y, const yoke_array *like)
{
    const size_t *sizes = like->shape.sizes;
    return array_result(recast(y, SHAPE(sizes[0], sizes[1], y->shape.sizes[1], y->shape.sizes[2]), sizes[1]));
}

/* Whether the first so many axes agree, and it has `axes` in all. */
static bool starts_alike(const yoke_array *x, const yoke_array *like, size_t alike, size_t axes)
{
    return x->shape.axes == axes &&
           memcmp(x->shape.sizes, like->shape.sizes, alike * sizeof *x->shape.sizes) == 0;
}

yoke_array *yoke_array_softmax(yoke_array *x)
{
    return x ? array_result(yoke_softmax(x)) : NULL;
}

/* The weight is a product of its own, which gives it a gradient. */
yoke_array *yoke_array_rms_norm(yoke_array *x, yoke_array *norm_weight, float epsilon)
{
    if (!GIVEN(x, norm_weight ? norm_weight : x))
        return NULL;
    if (norm_weight && !shape_equal(&norm_weight->shape, &SHAPE(shape_back(&x->shape, 1))))
        return array_refuse("rms_norm", x, norm_weight);
    x = yoke_rms_norm(x, NULL, epsilon);
    return array_result(norm_weight ? yoke_multiply(x, norm_weight) : x);
}

yoke_array *yoke_array_rope(yoke_array *x, float base)
{
    if (!x)
        return NULL;
    size_t pairs = shape_back(&x->shape, 1) / 2;
    if (x->shape.axes != 4 || shape_back(&x->shape, 1) % 2)
        return array_refuse("rope", x, NULL);
    float *rates;
    yoke_array *angles = array_variable(x->graph, SHAPE(pairs), &rates);
    for (size_t i = 0; rates && i < pairs; i++)
        rates[i] = (float)pow(base, -(double)i / (double)pairs);
    angles = yoke_multiply(yoke_positions(x->graph), angles);
    return as_sequences(
        yoke_rope(as_tokens(x), yoke_apply(OP_COS, angles), yoke_apply(OP_SIN, angles), false), x);
}

yoke_array *yoke_array_attention(yoke_array *q, yoke_array *k, yoke_array *v, float scale, size_t window)
{
    if (!GIVEN(q, k, v))
        return NULL;
    if (q->shape.axes != 4 || !starts_alike(k, q, 2, 4) || q->shape.sizes[3] != k->shape.sizes[3] ||
        q->shape.sizes[2] % k->shape.sizes[2])
        return array_refuse("attention", q, k);
    if (!starts_alike(v, k, 3, 4))
        return array_refuse("attention", k, v);
    return as_sequences(
        yoke_attention(as_tokens(q), as_tokens(k), as_tokens(v), scale, (struct kv_cache){.window = window}),
        q);
}

yoke_array *yoke_array_delta_rule(yoke_array *q, yoke_array *k, yoke_array *v, yoke_array *decay,
                                  yoke_array *beta)
{
    if (!GIVEN(q, k, v, decay, beta))
        return NULL;
    if (q->shape.axes != 4 || !starts_alike(k, q, 4, 4))
        return array_refuse("delta_rule", q, k);
    if (!starts_alike(v, q, 2, 4) || v->shape.sizes[2] % q->shape.sizes[2])
        return array_refuse("delta_rule", q, v);
    if (!starts_alike(decay, v, 3, 3) || !starts_alike(beta, v, 3, 3))
        return array_refuse("delta_rule", v, starts_alike(decay, v, 3, 3) ? beta : decay);
    return as_sequences(
        yoke_delta_rule(as_tokens(q), as_tokens(k), as_tokens(v), as_tokens(decay), as_tokens(beta)), q);
}

/* Tap by tap, since the graph's own convolution has no gradient for its filter. */
yoke_array *yoke_array_convolve(yoke_array *x, yoke_array *filter)
{
    if (!GIVEN(x, filter))
        return NULL;
    const size_t *sizes = x->shape.sizes, taps = shape_back(&filter->shape, 1);
    if (x->shape.axes != 3 || !shape_equal(&filter->shape, &SHAPE(sizes[2], taps)))
        return array_refuse("convolve", x, filter);
    yoke_array *before = graph_record(
        x->graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(sizes[0], taps, sizes[2])});
    yoke_array *padded = array_append(before, x, 1), *sum = NULL;
    for (size_t tap = 0; tap < taps; tap++) {
        yoke_array *term = yoke_multiply(array_narrow(padded, 1, 1 + tap, sizes[1]),
                                         yoke_reshape(yoke_slice(filter, tap, 1), SHAPE(sizes[2])));
        sum = sum ? yoke_add(sum, term) : term;
    }
    return array_result(sum);
}

const yoke_matrix *yoke_array_quantize(yoke_array *weights, const char *format)
{
    struct format parsed;
    if (!weights || !format_parse(format ? format : "", &parsed))
        return NULL;
    const size_t *sizes = weights->shape.sizes;
    if (weights->shape.axes != 2 || sizes[1] % parsed.group) {
        error_set("quantize cannot take %s; %s needs rows of a multiple of %zu",
                  shape_text(&weights->shape).text, format, parsed.group);
        return NULL;
    }
    parsed.scale = parsed.code == CODE_UNSIGNED ? DTYPE_BF16 : parsed.scale;
    struct parameter source = {.values = (float *)yoke_array_values(weights)};
    yoke_matrix *matrix = source.values ? arena_allocate(&weights->graph->arena, 1, sizeof *matrix) : NULL;
    if (!matrix)
        return NULL;
    *matrix =
        (yoke_matrix){{"the matrix", 0, sizes[0], sizes[1], parsed, .parameter = &source}, weights->graph};
    const yoke_array *user = &(yoke_array){.operation = OP_MATMUL, .weight = &matrix->weight};
    bool ok = device_load(weights->graph->owner->device, &(struct subgraph){NULL, user, &user, 1});
    matrix->weight.parameter = NULL;
    return ok ? matrix : NULL;
}

yoke_array *yoke_array_linear(yoke_array *x, const yoke_matrix *matrix)
{
    if (!x || !matrix)
        return NULL;
    const struct weight *weight = &matrix->weight;
    if (matrix->graph != x->graph)
        return array_result(graph_refuse(x->graph, "the matrix is of another graph"));
    if (shape_back(&x->shape, 1) != weight->columns)
        return array_refuse("linear", x, &(yoke_array){.shape = SHAPE(weight->rows, weight->columns)});
    struct shape shape = x->shape;
    size_t rows = shape_items(&shape) / weight->columns;
    shape.sizes[shape.axes - 1] = weight->rows;
    return array_result(
        recast(yoke_matmul(recast(x, SHAPE(DIM_TOKENS, weight->columns), rows), weight), shape, rows));
}
