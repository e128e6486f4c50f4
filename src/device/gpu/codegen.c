/* Writes a chain's kernel. Each array is a function from an item's index in its row to its value. Reductions
 * go first, into shared memory, and then the outputs are stored. Names count within the chain, so that equal
 * layers give equal text. */
#include <stdarg.h>
#include <stdio.h>

#include "device/gpu/fusion.h"

/* A thread adds up so many itself. */
enum { MOST_SERIAL_TERMS = 32 };

struct generator {
    const struct fused_chain *chain;
    struct buffer *out;
    size_t shared[MOST_CHAIN_MEMBERS]; /* where each member's words start */
};

struct text {
    char text[640];
};

#define EMIT(g, ...) buffer_print((g)->out, __VA_ARGS__)

static size_t width_of(const yoke_array *array)
{
    return shape_back(&array->shape, 1);
}

static size_t lines_in(const yoke_array *array)
{
    return shape_items(&array->shape) / width_of(array);
}

size_t reduction_words(const yoke_array *array)
{
    if (array->operation == OP_TOP_K)
        return shape_items(&array->shape) + input_width(array, 0) + array->choice.groups;
    if (array->operation == OP_SINKHORN)
        return shape_items(&array->shape);
    if (array->operation == OP_SUM)
        return array->place == 1 && input_width(array, 0) > MOST_SERIAL_TERMS ? lines_in(array) : 0;
    return array->operation == OP_RMS_NORM  ? lines_in(array)
           : array->operation == OP_SOFTMAX ? 2 * lines_in(array)
                                            : 0;
}

static const char *type_of(const yoke_array *array)
{
    return array->type == ITEM_I32 ? "int" : "float";
}

