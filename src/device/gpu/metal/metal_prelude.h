/* The kernel language on Metal 3.2, from the M1 on. kernels/common.h describes it. The runtime defines
 * SYSTEM_COHERENCE where the compiler has Apple's undocumented way to share memory with a running host. */

#ifdef SYSTEM_COHERENCE
#pragma METAL internals : enable
#endif
#include <metal_stdlib>
#pragma METAL fp contract(off)

typedef uint2 words2;
typedef uint4 words4;

#define DEVICE device
#define THREADGROUP threadgroup
#define THREAD thread
#define TABLE constant
#define UNROLL _Pragma("clang loop unroll(full)")
#define INLINE static inline __attribute__((always_inline))
#define FLUSHES_SUBNORMALS

#ifdef SYSTEM_COHERENCE
#define COHERENT volatile coherent(system)
#define system_fence()                                                                                       \
    metal::atomic_thread_fence(metal::mem_flags::mem_device, metal::memory_order_seq_cst,                    \
                               static_cast<metal::thread_scope>(3))
#else
#define COHERENT volatile
#define system_fence() (void)0
#endif

#define flag_load(word) (*(COHERENT DEVICE const uint *)(word))
#define flag_store(word, value) (*(COHERENT DEVICE uint *)(word) = (value))
#define publish_stores system_fence
#define spin_pause() (void)0

struct argument_words {
    uint words[MOST_KERNEL_ARGUMENTS];
};

/* The indices are those of enum binding in command_buffers.c. */
#define KERNEL(name, most_threads)                                                                           \
    [[max_total_threads_per_threadgroup(most_threads)]] kernel void name(                                    \
        device uchar *buffer_0 [[buffer(0)]], device uchar *buffer_1 [[buffer(1)]],                          \
        device uchar *buffer_2 [[buffer(2)]], device uchar *buffer_3 [[buffer(3)]],                          \
        device uchar *buffer_4 [[buffer(4)]], device uchar *buffer_5 [[buffer(5)]],                          \
        device uchar *buffer_6 [[buffer(6)]], device uchar *buffer_7 [[buffer(7)]],                          \
        device uchar *buffer_8 [[buffer(8)]], device uchar *buffer_9 [[buffer(9)]],                          \
        device uchar *buffer_10 [[buffer(10)]], device uchar *buffer_11 [[buffer(11)]],                      \
        device uchar *buffer_12 [[buffer(12)]], device uchar *buffer_13 [[buffer(13)]],                      \
        device uchar *buffer_14 [[buffer(14)]], device uchar *buffer_15 [[buffer(15)]],                      \
        device uchar *buffer_16 [[buffer(16)]], device uchar *buffer_17 [[buffer(17)]],                      \
        device uchar *buffer_18 [[buffer(18)]], device uchar *buffer_19 [[buffer(19)]],                      \
        device uchar *buffer_20 [[buffer(20)]], device uchar *buffer_21 [[buffer(21)]],                      \
        device uchar *buffer_22 [[buffer(22)]], device uchar *buffer_23 [[buffer(23)]],                      \
        device const uint *halt [[buffer(24)]], constant struct argument_words &given [[buffer(25)]],        \
        uint3 block_position [[threadgroup_position_in_grid]], uint3 block_size [[threads_per_threadgroup]], \
        uint thread_index [[thread_index_in_threadgroup]])

/* Threadgroup memory can be declared only in the kernel function itself, so no wrapper can do this. */
#define BEGIN_KERNEL                                                                                         \
    if (*(volatile device const uint *)halt)                                                                 \
        return;                                                                                              \
    const uint block_x = block_position.x, block_y = block_position.y, block_z = block_position.z,           \
               thread_count = block_size.x

#define BUFFER(type, name, index) type *name = (type *)buffer_##index
#define ARGUMENTS(type, name) const type name = arguments_as<type>(given)
#define SHARED(type, name, count) threadgroup type name[count]

template <typename T> INLINE T arguments_as(constant struct argument_words &given)
{
    union {
        uint words[MOST_KERNEL_ARGUMENTS];
        T value;
    } copy;
    UNROLL
    for (uint i = 0; i < MOST_KERNEL_ARGUMENTS; i++)
        copy.words[i] = given.words[i];
    return copy.value;
}

