/* What the kernels that are generated for row-wise operations call. */

INLINE float sigmoid(float x)
{
    return 1.0f / (1.0f + expf(-x));
}

INLINE float silu(float x)
{
    return x / (1.0f + expf(-x));
}

INLINE float softplus(float x)
{
    return x > 20.0f ? x : log1pf(expf(x));
}

INLINE int index_below(float x, uint limit)
{
    return x > 0.0f ? (x < (float)limit ? (int)x : (int)limit - 1) : 0;
}

/* Larger for a larger number. A NaN is below all numbers, and only 0 is below that. */
INLINE uint sort_key(float x)
{
    uint bits = float_bits(x + 0.0f);
    return x != x ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE float key_value(uint key)
{
    return bits_float(key >> 31 ? key & 0x7fffffff : ~key);
}

/* How many keys come before this one. Ties go to the earlier. */
INLINE uint rank_of(THREADGROUP const uint *keys, uint count, uint index)
{
    uint rank = 0, key = keys[index];
    for (uint i = 0; i < count; i++)
        rank += keys[i] > key || (keys[i] == key && i < index);
    return rank;
}

/* Zeroes the keys of all but the groups with the largest sums of their two best. `merits` is [groups]. */
INLINE void keep_best_groups(THREADGROUP uint *keys, THREADGROUP uint *merits, uint size, uint groups,
                             uint kept, uint thread_index, uint thread_count)
{
    for (uint group = thread_index; group < groups; group += thread_count) {
        uint best = 0, second = 0;
        for (uint i = group * size; i < (group + 1) * size; i++) {
            second = greater(second, lesser(keys[i], best));
            best = greater(best, keys[i]);
        }
        merits[group] = sort_key(key_value(best) + (size > 1 ? key_value(second) : 0.0f));
    }
    barrier();
    for (uint i = thread_index; i < groups * size; i += thread_count)
        if (rank_of(merits, groups, i / size) >= kept)
            keys[i] = 0;
    barrier();
}

INLINE void select_top_k(THREADGROUP const uint *keys, uint width, uint count, THREADGROUP int *indices,
                         uint thread_index, uint thread_count)
{
    for (uint i = thread_index; i < width; i += thread_count) {
        uint rank = rank_of(keys, width, i);
        if (rank < count)
            indices[rank] = (int)i;
    }
    barrier();
}

/* Lines start `pitch` apart, and their items are `step` apart. */
INLINE void normalise_lines(THREAD float *matrix, uint size, uint pitch, uint step, float epsilon)
{
    UNROLL
    for (uint line = 0; line < size; line++) {
        float sum = 0.0f;
        UNROLL
        for (uint i = 0; i < size; i++)
            sum += matrix[line * pitch + i * step];
        float factor = 1.0f / (sum + epsilon);
        UNROLL
        for (uint i = 0; i < size; i++)
            matrix[line * pitch + i * step] *= factor;
    }
}

/* One thread does this in its registers. */
INLINE void sinkhorn(THREADGROUP float *shared, THREAD float *matrix, uint size, uint iterations,
                     float epsilon)
{
    UNROLL
    for (uint i = 0; i < size * size; i++)
        matrix[i] = shared[i];
    for (uint iteration = 0; iteration < iterations; iteration++) {
        if (iteration > 0)
            normalise_lines(matrix, size, size, 1, epsilon);
        normalise_lines(matrix, size, 1, size, epsilon);
    }
    UNROLL
    for (uint i = 0; i < size * size; i++)
        shared[i] = matrix[i];
}
