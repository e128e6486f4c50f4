/* The least that any kernel must do, for measuring a GPU's limits. Neither writes unless its result is one
 * that it never is, which only keeps the compiler from dropping the work. */

#define THREADS 256

KERNEL(read_memory, THREADS)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE uint, out, 0);
    BUFFER(DEVICE const words4, memory, 1);
    ARGUMENTS(uint, rounds);
    uint folded = 0;
    memory += (ulong)block_x * rounds * 4 * THREADS + thread_index;
    for (uint round = 0; round < rounds; round++, memory += 4 * THREADS) {
        UNROLL
        for (uint i = 0; i < 4; i++) {
            words4 four = load_streaming(memory + i * THREADS);
            folded += four.x ^ four.y ^ four.z ^ four.w;
        }
    }
    if (folded == 0x9e3779b9)
        flag_store(out, folded);
}

KERNEL(multiply_only, THREADS)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE uint, out, 0);
    ARGUMENTS(uint, rounds);
    uint a[4] = {thread_index, thread_index, thread_index, thread_index};
    float sums[8][4] = {{0.0f}}, total = 0.0f;
    for (uint round = 0; round < rounds; round++) {
        UNROLL
        for (uint i = 0; i < 8; i++)
            mma_bf16(sums[i], a, i, round, thread_index % WARP_LANES);
    }
    UNROLL
    for (uint i = 0; i < 8; i++)
        total += sums[i][0];
    if (total < 0.0f)
        flag_store(out, 0);
}
