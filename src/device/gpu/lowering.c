#include "device/gpu/lowering.h"

#include "device/gpu/weights.h"
#include "device/host_collective.h"
#include "graph/shard.h"

enum { CONSTANT_ALIGNMENT = 64 };

const yoke_array *storage_of(const struct lowering *l, const yoke_array *array)
{
    while (array->operation == OP_RESHAPE && array != l->part->input)
        array = array->inputs[0];
    return array;
}

struct lowered *lowered_of(const struct lowering *l, const yoke_array *array)
{
    return &l->arrays[storage_of(l, array)->index];
}

struct gpu_value *add_value(struct lowering *l, struct gpu_value value)
{
    struct gpu_value *copy = l->failed ? NULL : arena_allocate(&l->arena, 1, sizeof *copy);
    if (!copy) {
        l->failed = true;
        return &l->spare_value;
    }
    *copy = value;
    copy->first_node = copy->last_node = l->node_count;
    copy->next = l->values;
    if (value.kind == VALUE_CONSTANT) {
        copy->offset = l->constant_bytes;
        l->constant_bytes += round_up(value.least_bytes, CONSTANT_ALIGNMENT);
    }
    return l->values = copy;
}

static size_t item_bytes(const yoke_array *array)
{
    return shape_items(&array->shape) * sizeof(float);
}

struct gpu_value *value_of(struct lowering *l, const yoke_array *array)
{
    struct lowered *lowered = array ? lowered_of(l, array) : NULL;
    if (lowered && !lowered->value && !shape_varies(&array->shape))
        lowered->value = add_value(
            l, (struct gpu_value){VALUE_CONSTANT, .least_bytes = item_bytes(array), .array = array});
    return lowered ? lowered->value : NULL;
}

struct gpu_value *add_result(struct lowering *l, const yoke_array *array)
{
    return lowered_of(l, array)->value =
               add_value(l, (struct gpu_value){VALUE_SCRATCH, .row_bytes = item_bytes(array)});
}

static bool is_same_operand(const struct operand *a, const struct operand *b)
{
    return a->width == b->width && a->terms == b->terms && a->is_query == b->is_query &&
           float_bits(a->scale) == float_bits(b->scale) && a->hadamard == b->hadamard;
}

struct operand *operand_of(struct lowering *l, const yoke_array *user)
{
    struct operand **place = &lowered_of(l, user->inputs[0])->operands;
    struct operand wanted = reads_kv_cache(user) ? query_operand(l, user) : matmul_operand(l, user);
    while (*place && !is_same_operand(*place, &wanted))
        place = &(*place)->next;
    if (!*place && (*place = arena_allocate(&l->arena, 1, sizeof **place)))
        **place = wanted;
    l->failed |= !*place;
    return *place;
}

struct gpu_value *add_operand(struct lowering *l, const yoke_array *array, struct operand *operand)
{
    size_t lines = shape_items(&array->shape) / operand->width;
    size_t bytes = lines * operand->terms * round_up(operand->width, CHUNK) * sizeof(uint16_t);
    return operand->value = add_value(l, (struct gpu_value){VALUE_SCRATCH, .row_bytes = bytes});
}

struct gpu_value *add_cache(struct lowering *l, enum cache_pool pool, size_t bytes)
{
    size_t *stride = pool == POOL_STATES ? &l->footprint.slot : &l->footprint.page[pool];
    struct gpu_value *value =
        add_value(l, (struct gpu_value){VALUE_CACHE, *stride, .least_bytes = bytes, .pool = pool});
    *stride += round_up(bytes, CACHE_UNIT);
    return value;
}

struct gpu_node *add_node(struct lowering *l, struct gpu_node node)
{
    struct gpu_node *copy = l->failed ? NULL : arena_allocate(&l->arena, 1, sizeof *copy);
    if (!copy) {
        l->failed = true;
        return &l->spare_node;
    }
    *copy = node;
    for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++)
        if (node.buffers[i])
            node.buffers[i]->last_node = l->node_count;
    l->node_count++;
    *l->last_node = copy;
    l->last_node = &copy->next;
    return copy;
}

struct kernel_entry *add_kernel(struct lowering *l, const char *name, struct buffer *defines,
                                const unsigned char *const *files)
{
    struct kernel_entry *entry =
        l->kernels && !l->failed ? kernel_table_add(l->kernels, name, defines, files) : NULL;
    l->failed |= l->kernels && !entry;
    if (defines)
        buffer_free(defines);
    return entry;
}

