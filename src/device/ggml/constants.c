#include "device/ggml/constants.h"

#include <stdlib.h>

#include "device/cpu/cpu.h"
#include "device/ggml/kv_cache.h"

static bool is_constant_product(const yoke_array *array)
{
    return array->operation == OP_MULTIPLY && !shape_varies(&array->inputs[1]->shape);
}

static const yoke_array *angles_of(const yoke_array *array, enum operation function,
                                   const yoke_array **magnitude)
{
    *magnitude =
        is_constant_product(array) && shape_items(&array->inputs[1]->shape) == 1 ? array->inputs[1] : NULL;
    array = *magnitude ? array->inputs[0] : array;
    return array->operation == function ? array->inputs[0] : NULL;
}

bool rope_params_of(const yoke_array *rope, struct rope_params *rope_params)
{
    const yoke_array *other, *angles = angles_of(rope->inputs[1], OP_COS, &rope_params->magnitude);
    bool usual = angles && angles == angles_of(rope->inputs[2], OP_SIN, &other) &&
                 is_constant_product(angles) && angles->inputs[0]->operation == OP_POSITIONS &&
                 (other && rope_params->magnitude
                      ? other->operation == OP_CONSTANT && rope_params->magnitude->operation == OP_CONSTANT &&
                            *other->numbers == *rope_params->magnitude->numbers
                      : other == rope_params->magnitude);
    rope_params->frequencies = usual ? angles->inputs[1] : NULL;
    return usual || failure("on a GPU, RoPE's angles must be positions times constants");
}

static tensor *new_constant(const struct constants *constants, const struct shape *shape)
{
    return ggml.new_tensor_4d(constants->tensor_context.context, GGML_TYPE_F32, (int64_t)shape_back(shape, 1),
                              (int64_t)shape_back(shape, 2), (int64_t)shape_back(shape, 3),
                              (int64_t)shape_back(shape, 4));
}

static bool list_inputs(struct constants *constants, const yoke_array *array)
{
    struct rope_params rope_params;
    for (size_t i = 0; i < MOST_INPUTS; i++) {
        const yoke_array *input = array->inputs[i];
        if (input && !shape_varies(&input->shape) && !constants->of[input->index].tensor)
            constants->of[input->index].tensor = new_constant(constants, &input->shape);
    }
    if (array->operation != OP_ROPE)
        return true;
    if (!rope_params_of(array, &rope_params))
        return false;
    struct constant *frequencies = &constants->of[rope_params.frequencies->index];
    if (!frequencies->inverse)
        frequencies->inverse = new_constant(constants, &rope_params.frequencies->shape);
    return true;
}

static bool compute(struct constant *constant, const yoke_array *array, struct pool *pool)
{
    size_t count = shape_items(&array->shape);
    float *items = cpu_constant(array, pool);
    if (!items)
        return false;
    constant->first = *items;
    ggml.backend_tensor_set(constant->tensor, items, 0, count * sizeof *items);
    for (size_t i = 0; constant->inverse && i < count; i++)
        items[i] = 1 / items[i];
    if (constant->inverse)
        ggml.backend_tensor_set(constant->inverse, items, 0, count * sizeof *items);
    free(items);
    return true;
}

static bool fill_hadamard(tensor *matrix)
{
    size_t side = (size_t)matrix->ne[0];
    float items[64 * 64] = {0};
    for (size_t i = 0; i < side; i++)
        items[i * side + i] = 1;
    bool ok = cache_scramble(items, side * side, side);
    ggml.backend_tensor_set(matrix, items, 0, side * side * sizeof *items);
    return ok;
}

bool constants_create(struct constants *constants, const struct backend_device *unit,
                      const struct subgraph *part)
{
    *constants = (struct constants){.of = allocate(part->output->index + 1, sizeof *constants->of)};
    bool ok = constants->of && tensor_context_open(&constants->tensor_context, 2 * part->count + 3, 0);
    for (size_t i = 0; ok && i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array->shape.axes > GGML_MAX_DIMS)
            return failure("on a GPU, an array cannot have the shape %s", shape_text(&array->shape).text);
        ok = array == part->input || !shape_varies(&array->shape) || list_inputs(constants, array);
    }
    if (!ok)
        return false;
    constants->zero = new_constant(constants, &SHAPE(1));
    for (size_t i = 0; i < COUNT_OF(constants->hadamard); i++)
        constants->hadamard[i] = new_constant(constants, &SHAPE((size_t)32 << i, (size_t)32 << i));
    if (!tensor_context_place(&constants->tensor_context, unit->backend, "small weights"))
        return false;
    ggml.backend_buffer_clear(constants->tensor_context.buffer, 0);
    for (size_t i = 0; ok && i < part->count; i++) {
        struct constant *constant = &constants->of[part->arrays[i]->index];
        ok = !constant->tensor || compute(constant, part->arrays[i], unit->pool);
    }
    return ok && fill_hadamard(constants->hadamard[0]) && fill_hadamard(constants->hadamard[1]);
}

void constants_free(struct constants *constants)
{
    tensor_context_close(&constants->tensor_context);
    free(constants->of);
}
