/* Lowers the operations that carry a state of fixed size from token to token. */
#include "device/gpu/embedded.h"
#include "device/gpu/lowering.h"

enum { THREADS = 4 * WARP_LANES, CHANNEL_LANES = 4 };

static size_t configure_channels(const struct lowering *l, const struct gpu_node *node,
                                 const struct step_shape *shape, struct gpu_launch *launch)
{
    size_t channels = node->array->shape.sizes[1];
    launch->grid[0] = divide_up(channels, THREADS);
    launch->grid[1] = shape->rows;
    launch->grid[2] = 1;
    SET_ARGUMENTS(launch, struct recurrent_arguments, l->footprint.slot / CACHE_UNIT, .channels = channels);
    return 0;
}

static size_t configure_delta_rule(const struct lowering *l, const struct gpu_node *node,
                                   const struct step_shape *shape, struct gpu_launch *launch)
{
    const yoke_array *array = node->array;
    size_t channels = input_width(array, 2), heads = array->shape.sizes[1];
    launch->grid[0] = divide_up(channels * CHANNEL_LANES, THREADS);
    launch->grid[1] = heads;
    launch->grid[2] = shape->rows;
    SET_ARGUMENTS(launch, struct recurrent_arguments, l->footprint.slot / CACHE_UNIT, channels, heads,
                  array->inputs[0]->shape.sizes[1]);
    return 0;
}

/* The buffers are the result, the states, the inputs and the step. */
static void add_recurrent(struct lowering *l, struct gpu_node node, size_t inputs, size_t state_floats)
{
    const yoke_array *array = node.array;
    struct gpu_value **buffer = node.buffers;
    *buffer++ = add_result(l, array);
    *buffer++ = lowered_of(l, array)->state = add_cache(l, POOL_STATES, state_floats * sizeof(float));
    for (size_t i = 0; i < inputs; i++)
        *buffer++ = value_of(l, array->inputs[i]);
    *buffer = l->step;
    node.launch = (struct gpu_launch){.threads = THREADS, .outputs = 2};
    add_node(l, node);
}

void lower_convolve(struct lowering *l, const yoke_array *array)
{
    struct buffer defines = {0};
    define(&defines, "TAPS", input_width(array, 1));
    add_recurrent(
        l,
        (struct gpu_node){array, configure_channels,
                          .variants = {add_kernel(l, "convolve", &defines, KERNEL_FILES(causal_conv1d_h))}},
        2, shape_items(&array->inputs[1]->shape));
}

void lower_token_pool(struct lowering *l, const yoke_array *array)
{
    struct buffer defines = {0};
    define(&defines, "STRIDE", array->token_pool.stride);
    define(&defines, "HALVES", 1 + array->token_pool.overlaps);
    define(&defines, "HAS_LOGITS", array->inputs[1] != NULL);
    define(&defines, "HAS_BIAS", array->inputs[2] != NULL);
    add_recurrent(
        l,
        (struct gpu_node){array, configure_channels,
                          .variants = {add_kernel(l, "token_pool", &defines, KERNEL_FILES(token_pool_h))}},
        3, shape_items(&array->shape) * pool_state_floats(array));
}

void lower_token_shift(struct lowering *l, const yoke_array *array)
{
    struct gpu_node node = {
        array, configure_channels, .launch = {.threads = THREADS, .outputs = 1},
        .variants = {add_kernel(l, "token_shift", &(struct buffer){0}, KERNEL_FILES(token_shift_h))}};
    node.buffers[0] = add_result(l, array);
    node.buffers[1] = value_of(l, array->inputs[0]);
    node.buffers[2] = l->step;
    add_node(l, node);
}

void lower_delta_rule(struct lowering *l, const yoke_array *array)
{
    struct buffer defines = {0};
    define(&defines, "KEY_DIM", input_width(array, 0));
    define(&defines, "DECAY_BY_ROW", array->inputs[3]->shape.axes > 2);
    add_recurrent(
        l,
        (struct gpu_node){array, configure_delta_rule,
                          .variants = {add_kernel(l, "delta_rule", &defines, KERNEL_FILES(delta_rule_h))}},
        DELTA_RULE_INPUTS, shape_items(&array->shape) * input_width(array, 0));
}