/* Its buffers are its result, its input if it has one, and for a gather every rank's range. */
static void lower_collective(struct lowering *l, const yoke_array *array)
{
    struct gpu_node node = {array, .buffers = {add_result(l, array), value_of(l, array->inputs[0])}};
    if (array->operation == OP_ALL_GATHER)
        node.buffers[2] = add_value(
            l, (struct gpu_value){VALUE_CONSTANT, .data = array->gather.cut->ranges,
                                  .least_bytes = array->gather.ranks * sizeof *array->gather.cut->ranges});
    size_t bytes = larger(l->rows * item_bytes(array), host_collective_scratch_bytes(array, l->rows));
    l->collective_bytes = larger(l->collective_bytes, bytes);
    add_node(l, node);
}

static size_t lower_array(struct lowering *l, size_t place)
{
    const yoke_array *array = l->part->arrays[place];
    switch (array->operation) {
    case OP_EMBED:
        lower_embed(l, array);
        break;
    case OP_TOKENS:
        lower_token_ids(l, array);
        break;
    case OP_MATMUL:
        return lower_matmuls(l, place);
    case OP_KV_WRITE:
        lower_paged_kv_write(l, array);
        break;
    case OP_ATTENTION:
        lower_paged_attention(l, array);
        break;
    case OP_INDEXER:
        lower_indexer(l, array);
        break;
    case OP_TOKEN_POOL:
        lower_token_pool(l, array);
        break;
    case OP_TOKEN_SHIFT:
        lower_token_shift(l, array);
        break;
    case OP_CAUSAL_CONV1D:
        lower_convolve(l, array);
        break;
    case OP_DELTA_RULE:
        lower_delta_rule(l, array);
        break;
    case OP_NGRAM_LOOKUP: /* the proxy does it, as it does a collective */
    case ANY_COLLECTIVE:
        lower_collective(l, array);
        break;
    case OP_ZEROS:
    case OP_POSITIONS:
    case OP_INPUT_EMBEDS:
    case ANY_UNARY:
    case ANY_BINARY:
    case OP_CAST:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_SUM:
    case OP_SOFTMAX:
    case OP_RMS_NORM:
    case OP_ROPE:
    case OP_TOP_K:
    case OP_GATHER:
    case OP_GATHER_ROWS:
    case OP_SINKHORN:
        return lower_chain(l, place);
    case OP_RESHAPE:
    case ANY_CONSTANT:
        break;
    case OP_FAILED:
    case OP_SCATTER:
    case ANY_FIXED:
    case ANY_BACKWARD:
        l->failed = !failure("only the CPU can compute %s", operation_of(array)->name);
    }
    return place + 1;
}

static void find_uses(struct lowering *l)
{
    const struct subgraph *part = l->part;
    for (size_t place = 0; place < part->count; place++) {
        const yoke_array *array = part->arrays[place];
        if (array == part->input || array->operation == OP_RESHAPE)
            continue;
        bool takes_operand = array->operation == OP_MATMUL || reads_kv_cache(array);
        if (takes_operand)
            operand_of(l, array);
        if (array->weight)
            l->footprint.padding += growth_of(array->weight, gpu_weight_bytes(array->weight));
        for (size_t i = takes_operand; i < MOST_INPUTS; i++)
            if (array->inputs[i])
                lowered_of(l, array->inputs[i])->last_plain_use = array->index;
    }
    lowered_of(l, part->output)->last_plain_use = SIZE_MAX;
}

bool lower_to_nodes(struct lowering *l, const struct device_traits *traits, const struct subgraph *part,
                    size_t rows, struct kernel_table *kernels)
{
    *l = (struct lowering){*traits, part, rows, kernels, .last_node = &l->nodes};
    if (kernels)
        l->tuning = kernels->tuning;
    if (!(l->arrays = arena_allocate(&l->arena, part->output->index + 1, sizeof *l->arrays)))
        return false;
    find_uses(l);
    l->step = add_value(l, (struct gpu_value){.kind = VALUE_STEP});
    l->input = part->input ? add_result(l, part->input) : NULL;
    for (size_t place = 0; place < part->count && !l->failed;) {
        const yoke_array *array = part->arrays[place];
        place = array == part->input || !shape_varies(&array->shape) ? place + 1 : lower_array(l, place);
    }
    if (l->failed)
        return false;
    l->output = value_of(l, part->output);
    l->output->last_node = l->node_count;
    if (!place_scratch(l))
        return false;
    l->footprint.scratch = l->scratch_bytes + l->constant_bytes;
    return true;
}

void lowering_free(struct lowering *l)
{
    arena_free(&l->arena);
}
