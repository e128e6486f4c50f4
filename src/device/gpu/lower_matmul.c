/* Lowers what reads weights: products, the sorting of experts' picks, and the embedding. */
#include "device/gpu/embedded.h"
#include "device/gpu/lowering.h"
#include "device/gpu/weights.h"

/* A matmul's kernels. The first three go by the count of tokens, and the tuning may put the others in the
 * place of the last and the first. */
enum { NARROW, WIDE, TILED, ACCELERATED, MATVEC };
static const size_t TOKEN_TILES[MOST_VARIANTS] = {1, 4, 8, 8, 1};
static const char *const KERNEL_NAMES[MOST_VARIANTS] = {"matmul_split_k", "matmul_split_k", "matmul_tiled",
                                                        "matmul_tiled", "matvec"};

enum {
    LEAST_SEGMENT = 4,
    TRANSPOSED_TOKEN_TILES = 4,
    TRANSPOSED_THREADS = 128,
    EMBED_THREADS = 128,
    EMBED_THREAD_COLUMNS = 16
};
enum { FIRST_WEIGHT = MOST_FUSED_MATRICES, INPUT = 2 * MOST_FUSED_MATRICES, ROUTING, PICKS };

static size_t terms_of(const struct lowering *l, const yoke_array *matmul)
{
    return l->traits.precise || matmul->weight->sensitive ? 3 : 1;
}

struct operand matmul_operand(const struct lowering *l, const yoke_array *matmul)
{
    return (struct operand){input_width(matmul, 0), .terms = terms_of(l, matmul)};
}

static struct gpu_value *add_weight(struct lowering *l, const yoke_array *array)
{
    return add_value(l, (struct gpu_value){VALUE_WEIGHT, .array = array});
}

static size_t picks_of(const yoke_array *matmul)
{
    return matmul->inputs[1] ? input_width(matmul, 1) : 0;
}

static bool is_tiled(size_t variant)
{
    return variant == TILED || variant == ACCELERATED;
}

/* Three terms, and superblocks in prefill, leave registers for only one. */
static size_t panels_for_warp(const struct lowering *l, const yoke_array *matmul, size_t variant)
{
    if (terms_of(l, matmul) > 1 || (is_tiled(variant) && matmul->weight->format.superblocks))
        return 1;
    size_t tuned = variant == NARROW ? l->tuning.decode_panels
                   : variant == WIDE ? 0
                                     : l->tuning.prefill_panels;
    return variant == MATVEC ? 4 : tuned ? tuned : 2;
}

static bool takes_matvec(const struct lowering *l, const yoke_array *matmul)
{
    return l->tuning.matvec && terms_of(l, matmul) == 1;
}

/* By the tokens that one matrix meets. Three terms, or F32 weights, leave the tiled kernel too few registers.
 */
static size_t variant_for(const struct lowering *l, const yoke_array *matmul, size_t rows)
{
    const struct weight *weight = matmul->weight, *whole = weight->whole ? weight->whole : weight;
    size_t tokens = picks_of(matmul) ? divide_up(rows * picks_of(matmul), whole->stack) : rows, variant = 0;
    size_t last = terms_of(l, matmul) == 1 && weight->format.bits < 32 ? TILED : TILED - 1;
    while (variant < last && tokens > TOKEN_TILES[variant] * TILE_TOKENS)
        variant++;
    return variant;
}

/* One token's picks share no expert, so each is a tile as it stands. */
static bool sorts_picks(const yoke_array *matmul, size_t rows)
{
    return picks_of(matmul) > 0 && rows > 1;
}

static size_t most_tiles(const yoke_array *matmul, size_t rows, size_t variant)
{
    size_t lines = rows * picks_of(matmul);
    if (!sorts_picks(matmul, rows))
        return lines;
    return smaller(lines, lines / (TOKEN_TILES[variant] * TILE_TOKENS) + matmul->weight->stack + 1);
}

static size_t configure_sort(const struct lowering *l, const struct gpu_node *node,
                             const struct step_shape *shape, struct gpu_launch *launch)
{
    const yoke_array *matmul = node->array;
    size_t variant = variant_for(l, matmul, shape->rows);
    SET_ARGUMENTS(launch, struct moe_sort_arguments, shape->rows * picks_of(matmul),
                  matmul->weight->origin.matrix, matmul->weight->stack, TOKEN_TILES[variant] * TILE_TOKENS,
                  most_tiles(matmul, shape->rows, variant));
    return sorts_picks(matmul, shape->rows) ? 0 : NO_LAUNCH;
}

