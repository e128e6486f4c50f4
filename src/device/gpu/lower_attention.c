/* Lowers a KV cache's writes, and attention and the indexer over it. */
#include "device/gpu/embedded.h"
#include "device/gpu/lowering.h"

/* A step of few rows has too few tiles of queries to fill a GPU, so each span gets a warp. That takes memory
 * for the partial results, which is planned for so many spans, up to a limit. */
enum { MOST_SPLIT_ROWS = 32, PLANNED_SPANS = 256, MOST_PARTIAL_BYTES = 256 << 20 };

/* The same goes for the indexer, whose lists are then scored in parts. */
enum { INDEXER_PARTS = 32 };

enum { THREADS = ATTENTION_WARPS * WARP_LANES, PARTIAL_EXTRA_FLOATS = 4 };

size_t attention_spans(size_t context)
{
    size_t spans = SPANS_PER_OCTAVE;
    for (size_t end = SPANS_PER_OCTAVE * SHORTEST_SPAN; end < context; end *= 2)
        spans += SPANS_PER_OCTAVE;
    return spans;
}

static size_t terms_of(const struct lowering *l)
{
    return l->traits.precise ? 3 : 1;
}

static struct entry_layout layout_of_cache(const struct lowering *l, const yoke_array *cache)
{
    return entry_layout_of(cache, l->traits.cache_bits);
}

static size_t page_bytes(const struct lowering *l, const yoke_array *cache)
{
    return cache->shape.sizes[1] * divide_up(PAGE_TOKENS, cache_stride_of(cache)) *
           layout_of_cache(l, cache).bytes;
}

static size_t index_count(const yoke_array *attention)
{
    return attention->inputs[ATTENTION_INDICES] ? input_width(attention, ATTENTION_INDICES) : 0;
}

/* The most keys that a query walks over, or 0 if that grows with the context. */
static size_t bounded_keys(const yoke_array *attention)
{
    return index_count(attention) ? index_count(attention) * attention->attention.block
                                  : kv_cache_of(attention)->window;
}

static size_t uniform_span(const yoke_array *attention)
{
    return larger(round_up(divide_up(bounded_keys(attention), SPANS_PER_OCTAVE), SHORTEST_SPAN),
                  SHORTEST_SPAN);
}

static size_t value_chunks(const yoke_array *attention)
{
    return divide_up(kv_cache_of(attention)->value_dim, CHUNK);
}

static size_t slice_chunks(const struct lowering *l, const yoke_array *attention)
{
    return value_chunks(attention) > 1 && terms_of(l) == 1 ? 2 : 1;
}

static size_t partial_row_bytes(const yoke_array *attention)
{
    return attention->shape.sizes[1] * (value_chunks(attention) * CHUNK + PARTIAL_EXTRA_FLOATS) *
           sizeof(float);
}

/* A window may start and end within a span, and a chunk's later tokens may reach one more. */
static size_t spans_for(const yoke_array *attention, size_t growing_spans)
{
    return bounded_keys(attention) ? bounded_keys(attention) / uniform_span(attention) + 3 : growing_spans;
}

static size_t split_bytes(const struct lowering *l, const yoke_array *attention)
{
    size_t wanted = smaller(l->rows, MOST_SPLIT_ROWS) * spans_for(attention, PLANNED_SPANS) *
                    partial_row_bytes(attention);
    return smaller(wanted, MOST_PARTIAL_BYTES);
}

/* For the kernels of all three operations. */
static struct attention_arguments arguments_of(const struct lowering *l, const yoke_array *array,
                                               const struct step_shape *shape)
{
    bool attends = array->operation == OP_ATTENTION;
    const yoke_array *cache = reads_kv_cache(array) ? array->inputs[ATTENTION_CACHE] : array;
    size_t heads = array->inputs[0]->shape.sizes[1];
    size_t stride =
        cache->kv_cache.transient ? page_bytes(l, cache) : l->footprint.page[cache_group_of(cache)];
    struct attention_arguments a = {stride / CACHE_UNIT, shape->rows * heads, heads,
                                    .window = cache->kv_cache.window};
    if (!attends)
        return a;
    size_t spans = spans_for(array, shape->spans);
    bool splits = shape->rows <= MOST_SPLIT_ROWS &&
                  shape->rows * spans * partial_row_bytes(array) <= split_bytes(l, array);
    a.kv_heads = array->attention.kv_heads;
    a.first_kv_head = array->attention.first_kv_head;
    a.spans = splits ? spans : 1;
    a.index_count = index_count(array);
    a.list_heads = array->attention.list_heads;
    a.first_head = array->first_head;
    a.lists = a.index_count ? array->inputs[ATTENTION_INDICES]->shape.sizes[1] : 0;
    return a;
}

