/* Lowers the operations that carry a state from token to token, sequence group by sequence group. */
#include <math.h>

#include "device/ggml/lowering.h"

/* One sequence group's part of an operation. */
struct recurrent_chunk {
    tensor *inputs[MOST_INPUTS]; /* (width, heads, tokens, sequences) */
    tensor *state;               /* (all of it, sequences), before and then after */
};

static tensor *convolve(struct graph_lowering *l, const yoke_array *array, struct recurrent_chunk *turn)
{
    size_t channels = input_width(array, 0), taps = input_width(array, 1),
           length = (size_t)turn->inputs[0]->ne[2];
    tensor *x = swapped(l, reshaped(l, turn->inputs[0], channels, length, 0, 1), 0);
    tensor *all = ggml.concat(l->context, reshaped(l, turn->state, taps, channels, 0, 1), x, 0);
    turn->state = reshaped(l, narrowed(l, all, 0, length, taps), taps * channels, 0, 1, 1);
    return ggml.ssm_conv(l->context, narrowed(l, all, 0, 1, taps - 1 + length), lower(l, array->inputs[1]));
}

/* ggml's result has the tokens' lines, and then the states. */
static tensor *apply_delta_rule(struct graph_lowering *l, struct recurrent_chunk *turn)
{
    tensor *const *in = turn->inputs;
    size_t side = (size_t)in[2]->ne[0], heads = (size_t)in[2]->ne[1], count = (size_t)in[2]->ne[3];
    size_t rows = (size_t)in[2]->ne[2] * count;
#if YOKE_GGML_MAJOR > 0 || YOKE_GGML_MINOR >= 15
    tensor *both = ggml.gated_delta_net(l->context, in[0], in[1], in[2], in[3], in[4],
                                        reshaped(l, turn->state, side, side, heads, count), 1);
#else
    tensor *both = ggml.gated_delta_net(l->context, in[0], in[1], in[2], in[3], in[4],
                                        reshaped(l, turn->state, 0, 1, count, 1));
#endif
    turn->state = reshaped(l, viewed(l, both, 1, rows, side * count), side * side * heads, count, 1, 1);
    return viewed(l, both, 1, 0, rows);
}

/* ggml gives value head h the key head h % key heads, and the models h / (heads / key heads). */
static tensor *for_each_head(struct graph_lowering *l, tensor *x, size_t heads)
{
    int64_t times = (int64_t)heads / x->ne[1];
    if (times == 1)
        return x;
    tensor *apart = reshaped(l, x, (size_t)x->ne[0], 1, (size_t)x->ne[1], 0);
    return reshaped(l, ggml.repeat_4d(l->context, apart, x->ne[0], times, x->ne[1], x->ne[2]),
                    (size_t)x->ne[0], heads, 0, 1);
}

/* As (width, heads, tokens). ggml takes the decay's logarithm, and divides its result by the root of the
 * width. */
static void delta_inputs(struct graph_lowering *l, const struct layer_cache *bin, tensor **inputs)
{
    yoke_array *const *given = bin->array->inputs;
    size_t side = bin->form.value_dim, heads = bin->form.heads;
    for (size_t i = 0; i < 3; i++) {
        tensor *x = lower(l, given[i]);
        inputs[i] = for_each_head(l, padded(l, i == 0 ? scaled(l, x, sqrtf((float)side)) : x, side), heads);
    }
    tensor *logarithm = given[3]->operation == OP_EXP ? lower(l, given[3]->inputs[0])
                                                      : ggml.log(l->context, lower(l, given[3]));
    inputs[3] = reshaped(l, logarithm, 1, heads, 0, 1);
    inputs[4] = reshaped(l, lower(l, given[4]), 1, heads, 0, 1);
}

tensor *lower_recurrent(struct graph_lowering *l, const yoke_array *array)
{
    const struct layer_cache *bin = cache_bin(l->cache, array);
    bool convolves = array->operation == OP_CAUSAL_CONV1D;
    size_t width = convolves ? 1 : bin->form.value_dim, heads = bin->form.heads;
    tensor *inputs[MOST_INPUTS] = {0}, *table = bin->tables[0], *all = NULL;
    if (convolves)
        inputs[0] = reshaped(l, lower(l, array->inputs[0]), heads, 1, 0, 1);
    else
        delta_inputs(l, bin, inputs);
    for (size_t i = 0, row = 0; i < l->graph_key->seq_group_count; i++) {
        const struct seq_group *seq_group = &l->graph_key->seq_groups[i];
        size_t rows = seq_group->length * seq_group->count;
        struct recurrent_chunk turn = {
            .state = ggml.get_rows(l->context, table,
                                   graph_input_of(l, GRAPH_INPUT_FROM, i, seq_group->count, 1))};
        for (size_t j = 0; j < (convolves ? 1 : DELTA_RULE_INPUTS); j++)
            turn.inputs[j] = reshaped(l, narrowed(l, inputs[j], 2, row, rows), (size_t)inputs[j]->ne[0],
                                      (size_t)inputs[j]->ne[1], seq_group->length, seq_group->count);
        tensor *y = reshaped(l, convolves ? convolve(l, array, &turn) : apply_delta_rule(l, &turn),
                             width * heads, rows, 1, 1);
        table = ggml.set_rows(l->context, table, turn.state,
                              graph_input_of(l, GRAPH_INPUT_TO, i, seq_group->count, 1));
        if (seq_group->snapshots)
            table = ggml.set_rows(l->context, table, turn.state,
                                  graph_input_of(l, GRAPH_INPUT_SNAPSHOTS, i, seq_group->count, 1));
        all = all ? ggml.concat(l->context, all, y, 1) : y;
        row += rows;
    }
    add_root(l, table);
    return convolves ? all : narrowed(l, reshaped(l, all, width, heads, 0, 1), 0, 0, input_width(array, 2));
}
