/* Paged attention in two kernels: one takes the queries past the keys with a running softmax, and one merges
 * its partial results.
 *
 * The keys are cut into spans at fixed positions. Each span starts afresh, and they are merged in order,
 * whether one warp takes them all or each has a warp of its own. So a query's bits depend on no other query.
 *
 * The host also defines GROUP (query heads for each KV head), CAUSAL, LOOKS_AHEAD, HAS_SINKS, HAS_INDICES,
 * INDEX_BLOCK, WITH_LSE, SLICE_CHUNKS (of the value, that one warp takes), SPLIT_KV, and UNIFORM_SPAN.
 * OPERAND_WIDTH and OPERAND_TERMS describe the matmul's operand that the merge writes, or are 0 for floats.
 */

#define TILE_HEADS (GROUP < TILE_ROWS ? GROUP : TILE_ROWS)
#define HEAD_TILES ((GROUP + TILE_ROWS - 1) / TILE_ROWS)
#define TOKENS (HAS_INDICES ? 1 : TILE_ROWS / TILE_HEADS) /* in a tile of queries */
#define SLICES ((VALUE_CHUNKS + SLICE_CHUNKS - 1) / SLICE_CHUNKS)
#define PARTIAL_FLOATS (VALUE_CHUNKS * CHUNK + 4) /* the sums, the largest score, and the total weight */

/* Without a window, spans double in length with the position, so that any context has a few hundred at most.
 */
INLINE uint span_of(uint position)
{
#if UNIFORM_SPAN
    return position / UNIFORM_SPAN;
#else
    uint octave = 0;
    while (position >> octave >= 2 * SPANS_PER_OCTAVE * SHORTEST_SPAN)
        octave++;
    return octave * SPANS_PER_OCTAVE + (position >> octave) / SHORTEST_SPAN;
#endif
}

INLINE uint span_start(uint span)
{
#if UNIFORM_SPAN
    return span * UNIFORM_SPAN;
#else
    uint octave = greater(span / SPANS_PER_OCTAVE, 1) - 1;
    return (span - octave * SPANS_PER_OCTAVE) * SHORTEST_SPAN << octave;
#endif
}

struct key_range {
    uint first, end;
};

INLINE struct key_range visible_to(DEVICE const struct step_row *rows, uint row, uint window)
{
    uint position = cache_position(rows, row), run_start = position - rows[row].offset;
    struct key_range range = {window && position >= window ? position + 1 - window : 0,
                              CAUSAL ? (position + 1) / STRIDE + (LOOKS_AHEAD ? rows[row].lookahead : 0)
                                     : run_start + rows[row].count};
    range.first = greater(range.first, TRANSIENT ? run_start : 0);
    return range;
}

/* What the spans cut: positions, or places among the entries that the indices name. Indices rise, so no entry
 * is before its place. */
INLINE struct key_range walked(struct key_range visible, uint index_count)
{
    struct key_range all = {0, lesser(index_count * INDEX_BLOCK, visible.end)};
    return HAS_INDICES ? all : visible;
}

/* A range without keys has one empty span. */
INLINE uint last_span(struct key_range range)
{
    return span_of(greater(range.end, 1) - 1);
}

struct softmax {
    float largest, total;
};

/* Gives the factors for the two sets of sums. One that has seen nothing changes no bit of the other. */
INLINE void merge_softmax(THREAD struct softmax *whole, struct softmax part, THREAD float *factors)
{
    float largest = maximum(whole->largest, part.largest);
    factors[0] = expf(whole->largest - largest);
    factors[1] = expf(part.largest - largest);
    whole->largest = largest;
    whole->total = whole->total * factors[0] + part.total * factors[1];
}

#if defined(ENTRY_attention_merge)

