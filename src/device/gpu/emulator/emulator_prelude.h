/* The kernel language on the host. kernels/common.h describes it. Each thread of a block is a fiber. */

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#define bool _Bool
#define true 1
#define false 0

typedef struct __attribute__((aligned(8), may_alias)) {
    uint x, y;
} words2;

typedef struct __attribute__((aligned(16), may_alias)) {
    uint x, y, z, w;
} words4;

float expf(float), logf(float), log1pf(float), tanhf(float), sinf(float), cosf(float);
#define sqrtf __builtin_sqrtf
#define floorf __builtin_floorf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf

#define DEVICE
#define THREADGROUP
#define THREAD
#define TABLE static const
#define COHERENT
#define UNROLL
#define INLINE static inline

#define KERNEL(name, most_threads)                                                                           \
    static void name##_body(char *const *buffers, const uint *arguments, uint thread_index,                  \
                            uint thread_count, uint block_x, uint block_y, uint block_z);                    \
    const uint name##_most_threads = most_threads;                                                           \
    UNCHECKED void name##_entry(struct emulator_block *block)                                                \
    {                                                                                                        \
        running = block;                                                                                     \
        name##_body(block->buffers, block->arguments, block->thread, block->threads, block->index[0],        \
                    block->index[1], block->index[2]);                                                       \
    }                                                                                                        \
    static void name##_body(char *const *buffers, const uint *arguments, uint thread_index,                  \
                            uint thread_count, uint block_x, uint block_y, uint block_z)

#define BEGIN_KERNEL (void)0
#define BUFFER(type, name, index) type *name = (type *)buffers[index]
#define ARGUMENTS(type, name) const type name = *(const type *)arguments
#define SHARED(type, name, count) type *name = (type *)shared_array(__COUNTER__, (count) * sizeof(type))

INLINE uint float_bits(float x)
{
    return (union {
               float number;
               uint bits;
           }){.number = x}
        .bits;
}

INLINE float bits_float(uint bits)
{
    return (union {
               float number;
               uint bits;
           }){.bits = bits}
        .number;
}

INLINE uint bf16_bits(float x)
{
    uint bits = float_bits(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint f16_bits(float x)
{
    uint sign = float_bits(x) >> 16 & 0x8000, rest = float_bits(x) & 0x7fffffff;
    uint subnormal = float_bits(bits_float(rest) + 0.5f) - float_bits(0.5f);
    uint normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    return x != x ? 0x7fff : sign | (rest < 113u << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00);
}

#define F16_VALUE(half)                                                                                      \
    (((half)&0x7fff) < 0x400                                                                                 \
         ? (float)((half)&0x3ff) * ((half)&0x8000 ? -0x1p-24f : 0x1p-24f)                                    \
         : BITS_VALUE(((half)&0x8000) << 16 |                                                                \
                      ((((half)&0x7fff) << 13) + ((((half)&0x7c00) == 0x7c00 ? 224u : 112u) << 23))))
#define BITS_VALUE(word)                                                                                     \
    ((union {                                                                                                \
         float number;                                                                                       \
         uint bits;                                                                                          \
     }){.bits = (word)}                                                                                      \
         .number)

INLINE float f16_float(uint half)
{
    return F16_VALUE(half);
}

INLINE uint bf16x2_from_floats(float low, float high)
{
    return bf16_bits(low) | bf16_bits(high) << 16;
}

INLINE uint f16x2_from_floats(float low, float high)
{
    return f16_bits(low) | f16_bits(high) << 16;
}

/* In doubles, since a subnormal float takes some processors a hundred times as long. */
INLINE uint bf16x2_multiply(uint a, uint b)
{
    return bf16x2_from_floats((float)((double)bits_float(a << 16) * bits_float(b << 16)),
                              (float)((double)bits_float(a & 0xffff0000) * bits_float(b & 0xffff0000)));
}

#define publish_stores() (void)0
#define load_streaming(pointer) (*(pointer))

UNCHECKED static uint flag_load(const uint *word)
{
    uint value = *(const volatile uint *)word;
    __asm__ volatile("" ::: "memory");
    return value;
}

UNCHECKED static void flag_store(uint *word, uint value)
{
    *(volatile uint *)word = value;
}

UNCHECKED static void system_fence(void)
{
#ifdef __x86_64__
    __asm__ volatile("mfence" ::: "memory");
#else
    __asm__ volatile("dmb ish" ::: "memory");
#endif
}

UNCHECKED static void spin_pause(void)
{
    running->pause();
}

UNCHECKED static void barrier(void)
{
    running->stop(running, STOP_BARRIER);
}

#define fragment_row(lane) ((lane) / 4)
#define fragment_column(lane) ((lane) % 4)
#define QUAD_LOW_BIT 1
#define QUAD_HIGH_BIT 2

UNCHECKED static uint shuffle_xor_word(uint word, uint mask)
{
    struct emulator_block *block = running;
    uint lane = block->thread % WARP_LANES;
    block->operands[lane][0] = word;
    for (uint i = 0; lane == WARP_LANES - 1 && i < WARP_LANES; i++)
        block->shuffled[i] = block->operands[i][0];
    block->stop(block, STOP_SHUFFLE);
    return block->shuffled[lane ^ mask];
}

/* The fragments are those of PTX's mma.m16n8k16. */
UNCHECKED static void multiply_fragments(struct emulator_block *block, bool f16)
{
    typedef float row __attribute__((vector_size(8 * sizeof(float)), aligned(4)));
    float items[WARP_LANES * 6][2];
    const uint *words = block->operands[0];
    for (uint i = 0; !f16 && i < WARP_LANES * 6; i++) {
        items[i][0] = BITS_VALUE(words[i] << 16);
        items[i][1] = BITS_VALUE(words[i] & 0xffff0000);
    }
    for (uint i = 0; f16 && i < WARP_LANES * 6; i++) {
        items[i][0] = F16_VALUE(words[i]);
        items[i][1] = F16_VALUE(words[i] >> 16);
    }
    row b[16];
    for (uint k = 0; k < 16; k++)
        for (uint n = 0; n < 8; n++)
            b[k][n] = items[(4 * n + k % 8 / 2) * 6 + 4 + k / 8][k % 2];
    for (uint m = 0; m < 8; m++) {
        row upper = {0}, lower = {0};
#pragma GCC unroll 16
        for (uint k = 0; k < 16; k++) {
            upper += items[(4 * m + k % 8 / 2) * 6 + k / 8 * 2][k % 2] * b[k];
            lower += items[(4 * m + k % 8 / 2) * 6 + k / 8 * 2 + 1][k % 2] * b[k];
        }
        *(row *)block->products[m] = upper;
        *(row *)block->products[m + 8] = lower;
    }
}

UNCHECKED static void mma(float *sums, const uint *a, uint b0, uint b1, bool f16)
{
    struct emulator_block *block = running;
    uint lane = block->thread % WARP_LANES, *operands = block->operands[lane];
    for (uint i = 0; i < 4; i++)
        operands[i] = a[i];
    operands[4] = b0;
    operands[5] = b1;
    if (lane == WARP_LANES - 1)
        multiply_fragments(block, f16);
    block->stop(block, f16 ? STOP_MMA_F16 : STOP_MMA_BF16);
    for (uint i = 0; i < 4; i++)
        sums[i] += block->products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

#define mma_bf16(sums, a, b0, b1, lane) mma(sums, a, b0, b1, false)
#define mma_f16(sums, a, b0, b1, lane) mma(sums, a, b0, b1, true)
