/* Kernels are written in the part of C that CUDA and Metal share. A target's prelude supplies the rest:
 *
 *     KERNEL(name, most_threads)    declares one
 *     BEGIN_KERNEL                  comes first in it, and gives thread_index, thread_count, block_x to
 * block_z BUFFER, ARGUMENTS, SHARED     declare a buffer by its index, the arguments, and shared memory
 *     DEVICE, THREADGROUP, THREAD   say where a pointer leads
 *     COHERENT                      says that the host uses that memory meanwhile
 *     TABLE                         declares constants outside a kernel
 *     barrier()                     for all threads of a block
 *     shuffle_xor_word(word, mask)  for all lanes of a warp
 *     mma_bf16, mma_f16             add a 16 x 16 matrix times a 16 x 8 one to F32 sums, for all lanes too
 *     publish_stores()              follows stores that the host reads once a later kernel raises a flag
 *     FLUSHES_SUBNORMALS            is defined where F32 and BF16 have none
 *     flag_load, flag_store         for words that several threads or the host may write
 *     system_fence, load_streaming, words2, words4, and the conversions between F32, F16 and BF16
 *
 * A lane with fragment_row g and fragment_column c holds, as pairs in a word:
 *
 *     a[0], a[1]   rows g and g + 8 at k = 2c and 2c + 1;  a[2], a[3] the same at k + 8
 *     b0, b1       column g at those k, and at k + 8
 *     sums[0..3]   rows g and g + 8, each at columns 2c and 2c + 1
 *
 * There are no doubles, no recursion and no atomics, and a block never waits for another. */

#define LARGEST_FLOAT 3.402823466e38f
#define MINUS_INFINITY bits_float(0xff800000)

INLINE uint lesser(uint a, uint b)
{
    return a < b ? a : b;
}

INLINE uint greater(uint a, uint b)
{
    return a > b ? a : b;
}

INLINE float maximum(float a, float b)
{
    return a > b ? a : b;
}

INLINE bool is_finite(float x)
{
    return (float_bits(x) & 0x7f800000) != 0x7f800000;
}

INLINE float shuffle_xor(float x, uint mask)
{
    return bits_float(shuffle_xor_word(float_bits(x), mask));
}

INLINE float combine(float a, float b, bool largest)
{
    return largest ? maximum(a, b) : a + b;
}

/* These give all who take part the sum, or the largest. The first is for the lanes of one fragment_row. */
INLINE float quad_reduce(float x, bool largest)
{
    x = combine(x, shuffle_xor(x, QUAD_LOW_BIT), largest);
    return combine(x, shuffle_xor(x, QUAD_HIGH_BIT), largest);
}

INLINE float warp_reduce(float x, bool largest)
{
    UNROLL
    for (uint mask = WARP_LANES / 2; mask > 0; mask /= 2)
        x = combine(x, shuffle_xor(x, mask), largest);
    return x;
}

/* `scratch` has a float for each warp. */
INLINE float block_reduce(float x, bool largest, THREADGROUP float *scratch, uint thread_index,
                          uint thread_count)
{
    x = warp_reduce(x, largest);
    if (thread_index % WARP_LANES == 0)
        scratch[thread_index / WARP_LANES] = x;
    barrier();
    x = scratch[0];
    for (uint warp = 1; warp < thread_count / WARP_LANES; warp++)
        x = combine(x, scratch[warp], largest);
    barrier();
    return x;
}

/* Gives two numbers as BF16s, and leaves what the rounding lost. Three such terms add up to an F32, which is
 * how --precise and routers use the matrix units. */
INLINE uint next_term(THREAD float *low, THREAD float *high)
{
    uint pair = bf16x2_from_floats(*low, *high);
    *low -= bits_float(pair << 16);
    *high -= bits_float(pair & 0xffff0000);
    return pair;
}

/* A NaN stays one. */
INLINE float f16_saturated(float x)
{
    return x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x;
}

/* Two numbers for a matrix instruction: as F16s, or as their next BF16 term. */
INLINE uint next_operand(THREAD float *x, bool is_f16)
{
    return is_f16 ? f16x2_from_floats(f16_saturated(x[0]), f16_saturated(x[1])) : next_term(&x[0], &x[1]);
}

/* An operand's lines are [terms][line_words] words of two numbers. `word` counts those of one term. */
INLINE void store_operand(DEVICE uint *operand, uint word, uint line_words, uint terms, bool is_f16,
                          THREAD float *x)
{
    DEVICE uint *line = operand + (ulong)(word / line_words) * terms * line_words;
    UNROLL
    for (uint term = 0; term < terms; term++)
        line[term * line_words + word % line_words] = next_operand(x, is_f16);
}

/* Hadamard's transform over each `size` numbers of a chunk, of which each lane has two neighbours. */
INLINE void hadamard(THREAD float *x, uint size, uint lane)
{
    if (size < 2)
        return;
    float sum = x[0] + x[1];
    x[1] = x[0] - x[1];
    x[0] = sum;
    UNROLL
    for (uint mask = 1; 2 * mask < size; mask *= 2) {
        UNROLL
        for (uint i = 0; i < 2; i++) {
            float other = shuffle_xor(x[i], mask);
            x[i] = lane & mask ? other - x[i] : x[i] + other;
        }
    }
}

INLINE void load_four(DEVICE const void *from, THREAD uint *words)
{
    words4 four = *(DEVICE const words4 *)from;
    words[0] = four.x;
    words[1] = four.y;
    words[2] = four.z;
    words[3] = four.w;
}

/* A negative token stands for one that the device has sampled. */
INLINE uint token_at(DEVICE const struct step_row *rows, DEVICE const uint *sampled, uint row)
{
    int token = rows[row].token;
    return token < 0 ? sampled[(uint)(-1 - token) % HEAD_ROWS] : (uint)token;
}