KERNEL(attention_merge, ATTENTION_WARPS *WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE const float, partials, 1);
    BUFFER(DEVICE const struct step_row, rows, 2);
    BUFFER(DEVICE const float, sinks, 3);
    ARGUMENTS(struct attention_arguments, a);
    uint lane = thread_index % WARP_LANES, item = block_x * ATTENTION_WARPS + thread_index / WARP_LANES;
    uint line = item / VALUE_CHUNKS, index = item % VALUE_CHUNKS * CHUNK + 2 * lane;
    if (line >= a.lines)
        return;
    struct key_range range = walked(visible_to(rows, line / a.heads, a.window), a.index_count);
    uint first = span_of(range.first), last = a.spans == 1 ? first : last_span(range);
    struct softmax whole = {-LARGEST_FLOAT, 0.0f};
    float x[2] = {0.0f, 0.0f};
    for (uint span = first; span <= last; span++) {
        DEVICE const float *partial = partials + ((ulong)line * a.spans + span % a.spans) * PARTIAL_FLOATS;
        struct softmax part = {partial[VALUE_CHUNKS * CHUNK], partial[VALUE_CHUNKS * CHUNK + 1]};
        float factors[2];
        merge_softmax(&whole, part, factors);
        x[0] = x[0] * factors[0] + partial[index] * factors[1];
        x[1] = x[1] * factors[0] + partial[index + 1] * factors[1];
    }
    if (HAS_SINKS)
        whole.total += expf(sinks[line % a.heads] - whole.largest);
    x[0] = whole.total == 0.0f ? 0.0f : x[0] / whole.total;
    x[1] = whole.total == 0.0f ? 0.0f : x[1] / whole.total;
    hadamard(x, HADAMARD, lane);
#if OPERAND_TERMS
    if (index < VALUE_DIM)
        store_operand((DEVICE uint *)out, line * (VALUE_DIM / 2) + index / 2, OPERAND_WIDTH / 2,
                      OPERAND_TERMS, false, x);
#else
    UNROLL
    for (uint i = 0; i < 2; i++)
        if (index + i < VALUE_DIM)
            out[(ulong)line * (VALUE_DIM + WITH_LSE) + index + i] = x[i];
    if (WITH_LSE && index == 0)
        out[(ulong)line * (VALUE_DIM + 1) + VALUE_DIM] =
            whole.total == 0.0f ? -1e30f : whole.largest + logf(whole.total);
#endif
}

#elif defined(ENTRY_attention)

/* A warp's 16 queries. A lane has two of them: those of rows g and g + 8. */
struct warp_tile {
    DEVICE const uchar *pages;
    DEVICE const struct step_row *rows;
    DEVICE const int *indices;
    DEVICE const uint *queries[2];
    struct key_range visible[2], any_visible;
    uint table, page_units, kv_head, index_count, first_chunk;
    uint lane, g, c;
};

INLINE uint position_at(THREAD const struct warp_tile *tile, uint place)
{
    if (!HAS_INDICES)
        return place;
    uint index = place / INDEX_BLOCK;
    return index < tile->index_count ? (uint)tile->indices[index] * INDEX_BLOCK + place % INDEX_BLOCK : ~0u;
}

/* A key that no query sees may never have been written, so one that some query sees is read instead. */
INLINE DEVICE const uchar *entry_at(THREAD const struct warp_tile *tile, uint place)
{
    uint position =
        lesser(greater(position_at(tile, place), tile->any_visible.first), tile->any_visible.end - 1);
    return tile->pages + entry_offset(tile->rows, tile->table, tile->page_units, tile->kv_head, position);
}

/* sums[8 * chunk + j][i] is for the lane's query i / 2, and item 8 * (2c + i % 2) + j of that chunk. */
struct result {
    float sums[SLICE_CHUNKS * 8][4];
    struct softmax softmaxes[2];
};

INLINE void clear_result(THREAD struct result *result)
{
    UNROLL
    for (uint i = 0; i < SLICE_CHUNKS * 8 * 4; i++)
        result->sums[i / 4][i % 4] = 0.0f;
    UNROLL
    for (uint query = 0; query < 2; query++) {
        result->softmaxes[query].largest = -LARGEST_FLOAT;
        result->softmaxes[query].total = 0.0f;
    }
}