/* These kernels have a warp for each chunk of each line. The node's grid has the chunks of a line. */
static size_t configure_chunks(const struct lowering *l, const struct gpu_node *node,
                               const struct step_shape *shape, struct gpu_launch *launch)
{
    struct attention_arguments a = arguments_of(l, node->array, shape);
    launch->grid[0] = divide_up((size_t)a.lines * node->launch.grid[0], ATTENTION_WARPS);
    memcpy(launch->arguments, &a, sizeof a);
    return 0;
}

static struct gpu_launch launch_for_chunks(size_t chunks)
{
    return (struct gpu_launch){.grid = {chunks, 1, 1}, THREADS, .outputs = 1};
}

static size_t configure_attention(const struct lowering *l, const struct gpu_node *node,
                                  const struct step_shape *shape, struct gpu_launch *launch)
{
    struct attention_arguments a = arguments_of(l, node->array, shape);
    size_t slices = divide_up(value_chunks(node->array), slice_chunks(l, node->array));
    launch->grid[0] = shape->rows;
    launch->grid[1] = a.kv_heads * divide_up(a.heads / larger(a.kv_heads, 1), TILE_ROWS) * slices;
    launch->grid[2] = divide_up(a.spans, ATTENTION_WARPS);
    memcpy(launch->arguments, &a, sizeof a);
    return a.spans > 1;
}

static struct buffer defines_for(const struct lowering *l, const yoke_array *cache)
{
    struct entry_layout entry = layout_of_cache(l, cache);
    struct buffer defines = {0};
    define(&defines, "KEY_DIM", entry.key_dim);
    define(&defines, "VALUE_DIM", entry.value_dim);
    define(&defines, "HAS_VALUES", entry.has_values);
    define(&defines, "KV_BITS", entry.bits);
    define(&defines, "HADAMARD", entry.hadamard);
    define(&defines, "ENTRY_BYTES", entry.bytes);
    define(&defines, "STRIDE", cache_stride_of(cache));
    define(&defines, "TRANSIENT", cache->kv_cache.transient);
    define(&defines, "CACHE_GROUP", cache_group_of(cache));
    define(&defines, "TERMS", terms_of(l));
    return defines;
}

void lower_paged_kv_write(struct lowering *l, const yoke_array *array)
{
    size_t bytes = page_bytes(l, array);
    struct gpu_value *pages =
        array->kv_cache.transient
            ? add_value(l, (struct gpu_value){VALUE_SCRATCH,
                                              .least_bytes = divide_up(l->rows, PAGE_TOKENS) * bytes})
            : add_cache(l, (enum cache_pool)cache_group_of(array), bytes);
    struct buffer defines = defines_for(l, array);
    lowered_of(l, array)->value = pages;
    add_node(l,
             (struct gpu_node){array,
                               configure_chunks,
                               {add_kernel(l, "kv_write", &defines, KERNEL_FILES(kv_page_h, kv_write_h))},
                               {pages, value_of(l, array->inputs[0]), value_of(l, array->inputs[1]), l->step},
                               .launch = launch_for_chunks(layout_of_cache(l, array).chunks)});
}

/* The merge writes a matmul's operand itself, if nothing else reads the result and no line needs padding. */
static struct operand *merged_operand(const struct lowering *l, const yoke_array *attention)
{
    const struct lowered *result = lowered_of(l, attention);
    struct operand *operand = result->operands;
    bool is_only_use = operand && !operand->next && !operand->is_query && !result->last_plain_use;
    bool is_in_pairs = kv_cache_of(attention)->value_dim % 2 == 0 && !attention->attention.with_lse;
    return is_only_use && is_in_pairs && operand->width % CHUNK == 0 ? operand : NULL;
}

static struct kernel_entry *add_attention_kernel(struct lowering *l, const yoke_array *array,
                                                 const char *name, bool splits)
{
    struct buffer defines = defines_for(l, array->inputs[ATTENTION_CACHE]);
    define(&defines, "GROUP", array->shape.sizes[1] / array->attention.kv_heads);
    define(&defines, "CAUSAL", array->attention.mask == MASK_CAUSAL);
    define(&defines, "LOOKS_AHEAD", array->attention.bidirectional_images);
    define(&defines, "HAS_SINKS", array->inputs[ATTENTION_SINKS] != NULL);
    define(&defines, "HAS_INDICES", index_count(array) > 0);
    define(&defines, "INDEX_BLOCK", array->attention.block);
    define(&defines, "WITH_LSE", array->attention.with_lse);
    define(&defines, "SLICE_CHUNKS", slice_chunks(l, array));
    define(&defines, "UNIFORM_SPAN", uniform_span(array));
    define(&defines, "SPLIT_KV", splits);
    const struct operand *operand = merged_operand(l, array);
    define(&defines, "OPERAND_WIDTH", operand ? operand->width : 0);
    define(&defines, "OPERAND_TERMS", operand ? operand->terms : 0);
    return add_kernel(l, name, &defines, KERNEL_FILES(kv_page_h, attention_scores_h, attention_h));
}

