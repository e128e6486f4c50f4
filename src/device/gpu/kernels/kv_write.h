/* Stores a step's keys and values. A warp takes one chunk of one entry. */

/* A warp holds a chunk as two neighbouring numbers in each lane. */
INLINE void load_pair(DEVICE const float *line, uint width, uint index, THREAD float *x)
{
    x[0] = index < width ? line[index] : 0.0f;
    x[1] = index + 1 < width ? line[index + 1] : 0.0f;
}

/* A masked key still meets a weight of zero, so the cache holds only finite numbers. */
INLINE float bounded(float x, float limit)
{
    return fabsf(x) < limit ? x : x < 0.0f ? -limit : limit;
}

#if KV_BITS < 16
/* The first of the numbers that are furthest from zero gets the lowest code. */
INLINE void store_quantized(DEVICE uchar *entry, uint chunk, uint lane, THREAD float *x)
{
    hadamard(x, HADAMARD, lane);
    float largest = warp_reduce(maximum(fabsf(x[0]), fabsf(x[1])), true),
          middle = (float)(1 << (KV_BITS - 1));
    float own = fabsf(x[0]) == largest ? x[0] : x[1];
    uint first = (uint)warp_reduce(
        fabsf(own) == largest ? (float)(2 * (WARP_LANES - lane) + (own < 0.0f)) : 0.0f, true);
    uint scale = largest > 1e-30f ? bf16x2_from_floats((first % 2 ? largest : -largest) / middle, 0.0f) : 0;
    float inverse = scale ? 1.0f / bits_float(scale << 16) : 0.0f;
    uint codes = 0;
    UNROLL
    for (uint i = 0; i < 2; i++)
        codes |= lesser((uint)maximum(x[i] * inverse + (middle + 0.5f), 0.0f), (1u << KV_BITS) - 1)
                 << i * KV_BITS;
    if (KV_BITS == 8)
        ((DEVICE ushort *)entry)[chunk * WARP_LANES + lane] = (ushort)codes;
    else
        entry[chunk * WARP_LANES + lane] = (uchar)codes;
    if (lane == 0)
        ((DEVICE ushort *)(entry + ENTRY_CHUNKS * CHUNK_BYTES))[chunk] = (ushort)scale;
}
#endif

KERNEL(kv_write, ATTENTION_WARPS *WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE uchar, pages, 0);
    BUFFER(DEVICE const float, keys, 1);
    BUFFER(DEVICE const float, values, 2);
    BUFFER(DEVICE const struct step_row, rows, 3);
    ARGUMENTS(struct attention_arguments, a);
    uint lane = thread_index % WARP_LANES, item = block_x * ATTENTION_WARPS + thread_index / WARP_LANES;
    uint line = item / ENTRY_CHUNKS, chunk = item % ENTRY_CHUNKS, row = line / a.heads;
    if (line >= a.lines || (cache_position(rows, row) + 1) % STRIDE != 0)
        return;
    float x[2], limit = KV_BITS == 16 ? 65504.0f : 1e30f;
    if (chunk < KEY_CHUNKS)
        load_pair(keys + (ulong)line * KEY_DIM, KEY_DIM, chunk * CHUNK + 2 * lane, x);
    else
        load_pair(values + (ulong)line * VALUE_DIM, VALUE_DIM, (chunk - KEY_CHUNKS) * CHUNK + 2 * lane, x);
    x[0] = bounded(x[0], limit);
    x[1] = bounded(x[1], limit);
    DEVICE uchar *entry = pages + entry_offset(rows, rows[row].tables[CACHE_GROUP], a.page_units,
                                               line % a.heads, cache_position(rows, row) / STRIDE);
#if KV_BITS == 32
    ((DEVICE float *)entry)[chunk * CHUNK + 2 * lane] = x[0];
    ((DEVICE float *)entry)[chunk * CHUNK + 2 * lane + 1] = x[1];
#elif KV_BITS == 16
    ((DEVICE uint *)entry)[chunk * WARP_LANES + lane] = f16x2_from_floats(x[0], x[1]);
#else
    store_quantized(entry, chunk, lane, x);
#endif
}