/* Turns scores into weights. The total is only this lane's share. */
INLINE void weigh_scores(THREAD const struct warp_tile *tile, uint start, THREAD float (*scores)[4],
                         THREAD struct result *result)
{
    UNROLL
    for (uint query = 0; query < 2; query++) {
        THREAD struct softmax *softmax = &result->softmaxes[query];
        float largest = softmax->largest;
        UNROLL
        for (uint key = 0; key < 4; key++) {
            uint position = position_at(tile, start + key / 2 * 8 + 2 * tile->c + key % 2);
            if (position < tile->visible[query].first || position >= tile->visible[query].end)
                scores[key / 2][2 * query + key % 2] = MINUS_INFINITY;
            largest = maximum(scores[key / 2][2 * query + key % 2], largest);
        }
        largest = quad_reduce(largest, true);
        float factor = expf(softmax->largest - largest);
        softmax->largest = largest;
        softmax->total *= factor;
        UNROLL
        for (uint key = 0; key < 4; key++) {
            scores[key / 2][2 * query + key % 2] = expf(scores[key / 2][2 * query + key % 2] - largest);
            softmax->total += scores[key / 2][2 * query + key % 2];
        }
        UNROLL
        for (uint i = 0; i < SLICE_CHUNKS * 8 * 2; i++)
            result->sums[i / 2][2 * query + i % 2] *= factor;
    }
}

/* Item j of two octets, as a pair. */
INLINE uint pair_across(THREAD const struct octet *two, uint term, uint j)
{
    uint low = two[0].pairs[term][j / 2], high = two[1].pairs[term][j / 2];
    return j % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
}

INLINE void add_values(THREAD const struct warp_tile *tile, uint start, THREAD float (*weights)[4],
                       THREAD struct result *result)
{
    uint a[TERMS][4];
    DEVICE const uchar *entries[4];
    UNROLL
    for (uint i = 0; i < 4; i++) {
        entries[i] = entry_at(tile, start + i / 2 * 8 + 2 * tile->c + i % 2);
        UNROLL
        for (uint term = 0; term < TERMS; term++)
            a[term][i] = next_operand(&weights[i / 2][i % 2 * 2], TERMS == 1);
    }
    UNROLL
    for (uint chunk = 0; chunk < SLICE_CHUNKS; chunk++) {
        struct octet values[4];
        UNROLL
        for (uint i = 0; i < 4; i++)
            load_octet(entries[i],
                       (FIRST_VALUE_CHUNK + lesser(tile->first_chunk + chunk, VALUE_CHUNKS - 1)) * 8 +
                           tile->g,
                       &values[i]);
        UNROLL
        for (uint product = 0; product < 8 * TERMS * TERMS; product++) {
            uint j = product / (TERMS * TERMS), i = product / TERMS % TERMS, term = product % TERMS;
            if (i + term < TERMS)
                mma_operands(result->sums[8 * chunk + j], a[i], pair_across(values, term, j),
                             pair_across(values + 2, term, j), tile->lane);
        }
    }
}

INLINE void attend_span(THREAD const struct warp_tile *tile, struct key_range range, uint span,
                        THREAD struct result *result)
{
    clear_result(result);
    uint end = lesser(span_start(span + 1), range.end);
    for (uint start = greater(span_start(span), range.first / KEYS * KEYS); start < end; start += KEYS) {
        float scores[2][4] = {{0.0f}};
        struct score_inputs in = {{tile->queries[0], tile->queries[1]},
                                  {entry_at(tile, start + tile->g), entry_at(tile, start + 8 + tile->g)}};
        score_keys(&in, tile->lane, scores);
        weigh_scores(tile, start, scores, result);
        add_values(tile, start, scores, result);
    }
    UNROLL
    for (uint query = 0; query < 2; query++)
        result->softmaxes[query].total = quad_reduce(result->softmaxes[query].total, false);
}