struct operand query_operand(const struct lowering *l, const yoke_array *array)
{
    return (struct operand){input_width(array, ATTENTION_QUERIES), terms_of(l), .is_query = true,
                            .scale = array->operation == OP_ATTENTION ? array->attention.scale : 1,
                            .hadamard = layout_of_cache(l, array->inputs[ATTENTION_CACHE]).hadamard};
}

void lower_paged_attention(struct lowering *l, const yoke_array *array)
{
    yoke_array *const *inputs = array->inputs;
    struct gpu_value *queries = lower_operand(l, array);
    struct gpu_value *partials =
        add_value(l, (struct gpu_value){VALUE_SCRATCH, .row_bytes = partial_row_bytes(array),
                                        .least_bytes = split_bytes(l, array)});
    add_node(l, (struct gpu_node){array,
                                  configure_attention,
                                  {add_attention_kernel(l, array, "attention", false),
                                   add_attention_kernel(l, array, "attention", true)},
                                  {partials, queries, value_of(l, inputs[ATTENTION_CACHE]), l->step,
                                   value_of(l, inputs[ATTENTION_INDICES])},
                                  .launch = {.threads = THREADS, .outputs = 1}});

    struct operand *operand = merged_operand(l, array);
    struct gpu_value *result = operand ? add_operand(l, array, operand) : add_result(l, array);
    add_node(l, (struct gpu_node){array,
                                  configure_chunks,
                                  {add_attention_kernel(l, array, "attention_merge", false)},
                                  {result, partials, l->step, value_of(l, inputs[ATTENTION_SINKS])},
                                  .launch = launch_for_chunks(value_chunks(array))});
}

static size_t indexer_parts(size_t rows)
{
    return rows <= MOST_SPLIT_ROWS ? INDEXER_PARTS : 1;
}

/* The node's grid says whether the kernel has a block for each part. */
static size_t configure_indexer(const struct lowering *l, const struct gpu_node *node,
                                const struct step_shape *shape, struct gpu_launch *launch)
{
    size_t parts = indexer_parts(shape->rows);
    launch->grid[0] = shape->rows * node->array->indexer.lists;
    launch->grid[1] = smaller(node->launch.grid[1], parts);
    SET_ARGUMENTS(launch, struct indexer_arguments, arguments_of(l, node->array, shape).page_units, parts);
    return 0;
}

static struct kernel_entry *add_indexer_kernel(struct lowering *l, const yoke_array *array, const char *name)
{
    const struct indexer *settings = &array->indexer;
    struct buffer defines = defines_for(l, array->inputs[ATTENTION_CACHE]);
    define(&defines, "LISTS", settings->lists);
    define(&defines, "LIST_HEADS", array->inputs[ATTENTION_QUERIES]->shape.sizes[1] / settings->lists);
    define(&defines, "COUNT", settings->count);
    define(&defines, "BLOCK", settings->block);
    define(&defines, "LOCAL", settings->local);
    define(&defines, "RELU", settings->relu);
    define(&defines, "WITH_TAIL", settings->with_tail);
    define(&defines, "HAS_WEIGHTS", array->inputs[INDEXER_WEIGHTS] != NULL);
    define(&defines, "CANDIDATES",
           array->inputs[INDEXER_CANDIDATES] ? input_width(array, INDEXER_CANDIDATES) : 0);
    define(&defines, "CANDIDATE_BLOCK", larger(settings->candidate_block, 1));
    return add_kernel(l, name, &defines, KERNEL_FILES(rowwise_h, kv_page_h, attention_scores_h, indexer_h));
}

void lower_indexer(struct lowering *l, const yoke_array *array)
{
    _Static_assert((int)MOST_BLOCK_ENTRIES <= (int)INDEXER_BATCH, "a batch has whole blocks");
    const struct indexer *settings = &array->indexer;
    yoke_array *const *inputs = array->inputs;
    size_t row_bytes =
        settings->lists * (settings->count + INDEXER_BATCH / settings->block) * 2 * sizeof(uint32_t);
    struct gpu_value *queries = lower_operand(l, array);
    struct gpu_value *picks = add_value(
        l, (struct gpu_value){VALUE_SCRATCH, .row_bytes = row_bytes,
                              .least_bytes = smaller(l->rows, MOST_SPLIT_ROWS) * INDEXER_PARTS * row_bytes});
    add_node(
        l, (struct gpu_node){array,
                             configure_indexer,
                             {add_indexer_kernel(l, array, "indexer")},
                             {picks, queries, value_of(l, inputs[ATTENTION_CACHE]), l->step,
                              value_of(l, inputs[INDEXER_WEIGHTS]), value_of(l, inputs[INDEXER_CANDIDATES])},
                             .launch = {.grid = {0, INDEXER_PARTS, 1}, INDEXER_THREADS, .outputs = 1}});
    add_node(l, (struct gpu_node){array,
                                  configure_indexer,
                                  {add_indexer_kernel(l, array, "indexer_merge")},
                                  {add_result(l, array), picks, l->step},
                                  .launch = {.grid = {0, 1, 1}, INDEXER_THREADS, .outputs = 2}});
}
