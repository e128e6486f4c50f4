/* Products with up to four matrices that share an input: lone ones, one for each head, or chosen experts. A
 * warp takes PANELS panels and TOKEN_TILES tiles of tokens.
 *
 * Both kernels cut k into the same segments, sum each from zero, and add them in order. So a token's bits do
 * not depend on how many others there are. */

#define BLOCK_TOKENS (TOKEN_TILES * TILE_TOKENS)
#define SUMS (PANELS * TOKEN_TILES * 4)

/* A block's share of the work. */
struct block_work {
    DEVICE float *out;
    DEVICE const uchar *matrix; /* NULL for an expert that another rank has, whose results are zeros */
    DEVICE const uint *order;   /* for sorted picks: the lines of its tokens */
    uint rows, first_panel;
    uint first_line, count;
};

#define DECLARE_MATMUL_BUFFERS                                                                               \
    BUFFER(DEVICE float, out0, 0);                                                                           \
    BUFFER(DEVICE float, out1, 1);                                                                           \
    BUFFER(DEVICE float, out2, 2);                                                                           \
    BUFFER(DEVICE float, out3, 3);                                                                           \
    BUFFER(DEVICE const uchar, weights0, 4);                                                                 \
    BUFFER(DEVICE const uchar, weights1, 5);                                                                 \
    BUFFER(DEVICE const uchar, weights2, 6);                                                                 \
    BUFFER(DEVICE const uchar, weights3, 7);                                                                 \
    BUFFER(DEVICE const ushort, input, 8);                                                                   \
    BUFFER(DEVICE const uint, sorted, 9);                                                                    \
    BUFFER(DEVICE const uint, picks, 10);                                                                    \
    DEVICE float *const outs[] = {out0, out1, out2, out3};                                                   \
    DEVICE const uchar *const weights[] = {weights0, weights1, weights2, weights3}

INLINE uint panels_of(uint rows)
{
    return (rows + TILE_ROWS - 1) / TILE_ROWS;
}

/* block_x counts tiles of tokens, block_y groups of panels through all matrices, and block_z heads. */
INLINE struct block_work find_task(struct matmul_arguments a, DEVICE float *THREAD const *outs,
                                   DEVICE const uchar *THREAD const *weights, DEVICE const uint *sorted,
                                   DEVICE const uint *picks, uint block_panels, uint block_x, uint block_y,
                                   uint block_z)
{
    struct block_work task = {outs[0], weights[0], 0, a.rows[0], block_y * block_panels, 0, 0};
    UNROLL
    for (uint i = 1; i < MOST_FUSED_MATRICES; i++) {
        uint taken = (panels_of(task.rows) + block_panels - 1) / block_panels * block_panels;
        if (task.first_panel >= taken) {
            task.first_panel -= taken;
            task.out = outs[i];
            task.matrix = weights[i];
            task.rows = a.rows[i];
        }
    }
    uint matrix = block_z;
    if (a.order) {
        DEVICE const struct expert_tile *tile = (DEVICE const struct expert_tile *)sorted + block_x;
        matrix = tile->expert;
        task.order = sorted + a.order + tile->first;
        task.count = tile->count;
    } else if (a.tokens == 0) {
        matrix = picks[block_x] - a.first_expert < a.stack ? picks[block_x] - a.first_expert : ~0u;
        task.first_line = block_x;
        task.count = 1;
    } else {
        task.first_line = block_x * BLOCK_TOKENS * a.stack + block_z;
        task.count = lesser(a.tokens - block_x * BLOCK_TOKENS, BLOCK_TOKENS);
    }
    task.matrix = matrix == ~0u ? 0 : task.matrix + (ulong)matrix * panels_of(task.rows) * a.panel.bytes;
    return task;
}

INLINE uint line_of(struct block_work task, struct matmul_arguments a, uint token)
{
    return task.order ? task.order[token] : task.first_line + token * a.stack;
}

/* Tokens and panels beyond the last repeat that one, and their results are dropped. */
INLINE DEVICE const ushort *input_line(DEVICE const ushort *input, struct block_work task,
                                       struct matmul_arguments a, uint token)
{
    return input + (ulong)(line_of(task, a, lesser(token, task.count - 1)) / a.repeats) * (TERMS * CHUNK) *
                       a.panel.chunks;
}

INLINE DEVICE const uchar *panel_at(struct block_work task, struct matmul_arguments a, uint panel)
{
    return task.matrix + (ulong)lesser(panel, panels_of(task.rows) - 1) * a.panel.bytes;
}

