/* The indexer of sparse attention, in two kernels. One scores a part of a list's blocks and keeps the best,
 * and the other keeps the best of all parts. Picks stay in the order of their indices, and ties go to the
 * earlier, so the result does not depend on the parts.
 *
 * The host defines LISTS, LIST_HEADS, COUNT, BLOCK, LOCAL, RELU, WITH_TAIL, HAS_WEIGHTS, CANDIDATES (how
 * many, or 0) and CANDIDATE_BLOCK. A list's picks are [parts][COUNT] that are kept, and then
 * [parts][BATCH_BLOCKS] more. */

#define BATCH_BLOCKS (INDEXER_BATCH / BLOCK)

struct pick {
    uint key, block; /* a key of 0 stands for none */
};

/* A sequence of picks, of which those from `kept` on are elsewhere. */
struct pick_list {
    DEVICE struct pick *first, *rest;
    uint kept;
};

INLINE DEVICE struct pick *pick_at(struct pick_list list, uint i)
{
    return i < list.kept ? list.first + i : list.rest + (i - list.kept);
}

INLINE uint count_from(struct pick_list list, uint used, uint least, THREADGROUP float *scratch,
                       uint thread_index)
{
    uint count = 0;
    for (uint i = thread_index; i < used; i += INDEXER_THREADS)
        count += pick_at(list, i)->key >= least;
    return (uint)block_reduce((float)count, false, scratch, thread_index, INDEXER_THREADS);
}

/* Gives the sum of the earlier threads' numbers, and leaves that of all in `total`. */
INLINE uint prefix_sum(THREAD uint *total, THREADGROUP uint *scratch, uint thread_index)
{
    uint before = 0, sum = *total;
    UNROLL
    for (uint mask = 1; mask < WARP_LANES; mask *= 2) {
        uint other = shuffle_xor_word(sum, mask);
        before += thread_index & mask ? other : 0;
        sum += other;
    }
    if (thread_index % WARP_LANES == 0)
        scratch[thread_index / WARP_LANES] = sum;
    barrier();
    *total = 0;
    for (uint warp = 0; warp < INDEXER_THREADS / WARP_LANES; warp++) {
        before += warp < thread_index / WARP_LANES ? scratch[warp] : 0;
        *total += scratch[warp];
    }
    barrier();
    return before;
}

/* Moves the best COUNT to the front. It finds the least key among them bit by bit. */
INLINE void keep_best(struct pick_list list, uint used, THREADGROUP float *scratch, uint thread_index)
{
    uint least = 0;
    for (uint bit = 1u << 31, count = used; bit > 0 && count != COUNT; bit /= 2) {
        count = count_from(list, used, least | bit, scratch, thread_index);
        least |= count >= COUNT ? bit : 0;
    }
    uint ties = COUNT - count_from(list, used, least + 1, scratch, thread_index), above = 0, tied = 0;
    for (uint start = 0; start < used; start += INDEXER_THREADS) {
        struct pick pick = {0, 0};
        if (start + thread_index < used)
            pick = *pick_at(list, start + thread_index);
        uint both = pick.key > least ? 1 : pick.key == least ? 1 << 16 : 0; /* two counts in one word */
        uint before = prefix_sum(&both, (THREADGROUP uint *)scratch, thread_index);
        if (pick.key > least || (pick.key == least && tied + (before >> 16) < ties))
            *pick_at(list, above + (before & 0xffff) + lesser(tied + (before >> 16), ties)) = pick;
        above += both & 0xffff;
        tied += both >> 16;
    }
    barrier();
}

INLINE uint entries_at(DEVICE const struct step_row *rows, uint row)
{
    return (rows[row].position + 1) / STRIDE;
}

#if defined(ENTRY_indexer_merge)

KERNEL(indexer_merge, INDEXER_THREADS)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE int, out, 0);
    BUFFER(DEVICE struct pick, picks, 1);
    BUFFER(DEVICE const struct step_row, rows, 2);
    ARGUMENTS(struct indexer_arguments, a);
    SHARED(float, scratch, WARP_LANES);
    uint blocks = (entries_at(rows, block_x / LISTS) + BLOCK - 1) / BLOCK;
    DEVICE struct pick *own = picks + (ulong)block_x * a.parts * (COUNT + BATCH_BLOCKS);
    struct pick_list list = {own, own, ~0u};
    if (blocks > COUNT && a.parts > 1)
        keep_best(list, a.parts * COUNT, scratch, thread_index);
    for (uint i = thread_index; i < COUNT + WITH_TAIL; i += INDEXER_THREADS)
        out[(ulong)block_x * (COUNT + WITH_TAIL) + i] = (int)(blocks <= COUNT ? i
                                                              : i < COUNT     ? own[i].block
                                                                              : blocks);
}

#else

