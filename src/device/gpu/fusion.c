/* Decides where chains end, and what they read and write. */
#include "device/gpu/fusion.h"

#include "device/gpu/embedded.h"

/* An item is computed again wherever it is used. This bounds the size of the expression that results. */
enum { MOST_EXPRESSION_SIZE = 96 };

enum { MOST_REDUCING_THREADS = 512, ELEMENTWISE_THREADS = 256, THREAD_ITEMS = 4 };

static bool has_room(const struct fused_chain *chain)
{
    return chain->output_count + chain->input_count + 1 < MOST_KERNEL_BUFFERS;
}

static bool add_output(struct fused_chain *chain, const yoke_array *array, struct operand *operand)
{
    bool fits = has_room(chain);
    if (fits)
        chain->outputs[chain->output_count++] = (struct chain_output){array, operand};
    return fits;
}

static bool add_input(struct fused_chain *chain, const yoke_array *array)
{
    if (is_literal(array) || place_among(chain->members, chain->member_count, array) < chain->member_count ||
        place_among(chain->inputs, chain->input_count, array) < chain->input_count)
        return true;
    bool fits = has_room(chain);
    if (fits)
        chain->inputs[chain->input_count++] = array;
    return fits;
}

/* Returns whether they fit a kernel. */
static bool find_buffers(struct fused_chain *chain)
{
    size_t last = chain->members[chain->member_count - 1]->index;
    bool fits = true;
    chain->output_count = chain->input_count = 0;
    for (size_t i = 0; fits && i < chain->member_count; i++) {
        const yoke_array *array = chain->members[i];
        const struct lowered *lowered = lowered_of(chain->l, array);
        fits = lowered->last_plain_use <= last || add_output(chain, array, NULL);
        for (struct operand *operand = lowered->operands; fits && operand; operand = operand->next)
            fits = add_output(chain, array, operand);
        for (size_t j = 0; fits && j < MOST_INPUTS; j++)
            fits = !array->inputs[j] || add_input(chain, storage_of(chain->l, array->inputs[j]));
    }
    return fits;
}

static size_t expression_size(const struct fused_chain *chain, const size_t *sizes, const yoke_array *array)
{
    size_t size = 1;
    for (size_t i = 0; i < MOST_INPUTS; i++) {
        size_t place = array->inputs[i] ? place_among(chain->members, chain->member_count,
                                                      storage_of(chain->l, array->inputs[i]))
                                        : SIZE_MAX;
        if (place < chain->member_count)
            size += sizes[place] * (array->operation == OP_ROPE && i == 0 ? 2 : 1);
    }
    return size;
}

/* A chain with reductions is one block for each row, whatever the step, so that its sums have one order. */
static void choose_threads(struct fused_chain *chain)
{
    size_t items = 0;
    bool reduces = false;
    for (size_t i = 0; i < chain->output_count; i++)
        items = larger(items, shape_items(&chain->outputs[i].array->shape));
    for (size_t i = 0; i < chain->member_count; i++) {
        const yoke_array *array = chain->members[i];
        if (reduction_words(array) == 0)
            continue;
        reduces = true;
        items = larger(items, shape_items(&array->inputs[0]->shape) *
                                  (array->operation == OP_TOP_K ? THREAD_ITEMS : 1));
    }
    size_t wanted = round_up(divide_up(items, THREAD_ITEMS), WARP_LANES);
    chain->threads = smaller(wanted, reduces ? MOST_REDUCING_THREADS : ELEMENTWISE_THREADS);
    chain->blocks = reduces ? 1 : smaller(divide_up(wanted, ELEMENTWISE_THREADS), UINT16_MAX);
}

static size_t configure_chain(const struct lowering *l, const struct gpu_node *node,
                              const struct step_shape *shape, struct gpu_launch *launch)
{
    (void)l;
    (void)node;
    launch->grid[0] = shape->rows;
    return 0;
}

static void add_chain(struct lowering *l, struct fused_chain *chain, const yoke_array *reported)
{
    choose_threads(chain);
    struct gpu_node node = {reported, configure_chain,
                            .launch = {.grid = {0, chain->blocks, 1}, chain->threads, chain->output_count}};
    struct gpu_value **buffer = node.buffers;
    for (const struct chain_output *output = chain->outputs; output < chain->outputs + chain->output_count;
         output++)
        *buffer++ =
            output->operand ? add_operand(l, output->array, output->operand) : add_result(l, output->array);
    for (size_t i = 0; i < chain->input_count; i++)
        *buffer++ = value_of(l, chain->inputs[i]);
    *buffer = l->step;
    if (l->kernels) {
        char name[64];
        struct buffer source = {0};
        l->failed |= !generate_chain(chain, name, &source);
        node.variants[0] =
            add_kernel(l, name, NULL, KERNEL_FILES(rowwise_h, (const unsigned char *)source.data));
        buffer_free(&source);
    }
    add_node(l, node);
}

size_t lower_chain(struct lowering *l, size_t place)
{
    struct fused_chain chain = {.l = l};
    size_t sizes[MOST_CHAIN_MEMBERS] = {0}, words = 0;
    const yoke_array *first = l->part->arrays[place];
    for (; place < l->part->count && chain.member_count < MOST_CHAIN_MEMBERS; place++) {
        const yoke_array *array = l->part->arrays[place];
        if (array == l->part->input || array->operation == OP_RESHAPE || !shape_varies(&array->shape))
            continue;
        if (!is_rowwise(array) || array->operation == OP_EMBED || array->operation == OP_TOKENS ||
            array->operation == OP_SCATTER)
            break;
        size_t size = expression_size(&chain, sizes, array);
        words += reduction_words(array);
        sizes[chain.member_count] = size;
        chain.members[chain.member_count++] = array;
        if (size > MOST_EXPRESSION_SIZE || words > MOST_CHAIN_WORDS || !find_buffers(&chain)) {
            chain.member_count--;
            break;
        }
    }
    if (chain.member_count == 0) {
        error_set("the GPU kernels cannot take %s of %s: it needs more than %d words of shared memory",
                  operation_of(first)->name, shape_text(&first->inputs[0]->shape).text, MOST_CHAIN_WORDS);
        l->failed = true;
        return place;
    }
    find_buffers(&chain);
    add_chain(l, &chain, first);
    return place;
}

struct gpu_value *lower_operand(struct lowering *l, const yoke_array *user)
{
    struct operand *operand = operand_of(l, user);
    if (operand->value)
        return operand->value;
    struct fused_chain chain = {.l = l};
    const yoke_array *input = storage_of(l, user->inputs[0]);
    add_output(&chain, input, operand);
    add_input(&chain, input);
    add_chain(l, &chain, input == l->part->input ? user : input);
    return operand->value;
}