/* Merges a span's result into the warp's earlier ones. Those are in memory, since registers are too few. */
INLINE void store_result(THREAD const struct warp_tile *tile, THREAD const struct result *result, uint query,
                         bool is_first, THREAD struct softmax *whole, DEVICE float *partial)
{
    float factors[2];
    merge_softmax(whole, result->softmaxes[query], factors);
    UNROLL
    for (uint i = 0; i < SLICE_CHUNKS * 8 * 2; i++) {
        uint chunk = tile->first_chunk + i / 16;
        DEVICE float *item = partial + chunk * CHUNK + 8 * (2 * tile->c + i % 2) + i / 2 % 8;
        float sum = result->sums[i / 2][2 * query + i % 2];
        if (chunk < VALUE_CHUNKS)
            *item = is_first ? sum : *item * factors[0] + sum * factors[1];
    }
    if (tile->first_chunk == 0 && tile->c == 0) {
        partial[VALUE_CHUNKS * CHUNK] = whole->largest;
        partial[VALUE_CHUNKS * CHUNK + 1] = whole->total;
    }
}

/* There is a block for each row, but only a tile's first row has work. With SPLIT_KV its warps take a span
 * each, and else the tiles that follow. block_y counts slices of the value, tiles of heads, and KV heads. */
KERNEL(attention, ATTENTION_WARPS *WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, partials, 0);
    BUFFER(DEVICE const uint, queries, 1);
    BUFFER(DEVICE const uchar, pages, 2);
    BUFFER(DEVICE const struct step_row, rows, 3);
    BUFFER(DEVICE const int, indices, 4);
    ARGUMENTS(struct attention_arguments, a);
    uint warp = thread_index / WARP_LANES, lane = thread_index % WARP_LANES;
    uint offset = rows[block_x].offset, skipped = SPLIT_KV ? 0 : warp * TOKENS;
    if (offset % (SPLIT_KV ? TOKENS : ATTENTION_WARPS * TOKENS) != 0 ||
        offset + skipped >= rows[block_x].count)
        return;
    uint row = block_x + skipped, tokens = lesser(rows[row].count - rows[row].offset, TOKENS);
    uint kv_head = block_y / (SLICES * HEAD_TILES), first_member = block_y / SLICES % HEAD_TILES * TILE_ROWS;

    struct warp_tile tile;
    tile.pages = pages;
    tile.rows = rows;
    uint list = (a.first_head + kv_head * GROUP) / a.list_heads;
    tile.indices = HAS_INDICES ? indices + ((ulong)row * a.lists + list) * a.index_count : indices;
    tile.any_visible.first = visible_to(rows, row, a.window).first;
    tile.any_visible.end = visible_to(rows, row + tokens - 1, a.window).end;
    tile.table = rows[row].tables[CACHE_GROUP];
    tile.page_units = a.page_units;
    tile.kv_head = a.first_kv_head + kv_head;
    tile.index_count = a.index_count;
    tile.first_chunk = block_y % SLICES * SLICE_CHUNKS;
    tile.lane = lane;
    tile.g = fragment_row(lane);
    tile.c = fragment_column(lane);
    uint lines[2];
    bool wanted[2];
    UNROLL
    for (uint i = 0; i < 2; i++) {
        uint token = (tile.g + 8 * i) / TILE_HEADS, member = first_member + (tile.g + 8 * i) % TILE_HEADS;
        wanted[i] = token < tokens && member < GROUP;
        token = lesser(token, tokens - 1);
        lines[i] = (row + token) * a.heads + kv_head * GROUP + lesser(member, GROUP - 1);
        tile.queries[i] = queries + (ulong)lines[i] * TERMS * QUERY_WORDS;
        tile.visible[i] = visible_to(rows, row + token, a.window);
    }

    struct key_range range = walked(tile.any_visible, a.index_count);
    uint first = span_of(range.first) + (SPLIT_KV ? block_z * ATTENTION_WARPS + warp : 0);
    uint last = lesser(last_span(range), SPLIT_KV ? first : ~0u);
    struct softmax wholes[2] = {{-LARGEST_FLOAT, 0.0f}, {-LARGEST_FLOAT, 0.0f}};
    for (uint span = first; span <= last; span++) {
        struct result result;
        attend_span(&tile, range, span, &result);
        UNROLL
        for (uint i = 0; i < 2; i++)
            if (wanted[i])
                store_result(&tile, &result, i, span == first, &wholes[i],
                             partials + ((ulong)lines[i] * a.spans + span % a.spans) * PARTIAL_FLOATS);
    }
}

#endif