/* The projections of one set of experts share it, if they cut the picks into the same tiles. */
static struct gpu_value *routing_of(struct lowering *l, const yoke_array *matmul)
{
    const struct weight *weight = matmul->weight;
    struct lowered *picks = lowered_of(l, matmul->inputs[1]);
    const yoke_array *earlier = picks->routed;
    if (earlier && earlier->weight->stack == weight->stack &&
        earlier->weight->origin.matrix == weight->origin.matrix &&
        variant_for(l, earlier, l->rows) == variant_for(l, matmul, l->rows))
        return picks->routing;
    if (weight->stack > MOST_ROUTED_EXPERTS)
        l->failed = !failure("the GPU kernels take at most %d experts on a rank, not %zu",
                             MOST_ROUTED_EXPERTS, weight->stack);
    size_t bytes = picks_of(matmul) * (sizeof(struct expert_tile) + sizeof(uint32_t));
    picks->routed = matmul;
    picks->routing = add_value(l, (struct gpu_value){VALUE_SCRATCH, .row_bytes = bytes});
    add_node(
        l, (struct gpu_node){matmul,
                             configure_sort,
                             {add_kernel(l, "moe_sort", NULL, KERNEL_FILES(moe_sort_h))},
                             {picks->routing, picks->value},
                             .launch = {.grid = {1, 1, 1},
                                        smaller(round_up(weight->stack + 1, WARP_LANES), MOST_BLOCK_THREADS),
                                        .outputs = 1}});
    return picks->routing;
}

static struct matmul_arguments arguments_of(const yoke_array *matmul)
{
    const struct weight *weight = matmul->weight;
    struct panel_layout panel = panel_layout_of(weight);
    size_t lines = shape_items(&matmul->shape) / shape_back(&matmul->shape, 1);
    return (struct matmul_arguments){
        .panel = panel,
        .rows = {weight->rows},
        .columns = weight->columns,
        .segment = larger(divide_up(panel.chunks, MATMUL_WARPS), LEAST_SEGMENT),
        .tokens = picks_of(matmul) ? 0 : lines / weight_matrices(weight), /* for each row of a step */
        .stack = picks_of(matmul) ? weight->stack : weight_matrices(weight),
        .first_expert = weight->origin.matrix,
        .repeats = lines / (shape_items(&matmul->inputs[0]->shape) / input_width(matmul, 0)),
    };
}

static size_t configure_matmul(const struct lowering *l, const struct gpu_node *node,
                               const struct step_shape *shape, struct gpu_launch *launch)
{
    const yoke_array *matmul = node->array;
    struct matmul_arguments a;
    memcpy(&a, launch->arguments, sizeof a);
    size_t variant = variant_for(l, matmul, shape->rows), tiles = most_tiles(matmul, shape->rows, variant);
    if (variant == TILED && shape->is_prefill && l->tuning.accelerators)
        variant = ACCELERATED;
    if (variant == NARROW && shape->rows == 1 && takes_matvec(l, matmul))
        variant = MATVEC;
    size_t block_rows =
        panels_for_warp(l, matmul, variant) * TILE_ROWS * (is_tiled(variant) ? PREFILL_WARPS : 1);
    a.tokens *= shape->rows;
    a.order = sorts_picks(matmul, shape->rows) ? tiles * sizeof(struct expert_tile) / sizeof(uint32_t) : 0;
    launch->grid[0] = picks_of(matmul) ? tiles : divide_up(a.tokens, TOKEN_TILES[variant] * TILE_TOKENS);
    for (size_t i = 0; i < MOST_FUSED_MATRICES; i++)
        launch->grid[1] += divide_up(a.rows[i], block_rows);
    launch->grid[2] = picks_of(matmul) ? 1 : a.stack;
    launch->threads = WARP_LANES * (is_tiled(variant) ? PREFILL_WARPS : divide_up(a.panel.chunks, a.segment));
    memcpy(launch->arguments, &a, sizeof a);
    return variant;
}

static size_t configure_transposed(const struct lowering *l, const struct gpu_node *node,
                                   const struct step_shape *shape, struct gpu_launch *launch)
{
    (void)l;
    struct matmul_arguments a = arguments_of(node->array);
    a.tokens *= shape->rows;
    launch->grid[0] = divide_up(a.tokens, TRANSPOSED_TOKEN_TILES * TILE_TOKENS);
    launch->grid[1] = a.panel.chunks;
    launch->grid[2] = a.stack;
    memcpy(launch->arguments, &a, sizeof a);
    return 0;
}

static struct buffer defines_for(const struct lowering *l, const yoke_array *matmul, size_t token_tiles)
{
    struct buffer defines = {0};
    define_format(&defines, &matmul->weight->format, terms_of(l, matmul));
    define(&defines, "TOKEN_TILES", token_tiles);
    return defines;
}

static void add_variant(struct lowering *l, struct gpu_node *node, size_t variant)
{
    struct buffer defines = defines_for(l, node->array, TOKEN_TILES[variant]);
    define(&defines, "PANELS", panels_for_warp(l, node->array, variant));
    define(&defines, "WIDE_MMA", variant == ACCELERATED);
    node->variants[variant] =
        add_kernel(l, KERNEL_NAMES[variant], &defines,
                   KERNEL_FILES(dequantize_h, matmul_h, variant == MATVEC ? matvec_h : NULL));
}