#define barrier() metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device)
#define shuffle_xor_word(word, mask) metal::simd_shuffle_xor((uint)(word), (ushort)(mask))
#define float_bits(x) as_type<uint>((float)(x))
#define bits_float(bits) as_type<float>((uint)(bits))
#define load_streaming(pointer) (*(pointer))

#define expf metal::precise::exp
#define logf metal::precise::log
#define tanhf metal::precise::tanh
#define sinf metal::precise::sin
#define cosf metal::precise::cos
#define sqrtf metal::precise::sqrt
#define floorf metal::floor
#define fabsf metal::fabs
#define fmaf metal::fma

/* Metal lacks it. The quotient undoes the rounding of the sum. */
INLINE float log1pf(float x)
{
    float sum = 1.0f + x;
    return sum == 1.0f ? x : logf(sum) * (x / (sum - 1.0f));
}

INLINE float f16_float(uint bits)
{
    return (float)as_type<half>((ushort)bits);
}

INLINE uint f16x2_from_floats(float low, float high)
{
    return (uint)as_type<ushort>((half)low) | (uint)as_type<ushort>((half)high) << 16;
}

INLINE uint bf16x2_from_floats(float low, float high)
{
    return (uint)as_type<ushort>((bfloat)low) | (uint)as_type<ushort>((bfloat)high) << 16;
}

/* A lane's two elements of a simdgroup_matrix. Apple does not promise this, so the self-test checks it. */
#define fragment_row(lane) (((lane) >> 2 & 4) | ((lane) >> 1 & 3))
#define fragment_column(lane) (((lane) >> 2 & 2) | ((lane)&1))
#define QUAD_LOW_BIT 1
#define QUAD_HIGH_BIT 8

typedef metal::simdgroup_matrix<float, 8, 8> matrix8x8;

INLINE matrix8x8 matrix_of(float first, float second)
{
    matrix8x8 matrix;
    matrix.thread_elements()[0] = first;
    matrix.thread_elements()[1] = second;
    return matrix;
}

INLINE float operand_float(uint pair, uint item, bool is_f16)
{
    return is_f16 ? f16_float(pair >> 16 * item) : bits_float(item ? pair & 0xffff0000 : pair << 16);
}

/* Four products of 8 x 8. Metal wants the second operand with k along its rows, so the lanes transpose it. */
INLINE void multiply_accumulate(thread float *sums, thread const uint *a, uint b0, uint b1, uint lane,
                                bool is_f16)
{
    uint g = fragment_row(lane), c = fragment_column(lane);
    uint source = (c & 2) << 3 | (c & 1) << 2 | (g & 4) << 1 | (g >> 1 & 1); /* has column 2c at k = g */
    uint2 own;
    own.x = b0;
    own.y = b1;
    uint2 even = metal::simd_shuffle(own, (ushort)source),
          odd = metal::simd_shuffle(own, (ushort)(source + 2));
    matrix8x8 b[2] = {matrix_of(operand_float(even.x, g % 2, is_f16), operand_float(odd.x, g % 2, is_f16)),
                      matrix_of(operand_float(even.y, g % 2, is_f16), operand_float(odd.y, g % 2, is_f16))};
    matrix8x8 totals[2] = {matrix_of(sums[0], sums[1]), matrix_of(sums[2], sums[3])};
    UNROLL
    for (uint i = 0; i < 4; i++)
        metal::simdgroup_multiply_accumulate(
            totals[i % 2], matrix_of(operand_float(a[i], 0, is_f16), operand_float(a[i], 1, is_f16)),
            b[i / 2], totals[i % 2]);
    UNROLL
    for (uint i = 0; i < 4; i++)
        sums[i] = totals[i / 2].thread_elements()[i % 2];
}

#define mma_bf16(sums, a, b0, b1, lane) multiply_accumulate(sums, a, b0, b1, lane, false)
#define mma_f16(sums, a, b0, b1, lane) multiply_accumulate(sums, a, b0, b1, lane, true)
