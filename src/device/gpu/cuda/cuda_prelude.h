/* The kernel language on CUDA, from sm_80 on. kernels/common.h describes it. */

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long ulong;
typedef uint2 words2;
typedef uint4 words4;

#define DEVICE
#define THREADGROUP
#define THREAD
#define TABLE static __device__ const
#define COHERENT volatile
#define UNROLL _Pragma("unroll")
#define INLINE static __device__ __forceinline__

/* As struct cuda_parameters on the host. */
struct parameters {
    char *buffers[MOST_KERNEL_BUFFERS];
    const uint *halt;
    uint arguments[MOST_KERNEL_ARGUMENTS];
};

#define KERNEL(name, most_threads)                                                                           \
    INLINE void name##_body(const parameters &given, uint thread_index, uint thread_count, uint block_x,     \
                            uint block_y, uint block_z);                                                     \
    extern "C" __global__ void __launch_bounds__(most_threads, 1) name(const parameters given)               \
    {                                                                                                        \
        if (!given.halt || *given.halt == 0)                                                                 \
            name##_body(given, threadIdx.x, blockDim.x, blockIdx.x, blockIdx.y, blockIdx.z);                 \
    }                                                                                                        \
    INLINE void name##_body(const parameters &given, uint thread_index, uint thread_count, uint block_x,     \
                            uint block_y, uint block_z)

#define BEGIN_KERNEL (void)0
#define BUFFER(type, name, index) type *name = (type *)given.buffers[index]
#define ARGUMENTS(type, name) const type name = *(const type *)given.arguments
#define SHARED(type, name, count) __shared__ __align__(16) type name[count]

#define barrier __syncthreads
#define system_fence __threadfence_system
#define publish_stores() (void)0
#define float_bits __float_as_uint
#define bits_float __uint_as_float
#define load_streaming __ldcs

#define fragment_row(lane) ((lane) / 4)
#define fragment_column(lane) ((lane) % 4)
#define QUAD_LOW_BIT 1
#define QUAD_HIGH_BIT 2

INLINE uint shuffle_xor_word(uint word, uint mask)
{
    return __shfl_xor_sync(0xffffffff, word, mask);
}

INLINE uint flag_load(const uint *word)
{
    return *(const volatile uint *)word;
}

INLINE void flag_store(uint *word, uint value)
{
    *(volatile uint *)word = value;
}

/* Reading host memory takes most of a turn's time. */
INLINE void spin_pause()
{
    __nanosleep(200);
}

INLINE float f16_float(uint half)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)half));
    return value;
}

INLINE uint f16x2_from_floats(float low, float high)
{
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE uint bf16x2_from_floats(float low, float high)
{
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* sm_80 has no plain product of BF16s. Adding -0 changes nothing. */
INLINE uint bf16x2_multiply(uint a, uint b)
{
    uint pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));
    return pair;
}

#define MMA(name, type)                                                                                      \
    INLINE void name(float *sums, const uint *a, uint b0, uint b1, uint lane)                                \
    {                                                                                                        \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                          \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                        \
    }

MMA(mma_bf16, "bf16")
MMA(mma_f16, "f16")