static void lower_transposed(struct lowering *l, const yoke_array *matmul, struct gpu_value *input)
{
    if (picks_of(matmul))
        l->failed = !failure("only the CPU can multiply by the transposes of chosen experts");
    struct buffer defines = defines_for(l, matmul, TRANSPOSED_TOKEN_TILES);
    add_node(l, (struct gpu_node){matmul,
                                  configure_transposed,
                                  {add_kernel(l, "matmul_transposed", &defines,
                                              KERNEL_FILES(dequantize_h, matmul_transposed_h))},
                                  {add_result(l, matmul), add_weight(l, matmul), input},
                                  .launch = {.threads = TRANSPOSED_THREADS, .outputs = 1}});
}

static bool can_fuse(struct lowering *l, const yoke_array *first, const yoke_array *next)
{
    return next->operation == OP_MATMUL && next != l->part->input && !next->transposed &&
           next->inputs[1] == first->inputs[1] && operand_of(l, next) == operand_of(l, first) &&
           format_equal(&next->weight->format, &first->weight->format) &&
           next->weight->stack == first->weight->stack &&
           next->weight->origin.matrix == first->weight->origin.matrix;
}

size_t lower_matmuls(struct lowering *l, size_t place)
{
    const yoke_array *first = l->part->arrays[place];
    struct gpu_value *input = lower_operand(l, first);
    if (first->transposed) {
        lower_transposed(l, first, input);
        return place + 1;
    }
    struct gpu_node node = {first, configure_matmul, .launch.outputs = MOST_FUSED_MATRICES};
    struct matmul_arguments a = arguments_of(first);
    node.buffers[INPUT] = input;
    node.buffers[ROUTING] = picks_of(first) ? routing_of(l, first) : NULL;
    node.buffers[PICKS] = value_of(l, first->inputs[1]);
    for (size_t count = 0; place < l->part->count && count < MOST_FUSED_MATRICES; place++) {
        const yoke_array *array = l->part->arrays[place];
        if (array->operation == OP_RESHAPE || !shape_varies(&array->shape))
            continue;
        if (!can_fuse(l, first, array))
            break;
        a.rows[count] = array->weight->rows;
        node.buffers[count] = add_result(l, array);
        node.buffers[FIRST_WEIGHT + count++] = add_weight(l, array);
    }
    memcpy(node.launch.arguments, &a, sizeof a);
    for (size_t variant = 0; variant <= variant_for(l, first, l->rows); variant++)
        add_variant(l, &node, variant);
    if (variant_for(l, first, l->rows) == TILED && l->tuning.accelerators)
        add_variant(l, &node, ACCELERATED);
    if (takes_matvec(l, first))
        add_variant(l, &node, MATVEC);
    add_node(l, node);
    return place;
}

static size_t configure_embed(const struct lowering *l, const struct gpu_node *node,
                              const struct step_shape *shape, struct gpu_launch *launch)
{
    (void)l;
    const struct weight *weight = node->array->weight;
    launch->grid[0] = divide_up(weight->columns, EMBED_THREADS * EMBED_THREAD_COLUMNS);
    launch->grid[1] = shape->rows;
    SET_ARGUMENTS(launch, struct embed_arguments, panel_layout_of(weight), weight->origin.row, weight->rows,
                  weight->columns);
    return 0;
}

void lower_embed(struct lowering *l, const yoke_array *array)
{
    struct buffer defines = {0};
    define_format(&defines, &array->weight->format, 1);
    add_node(l, (struct gpu_node){array,
                                  configure_embed,
                                  {add_kernel(l, "embed", &defines, KERNEL_FILES(dequantize_h, embed_h))},
                                  {add_result(l, array), add_weight(l, array), l->step,
                                   add_value(l, (struct gpu_value){.kind = VALUE_SAMPLED})},
                                  .launch = {.grid[2] = 1, .threads = EMBED_THREADS, .outputs = 1}});
}

static size_t configure_token_ids(const struct lowering *l, const struct gpu_node *node,
                                  const struct step_shape *shape, struct gpu_launch *launch)
{
    (void)l;
    launch->grid[0] = shape->rows;
    SET_ARGUMENTS(launch, struct embed_arguments, .rows = node->array->index_limit);
    return 0;
}

void lower_token_ids(struct lowering *l, const yoke_array *array)
{
    add_node(l, (struct gpu_node){
                    array,
                    configure_token_ids,
                    {add_kernel(l, "token_ids", NULL, KERNEL_FILES(token_ids_h))},
                    {add_result(l, array), l->step, add_value(l, (struct gpu_value){.kind = VALUE_SAMPLED})},
                    .launch = {.grid = {0, 1, 1}, WARP_LANES, .outputs = 1}});
}