/* `index` is into a warp's sums, which are [PANELS][TOKEN_TILES][4]. */
INLINE void store_sum(struct block_work task, struct matmul_arguments a, uint first_panel, uint index,
                      uint lane, float sum)
{
    uint panel = first_panel + index / (4 * TOKEN_TILES), row = fragment_row(lane) + index % 4 / 2 * 8;
    uint token = index / 4 % TOKEN_TILES * TILE_TOKENS + 2 * fragment_column(lane) + index % 2;
    if (token < task.count && panel * TILE_ROWS + row < task.rows)
        task.out[(ulong)line_of(task, a, token) * task.rows + panel * TILE_ROWS + row] =
            task.matrix ? sum * SUM_FACTOR * factor_of(panel_at(task, a, panel), a.panel, row) : 0.0f;
}

#if defined(ENTRY_matmul_split_k)

/* So many chunks are in flight, to keep the memory busy. Each is loaded a round before its use: within one
 * round, NVIDIA's compiler would move the loads down to their uses. */
#define DEPTH (BITS * TERMS <= 4 && TOKEN_TILES == 1 ? 4 : BITS * TERMS <= 8 ? 2 : 1)

/* What a lane reads for one chunk. */
struct prefetched {
    struct packed panels[PANELS];
    struct input_fragments inputs[TOKEN_TILES];
};

INLINE void prefetch_chunk(struct block_work task, struct matmul_arguments a,
                           DEVICE const ushort *THREAD const *lines, uint chunk, uint lane,
                           THREAD struct prefetched *slot)
{
    uint g = fragment_row(lane), c = fragment_column(lane);
    UNROLL
    for (uint p = 0; p < PANELS; p++)
        load_packed(panel_at(task, a, task.first_panel + p), a.panel, chunk, g, c, &slot->panels[p]);
    UNROLL
    for (uint t = 0; t < TOKEN_TILES; t++)
        load_input(lines[t], a.panel.chunks, chunk, c, &slot->inputs[t]);
}

/* For decoding, which reads each weight once: the block's warps take a segment each. */
KERNEL(matmul_split_k, MATMUL_WARPS *WARP_LANES)
{
    BEGIN_KERNEL;
    DECLARE_MATMUL_BUFFERS;
    ARGUMENTS(struct matmul_arguments, a);
    SHARED(float, partial_sums, MATMUL_WARPS *SUMS *WARP_LANES);
    struct block_work task = find_task(a, outs, weights, sorted, picks, PANELS, block_x, block_y, block_z);
    if (task.count == 0)
        return;
    uint warp = thread_index / WARP_LANES, warps = thread_count / WARP_LANES,
         lane = thread_index % WARP_LANES;
    DEVICE const ushort *lines[TOKEN_TILES];
    UNROLL
    for (uint t = 0; t < TOKEN_TILES; t++)
        lines[t] = input_line(input, task, a, t * TILE_TOKENS + fragment_row(lane));

    float sums[SUMS] = {0.0f};
    uint first = warp * a.segment, end = task.matrix ? lesser(first + a.segment, a.panel.chunks) : 0;
    struct prefetched slots[DEPTH];
    UNROLL
    for (uint i = 0; i < DEPTH; i++)
        if (first + i < end)
            prefetch_chunk(task, a, lines, first + i, lane, &slots[i]);
    for (uint chunk = first; chunk < end; chunk += DEPTH) {
        UNROLL
        for (uint i = 0; i < DEPTH; i++) {
            if (chunk + i >= end)
                break;
            struct weight_fragments fragments[PANELS];
            UNROLL
            for (uint p = 0; p < PANELS; p++)
                unpack(&slots[i].panels[p], &fragments[p]);
            UNROLL
            for (uint t = 0; t < TOKEN_TILES; t++) {
                if (t > 0 && t * TILE_TOKENS >= task.count)
                    break;
                UNROLL
                for (uint p = 0; p < PANELS; p++)
                    multiply_chunk(sums + (p * TOKEN_TILES + t) * 4, &fragments[p], &slots[i].inputs[t],
                                   lane);
            }
            if (chunk + i + DEPTH < end)
                prefetch_chunk(task, a, lines, chunk + i + DEPTH, lane, &slots[i]);
        }
    }

    UNROLL
    for (uint i = 0; i < SUMS; i++)
        partial_sums[(warp * SUMS + i) * WARP_LANES + lane] = sums[i];
    barrier();
    for (uint i = warp; i < SUMS; i += warps) {
        float total = 0.0f;
        for (uint segment = 0; segment < warps; segment++)
            total += partial_sums[(segment * SUMS + i) * WARP_LANES + lane];
        store_sum(task, a, task.first_panel, i, lane, total);
    }
}

#elif defined(ENTRY_matmul_tiled)

#define THREADS (PREFILL_WARPS * WARP_LANES)
#define LINE_VECTORS (CHUNK / 8 + 1) /* one more, so that the lanes read different banks */
#define THREAD_VECTORS (CHUNK / 8 * BLOCK_TOKENS / THREADS)

INLINE void load_staged(THREADGROUP const words4 *tokens, uint token, uint c,
                        THREAD struct input_fragments *x)
{
    words4 low = tokens[token * LINE_VECTORS + 2 * c], high = tokens[token * LINE_VECTORS + 2 * c + 1];
    struct input_fragments loaded = {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}};
    *x = loaded;
}

