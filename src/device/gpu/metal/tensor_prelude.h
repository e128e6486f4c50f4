/* The M5's Neural Accelerators, in Metal 4.0. This follows metal_prelude.h only in the kernels that use them,
 * since it may well fail to compile.
 *
 * A cooperative tensor is made of pieces of 16 x 16, in which a lane has rows g and g + 8 at columns 4c to
 * 4c + 3. Apple does not promise that either. */

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

/* The token whose input a lane gives as tile t, so that it gets the sums of mma_bf16. */
#define wide_token(t, g) ((t) / 2 * 16 + (g) % 4 / 2 * 8 + (t) % 2 * 4 + (g) / 4 * 2 + (g) % 2)

#define bfloat_at(pair, item) as_type<bfloat>((ushort)((pair) >> 16 * (item)))

/* As mma_bf16, for four tiles of tokens: `sums` is [4][4], and `b` is [4][2]. */
INLINE void mma_bf16_wide(thread float *sums, thread const uint *a, thread const uint *b)
{
    constexpr auto shape = mpp::tensor_ops::matmul2d_descriptor(
        16, 32, 16, false, true, true, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
    mpp::tensor_ops::matmul2d<shape, metal::execution_simdgroup> product;
    auto weights = product.template get_left_input_cooperative_tensor<bfloat, bfloat, float>();
    auto inputs = product.template get_right_input_cooperative_tensor<bfloat, bfloat, float>();
    auto totals =
        product.template get_destination_cooperative_tensor<decltype(weights), decltype(inputs), float>();
    UNROLL
    for (ushort i = 0; i < 8; i++)
        weights[i] = bfloat_at(a[i / 4 + i % 4 / 2 * 2], i % 2);
    UNROLL
    for (ushort i = 0; i < 16; i++) {
        inputs[i] = bfloat_at(b[i / 2], i % 2);
        totals[i] = sums[i / 8 * 8 + i % 4 / 2 * 4 + i % 8 / 4 * 2 + i % 2];
    }
    product.run(weights, inputs, totals);
    UNROLL
    for (ushort i = 0; i < 16; i++)
        sums[i / 8 * 8 + i % 4 / 2 * 4 + i % 8 / 4 * 2 + i % 2] = totals[i];
}