INLINE bool is_candidate(DEVICE const int *candidates, uint entry)
{
    uint place = 0, wanted = entry / CANDIDATE_BLOCK;
    for (uint count = CANDIDATES; count > 1; count -= count / 2)
        place += (uint)candidates[place + count / 2] <= wanted ? count / 2 : 0;
    return (uint)candidates[place] == wanted;
}

/* Adds up the heads' scores of a round of keys. totals[i] is for key 8 * (i / 2) + 2c + i % 2. */
INLINE void score_round(THREAD struct score_inputs *in, DEVICE const uint *queries,
                        DEVICE const float *weights, uint lane, THREAD float *totals)
{
    for (uint first = fragment_row(lane); first < LIST_HEADS + fragment_row(lane); first += TILE_ROWS) {
        float scores[2][4] = {{0.0f}}, factors[2];
        UNROLL
        for (uint i = 0; i < 2; i++) {
            uint head = first + 8 * i;
            in->queries[i] = queries + lesser(head, LIST_HEADS - 1) * TERMS * QUERY_WORDS;
            factors[i] = head >= LIST_HEADS ? 0.0f : HAS_WEIGHTS ? weights[head] : 1.0f;
        }
        score_keys(in, lane, scores);
        UNROLL
        for (uint i = 0; i < 8; i++)
            totals[i / 2] +=
                factors[i % 2] * maximum(scores[i / 4][i % 2 * 2 + i / 2 % 2], RELU ? 0.0f : -LARGEST_FLOAT);
    }
    UNROLL
    for (uint mask = 1; mask < WARP_LANES; mask *= 2) {
        UNROLL
        for (uint i = 0; i < 4; i++)
            if (mask != QUAD_LOW_BIT && mask != QUAD_HIGH_BIT)
                totals[i] += shuffle_xor(totals[i], mask);
    }
}

/* block_x counts lists, and block_y their parts. */
KERNEL(indexer, INDEXER_THREADS)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE struct pick, picks, 0);
    BUFFER(DEVICE const uint, queries, 1);
    BUFFER(DEVICE const uchar, pages, 2);
    BUFFER(DEVICE const struct step_row, rows, 3);
    BUFFER(DEVICE const float, weights, 4);
    BUFFER(DEVICE const int, candidates, 5);
    ARGUMENTS(struct indexer_arguments, a);
    SHARED(float, scores, INDEXER_BATCH);
    SHARED(float, scratch, WARP_LANES);
    uint row = block_x / LISTS, lane = thread_index % WARP_LANES, entries = entries_at(rows, row);
    uint blocks = (entries + BLOCK - 1) / BLOCK, each = greater((blocks + a.parts - 1) / a.parts, 2 * KEYS),
         used = 0;
    if (blocks <= COUNT)
        return;
    DEVICE struct pick *own = picks + (ulong)block_x * a.parts * (COUNT + BATCH_BLOCKS);
    struct pick_list list = {own + block_y * COUNT, own + a.parts * COUNT + block_y * BATCH_BLOCKS, COUNT};
    for (uint first = block_y * each, end = lesser(first + each, blocks); first < end;
         first += BATCH_BLOCKS) {
        uint count = lesser(end - first, BATCH_BLOCKS), start = first * BLOCK,
             size = lesser(count * BLOCK, entries - start);
        for (uint key = thread_index / WARP_LANES * KEYS; key < size;
             key += INDEXER_THREADS / WARP_LANES * KEYS) {
            struct score_inputs in;
            float totals[4] = {0.0f, 0.0f, 0.0f, 0.0f};
            UNROLL
            for (uint i = 0; i < 2; i++)
                in.entries[i] =
                    pages + entry_offset(rows, rows[row].tables[CACHE_GROUP], a.page_units, 0,
                                         start + lesser(key + 8 * i + fragment_row(lane), size - 1));
            score_round(&in, queries + (ulong)block_x * LIST_HEADS * TERMS * QUERY_WORDS,
                        HAS_WEIGHTS ? weights + (ulong)block_x * LIST_HEADS : weights, lane, totals);
            UNROLL
            for (uint i = 0; i < 4; i++)
                if (fragment_row(lane) == 0)
                    scores[key + i / 2 * 8 + 2 * fragment_column(lane) + i % 2] = totals[i];
        }
        barrier();
        for (uint i = thread_index; i < count; i += INDEXER_THREADS) {
            float best = MINUS_INFINITY;
            for (uint key = i * BLOCK; key < lesser((i + 1) * BLOCK, size); key++)
                if (!CANDIDATES || is_candidate(candidates + (ulong)row * CANDIDATES, start + key))
                    best = maximum(scores[key], best);
            struct pick pick = {sort_key(first + i + LOCAL >= blocks ? -MINUS_INFINITY : best), first + i};
            *pick_at(list, used + i) = pick;
        }
        barrier();
        if (used + count > COUNT)
            keep_best(list, used + count, scratch, thread_index);
        used = lesser(used + count, COUNT);
    }
    for (uint i = used + thread_index; i < COUNT; i += INDEXER_THREADS)
        list.first[i].key = 0;
}

#endif