/* Adds a chunk's products with the first `count` of the tokens in shared memory, two tiles at a time. The
 * compiler overlaps all that lies between two branches, and spills registers if that is more. */
INLINE void multiply_staged(THREAD float *sums, THREAD const struct weight_fragments *fragments,
                            THREADGROUP const words4 *tokens, uint count, uint lane)
{
    uint g = fragment_row(lane), c = fragment_column(lane);
    UNROLL
    for (uint t = 0; t < TOKEN_TILES; t += WIDE_MMA ? 4 : 1) {
        if (t > 0 && t % 2 == 0 && t * TILE_TOKENS >= count)
            break;
#if WIDE_MMA
        struct input_fragments x[4];
        UNROLL
        for (uint i = 0; i < 4; i++)
            load_staged(tokens, t * TILE_TOKENS + wide_token(i, g), c, &x[i]);
        UNROLL
        for (uint step = 0; step < 4; step++) {
            uint b[8];
            UNROLL
            for (uint i = 0; i < 8; i++)
                b[i] = x[i / 2].pairs[0][2 * step + i % 2];
            UNROLL
            for (uint p = 0; p < PANELS; p++)
                mma_bf16_wide(sums + (p * TOKEN_TILES + t) * 4, fragments[p].steps[step][0], b);
        }
#else
        struct input_fragments x;
        load_staged(tokens, t * TILE_TOKENS + g, c, &x);
        UNROLL
        for (uint p = 0; p < PANELS; p++)
            multiply_chunk(sums + (p * TOKEN_TILES + t) * 4, &fragments[p], &x, lane);
#endif
    }
}

/* What a thread reads for one chunk. */
struct tiled_chunk {
    struct packed panels[PANELS];
    words4 input[THREAD_VECTORS];
};

INLINE void fetch_tiled(struct block_work task, struct matmul_arguments a, uint first_panel,
                        DEVICE const words4 *line, uint chunk, uint lane, THREAD struct tiled_chunk *next)
{
    UNROLL
    for (uint p = 0; p < PANELS; p++)
        load_packed(panel_at(task, a, first_panel + p), a.panel, chunk, fragment_row(lane),
                    fragment_column(lane), &next->panels[p]);
    UNROLL
    for (uint i = 0; i < THREAD_VECTORS; i++)
        next->input[i] = line[chunk * (CHUNK / 8) + i];
}

/* For prefill: the warps take other panels and share a chunk of the input, while the next is on its way. */
KERNEL(matmul_tiled, THREADS)
{
    BEGIN_KERNEL;
    DECLARE_MATMUL_BUFFERS;
    ARGUMENTS(struct matmul_arguments, a);
    SHARED(words4, staged, 2 * BLOCK_TOKENS * LINE_VECTORS);
    struct block_work task =
        find_task(a, outs, weights, sorted, picks, PREFILL_WARPS * PANELS, block_x, block_y, block_z);
    if (task.count == 0)
        return;
    uint lane = thread_index % WARP_LANES;
    uint first_panel = task.first_panel + thread_index / WARP_LANES * PANELS,
         chunks = task.matrix ? a.panel.chunks : 0;
    uint own_token = thread_index / (THREADS / BLOCK_TOKENS),
         own_vector = thread_index % (THREADS / BLOCK_TOKENS) * THREAD_VECTORS;
    DEVICE const words4 *line = (DEVICE const words4 *)input_line(input, task, a, own_token) + own_vector;
    THREADGROUP words4 *own_place = staged + own_token * LINE_VECTORS + own_vector;

    struct tiled_chunk next;
    if (chunks > 0)
        fetch_tiled(task, a, first_panel, line, 0, lane, &next);
    float totals[SUMS] = {0.0f};
    for (uint first = 0; first < chunks; first += a.segment) {
        float sums[SUMS] = {0.0f};
        for (uint chunk = first, end = lesser(first + a.segment, chunks); chunk < end; chunk++) {
            uint half_start = chunk % 2 * BLOCK_TOKENS * LINE_VECTORS;
            struct weight_fragments fragments[PANELS];
            UNROLL
            for (uint i = 0; i < THREAD_VECTORS; i++)
                own_place[half_start + i] = next.input[i];
            UNROLL
            for (uint p = 0; p < PANELS; p++)
                unpack(&next.panels[p], &fragments[p]);
            fetch_tiled(task, a, first_panel, line, lesser(chunk + 1, chunks - 1), lane, &next);
            barrier();
            multiply_staged(sums, fragments, staged + half_start, task.count, lane);
        }
        UNROLL
        for (uint i = 0; i < SUMS; i++)
            totals[i] += sums[i];
    }
    UNROLL
    for (uint i = 0; i < SUMS; i++)
        store_sum(task, a, first_panel, i, lane, totals[i]);
}

#endif