/* An expression for an array's item at an index, which the format gives. */
PRINTF_LIKE(3)
static struct text item(const struct generator *g, const yoke_array *array, const char *format, ...)
{
    const struct fused_chain *chain = g->chain;
    struct text result;
    char index[sizeof result.text - 64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(index, sizeof index, format, arguments);
    va_end(arguments);
    array = storage_of(chain->l, array);
    size_t member = place_among(chain->members, chain->member_count, array);
    if (is_literal(array))
        snprintf(result.text, sizeof result.text, "bits_float(0x%08xu)", float_bits(array->numbers[0]));
    else if (member < chain->member_count)
        snprintf(result.text, sizeof result.text, "item%zu(c, %s)", member, index);
    else
        snprintf(result.text, sizeof result.text, "c.input%zu[%s]",
                 place_among(chain->inputs, chain->input_count, array), index);
    return result;
}

/* The item of an input that is broadcast to item i of the result. */
static struct text broadcast_item(const struct generator *g, const yoke_array *array, size_t input)
{
    const yoke_array *x = array->inputs[input];
    if (shape_items(&x->shape) == shape_items(&array->shape))
        return item(g, x, "i");
    char index[MOST_AXES * 64] = "0";
    size_t axes = x->shape.axes - shape_varies(&x->shape);
    for (size_t place = 1, stride = 1, own_stride = 1; place <= axes;
         stride *= shape_back(&array->shape, place++)) {
        size_t size = shape_back(&x->shape, place), used = strlen(index);
        if (size > 1)
            snprintf(index + used, sizeof index - used, " + i / %zuu %% %zuu * %zuu", stride, size,
                     own_stride);
        own_stride *= size;
    }
    return item(g, x, "%s", index);
}

static void emit_elementwise(const struct generator *g, const yoke_array *array)
{
    static const char *const expressions[] = {[OP_SILU] = "silu(a)",      [OP_SIGMOID] = "sigmoid(a)",
                                              [OP_TANH] = "tanhf(a)",     [OP_EXP] = "expf(a)",
                                              [OP_LOG] = "logf(a)",       [OP_SOFTPLUS] = "softplus(a)",
                                              [OP_SQRT] = "sqrtf(a)",     [OP_FLOOR] = "floorf(a)",
                                              [OP_COS] = "cosf(a)",       [OP_SIN] = "sinf(a)",
                                              [OP_ADD] = "a + b",         [OP_MULTIPLY] = "a * b",
                                              [OP_DIVIDE] = "a / b",      [OP_MAXIMUM] = "maximum(a, b)",
                                              [OP_SWIGLU] = "silu(a) * b"};
    for (size_t i = 0; i < 2 && array->inputs[i]; i++)
        EMIT(g, "    float %c = %s;\n", "ab"[i], broadcast_item(g, array, i).text);
    EMIT(g, "    return %s;\n", expressions[array->operation]);
}

static void emit_serial_sum(const struct generator *g, const yoke_array *array)
{
    const yoke_array *x = array->inputs[0];
    size_t terms = shape_back(&x->shape, array->place), stride = 1;
    for (size_t place = 1; place < array->place; place++)
        stride *= shape_back(&x->shape, place);
    EMIT(g,
         "    float sum = 0.0f;\n    for (uint term = 0; term < %zuu; term++)\n        sum += %s;\n    "
         "return sum;\n",
         terms,
         item(g, x, "(i / %zuu * %zuu + term) * %zuu + i %% %zuu", stride, terms, stride, stride).text);
}

static void emit_rope(const struct generator *g, const yoke_array *array)
{
    size_t pairs = input_width(array, 1), apart = array->adjacent ? 1 : pairs;
    EMIT(g, "    float own = %s;\n    if (column >= %zuu)\n        return own;\n",
         item(g, array->inputs[0], "i").text, 2 * pairs);
    EMIT(g, "    bool second = column / %zuu %% 2;\n    uint pair = column / %zuu %% %zuu;\n", apart,
         (size_t)1 + array->adjacent, pairs);
    EMIT(g, "    float turned = %s * %s;\n",
         item(g, array->inputs[0], "second ? i - %zuu : i + %zuu", apart, apart).text,
         item(g, array->inputs[2], "pair").text);
    EMIT(g, "    return own * %s + (second ? turned : -turned);\n", item(g, array->inputs[1], "pair").text);
}

static void emit_positions(const struct generator *g, const yoke_array *array)
{
    if (is_mrope(array))
        EMIT(g, "    return (float)c.row->position_ids[i / 3 < (i %% 3 == 1 ? %zuu : %zuu) ? i %% 3 : 0];\n",
             array->mrope.row_pairs, array->mrope.column_pairs);
    else
        EMIT(g, "    return (float)c.row->position;\n");
}

static void emit_body(const struct generator *g, const yoke_array *array, size_t shared)
{
    const yoke_array *x = array->inputs[0], *second = array->inputs[1];
    size_t given = array->operation == OP_ZEROS || array->operation == OP_POSITIONS ? 0 : width_of(x);
    switch (array->operation) {
    case OP_ZEROS:
        EMIT(g, "    return 0.0f;\n");
        break;
    case OP_POSITIONS:
        emit_positions(g, array);
        break;
    case OP_INPUT_EMBEDS:
        EMIT(g, "    return c.row->embedding ? ((DEVICE const float *)c.row)[c.row->embedding + i] : %s;\n",
             item(g, x, "i").text);
        break;
    case ANY_UNARY:
    case ANY_BINARY:
        emit_elementwise(g, array);
        break;
    case OP_CAST:
        if (array->type == ITEM_F32)
            EMIT(g, "    return (float)%s;\n", item(g, x, "i").text);
        else
            EMIT(g, "    return index_below(%s, %zuu);\n", item(g, x, "i").text, array->index_limit);
        break;
    case OP_SLICE:
        EMIT(g, "    return %s;\n", item(g, x, "line * %zuu + %zuu + column", given, array->first).text);
        break;
    case OP_CONCAT:
        EMIT(g, "    return column < %zuu ? %s : %s;\n", given,
             item(g, x, "line * %zuu + column", given).text,
             item(g, second, "line * %zuu + column - %zuu", width_of(second), given).text);
        break;
    case OP_SUM:
        if (reduction_words(array))
            EMIT(g, "    return c.shared[%zu + i];\n", shared);
        else
            emit_serial_sum(g, array);
        break;
    case OP_SOFTMAX:
        EMIT(g, "    return expf(%s - c.shared[%zu + line]) / c.shared[%zu + line];\n", item(g, x, "i").text,
             shared, shared + lines_in(array));
        break;
    case OP_RMS_NORM:
        EMIT(g, "    return %s * c.shared[%zu + line] * %s;\n", item(g, x, "i").text, shared,
             second ? item(g, second, "column").text : "1.0f");
        break;
    case OP_ROPE:
        emit_rope(g, array);
        break;
    case OP_TOP_K:
        EMIT(g, "    return ((THREADGROUP int *)c.shared)[%zu + i];\n", shared);
        break;
    case OP_GATHER:
        EMIT(g, "    uint index = (uint)%s;\n", item(g, second, "i").text);
        EMIT(g, "    return %s;\n", item(g, x, "line * %zuu + index", given).text);
        break;
    case OP_GATHER_ROWS:
        EMIT(g, "    uint index = (uint)%s;\n", item(g, second, "line").text);
        EMIT(g, "    return %s;\n", item(g, x, "index * %zuu + column", given).text);
        break;
    case OP_SINKHORN:
        EMIT(g, "    return c.shared[%zu + i];\n", shared);
        break;
    case OP_FAILED: /* no chain has these */
    case ANY_CONSTANT:
    case OP_TOKENS:
    case OP_EMBED:
    case OP_RESHAPE:
    case OP_SCATTER:
    case ANY_NOT_ROWWISE:
        break;
    }
}

static void emit_function(const struct generator *g, size_t member)
{
    const yoke_array *array = g->chain->members[member];
    EMIT(g, "\n/* %s */\nINLINE %s item%zu(struct context c, uint i)\n{\n", operation_of(array)->name,
         type_of(array), member);
    EMIT(g, "    uint line = i / %zuu, column = i %% %zuu;\n", width_of(array), width_of(array));
    emit_body(g, array, g->shared[member]);
    EMIT(g, "}\n");
}

/* Reduces `term`, an expression of the item x, over each line, and keeps `result`, one of r. The block takes
 * a lone line together, and else each warp takes some. */
static void emit_reduction(const struct generator *g, const yoke_array *x, bool largest, const char *term,
                           const char *result, size_t shared)
{
    size_t width = width_of(x), threads = g->chain->threads, team = lines_in(x) == 1 ? threads : WARP_LANES;
    EMIT(g, "    for (uint line = thread_index / %zu; line < %zuu; line += %zu) {\n", team, lines_in(x),
         threads / team);
    EMIT(g, "        float r = %s;\n", largest ? "-LARGEST_FLOAT" : "0.0f");
    EMIT(g, "        for (uint i = thread_index %% %zu; i < %zuu; i += %zu) {\n", team, width, team);
    EMIT(g, "            float x = %s;\n            r = combine(%s, r, %d);\n        }\n",
         item(g, x, "line * %zuu + i", width).text, term, largest);
    if (team == WARP_LANES)
        EMIT(g, "        r = warp_reduce(r, %d);\n", largest);
    else
        EMIT(g, "        r = block_reduce(r, %d, scratch, thread_index, %zu);\n", largest, team);
    EMIT(g,
         "        if (thread_index %% %zu == 0)\n            shared[%zu + line] = %s;\n    }\n    "
         "barrier();\n",
         team, shared, result);
}

static void emit_top_k(const struct generator *g, const yoke_array *array, size_t shared)
{
    const struct top_k *choice = &array->choice;
    size_t width = input_width(array, 0), threads = g->chain->threads;
    EMIT(g, "    for (uint line = 0; line < %zuu; line++) {\n", lines_in(array));
    EMIT(g, "        THREADGROUP uint *keys = (THREADGROUP uint *)shared + %zu;\n",
         shared + shape_items(&array->shape));
    EMIT(g,
         "        for (uint i = thread_index; i < %zuu; i += %zu)\n            keys[i] = sort_key(%s);\n     "
         "   barrier();\n",
         width, threads, item(g, array->inputs[0], "line * %zuu + i", width).text);
    if (choice->kept_groups < choice->groups)
        EMIT(g, "        keep_best_groups(keys, keys + %zu, %zu, %zu, %zu, thread_index, %zu);\n", width,
             width / choice->groups, choice->groups, choice->kept_groups, threads);
    EMIT(g,
         "        select_top_k(keys, %zu, %zu, (THREADGROUP int *)shared + %zu + line * %zu, thread_index, "
         "%zu);\n    }\n",
         width, choice->count, shared, choice->count, threads);
}

static void emit_sinkhorn(const struct generator *g, const yoke_array *array, size_t shared)
{
    const struct sinkhorn *settings = &array->sinkhorn;
    EMIT(g, "    for (uint i = thread_index; i < %zuu; i += %zu)\n", width_of(array), g->chain->threads);
    EMIT(g, "        shared[%zu + i] = %s;\n    barrier();\n", shared, item(g, array->inputs[0], "i").text);
    EMIT(g, "    if (thread_index == 0) {\n        float matrix[%zu];\n", width_of(array));
    EMIT(g, "        sinkhorn(shared + %zu, matrix, %zu, %zu, bits_float(0x%08xu));\n    }\n    barrier();\n",
         shared, settings->size, settings->iterations, float_bits(settings->epsilon));
}

static void emit_reductions(const struct generator *g, const yoke_array *array, size_t shared)
{
    const yoke_array *x = array->inputs[0];
    char expression[96];
    if (array->operation == OP_TOP_K) {
        emit_top_k(g, array, shared);
    } else if (array->operation == OP_SINKHORN) {
        emit_sinkhorn(g, array, shared);
    } else if (array->operation == OP_SUM) {
        emit_reduction(g, x, false, "x", "r", shared);
    } else if (array->operation == OP_RMS_NORM) {
        snprintf(expression, sizeof expression, "1.0f / sqrtf(r / %zu.0f + bits_float(0x%08xu))", width_of(x),
                 float_bits(array->epsilon));
        emit_reduction(g, x, false, "x * x", expression, shared);
    } else {
        snprintf(expression, sizeof expression, "expf(x - shared[%zu + line])", shared);
        emit_reduction(g, x, true, "x", "r", shared);
        emit_reduction(g, x, false, expression, "r", shared + lines_in(x));
    }
}

/* A warp stores a chunk at a time, with two neighbouring items in each lane. */
static void emit_operand_store(const struct generator *g, size_t index)
{
    const struct fused_chain *chain = g->chain;
    const yoke_array *array = chain->outputs[index].array;
    const struct operand *operand = chain->outputs[index].operand;
    size_t width = operand->width, line_words = round_up(width, CHUNK) / 2;
    size_t words = shape_items(&array->shape) / width * line_words;
    EMIT(g, "    for (uint i = block_y * %zu + thread_index; i < %zuu; i += %zu) {\n", chain->threads, words,
         chain->blocks * chain->threads);
    EMIT(g, "        float x[2];\n        UNROLL\n        for (uint j = 0; j < 2; j++) {\n");
    EMIT(g, "            uint column = i %% %zuu * 2 + j;\n", line_words);
    EMIT(g, "            x[j] = column < %zuu ? %s : 0.0f;\n", width,
         item(g, array, "i / %zuu * %zuu + column", line_words, width).text);
    if (operand->is_query)
        EMIT(g, "            x[j] *= bits_float(0x%08xu);\n", float_bits(operand->scale));
    EMIT(g, "        }\n        hadamard(x, %zu, thread_index %% WARP_LANES);\n", operand->hadamard);
    EMIT(g, "        store_operand(output%zu + (ulong)block_x * %zuu, i, %zuu, %zu, %d, x);\n    }\n", index,
         words * operand->terms, line_words, operand->terms, operand->is_query && operand->terms == 1);
}

static void emit_store(const struct generator *g, size_t index)
{
    const struct fused_chain *chain = g->chain;
    const yoke_array *array = chain->outputs[index].array;
    size_t items = shape_items(&array->shape);
    EMIT(g, "    for (uint i = block_y * %zu + thread_index; i < %zuu; i += %zu)\n", chain->threads, items,
         chain->blocks * chain->threads);
    EMIT(g, "        output%zu[(ulong)block_x * %zuu + i] = %s;\n", index, items, item(g, array, "i").text);
}

static void emit_context(const struct generator *g, size_t words)
{
    const struct fused_chain *chain = g->chain;
    for (size_t i = 0; i < chain->output_count; i++)
        EMIT(g, "    BUFFER(DEVICE %s, output%zu, %zu);\n",
             chain->outputs[i].operand ? "uint" : type_of(chain->outputs[i].array), i, i);
    EMIT(g, "    SHARED(float, shared, %zu);\n    SHARED(float, scratch, WARP_LANES);\n", larger(words, 1));
    EMIT(g, "    BUFFER(DEVICE const struct step_row, rows, %zu);\n",
         chain->output_count + chain->input_count);
    EMIT(g, "    struct context c;\n    c.shared = shared;\n    c.row = rows + block_x;\n");
    for (size_t i = 0; i < chain->input_count; i++) {
        const struct shape *shape = &chain->inputs[i]->shape;
        EMIT(g, "    BUFFER(DEVICE const %s, input%zu, %zu);\n", type_of(chain->inputs[i]), i,
             chain->output_count + i);
        EMIT(g, "    c.input%zu = input%zu + (ulong)block_x * %zuu;\n", i, i,
             shape_varies(shape) ? shape_items(shape) : 0);
    }
}

/* Such as "fused_add_rms_norm", with each operation once and as far as they fit. */
static void name_chain(const struct fused_chain *chain, char name[static 64])
{
    snprintf(name, 64, chain->member_count ? "fused" : "to_operand");
    for (size_t i = 0; i < chain->member_count; i++) {
        const char *own = operation_of(chain->members[i])->name;
        size_t used = strlen(name);
        if (!strstr(name, own) && used + 1 + strlen(own) < 48)
            snprintf(name + used, 64 - used, "_%s", own);
    }
}

bool generate_chain(const struct fused_chain *chain, char name[static 64], struct buffer *source)
{
    struct generator generator = {chain, .out = source}, *g = &generator;
    size_t words = 0;
    name_chain(chain, name);
    EMIT(g, "struct context {\n    THREADGROUP float *shared;\n    DEVICE const struct step_row *row;\n");
    for (size_t i = 0; i < chain->input_count; i++)
        EMIT(g, "    DEVICE const %s *input%zu;\n", type_of(chain->inputs[i]), i);
    EMIT(g, "};\n");
    for (size_t i = 0; i < chain->member_count; i++) {
        g->shared[i] = words;
        words += reduction_words(chain->members[i]);
        emit_function(g, i);
    }
    EMIT(g, "\nKERNEL(%s, %zu)\n{\n    BEGIN_KERNEL;\n", name, chain->threads);
    emit_context(g, words);
    for (size_t i = 0; i < chain->member_count; i++)
        if (reduction_words(chain->members[i]))
            emit_reductions(g, chain->members[i], g->shared[i]);
    for (size_t i = 0; i < chain->output_count; i++)
        (chain->outputs[i].operand ? emit_operand_store : emit_store)(g, i);
    return EMIT(g, "}\n");
}
