/* The one form of matmul2d that yoke uses. It follows metal_stdlib. */
/* clang-format off */
#if __METAL_VERSION__ < 400
#error "tensors need Metal 4.0"
#endif

namespace metal
{
struct execution_simdgroup;
}

namespace mpp
{
namespace tensor_ops
{
/* Apple's is a struct, which C++17 does not take as a template's argument. */
struct matmul2d_descriptor {
    enum class mode { multiply, multiply_accumulate };
    bool is_known;
    constexpr matmul2d_descriptor(int m, int n, int k, bool transposes_left, bool transposes_right, bool is_relaxed,
                                  mode how)
        : is_known(m == 16 && n == 32 && k == 16 && !transposes_left && transposes_right && is_relaxed &&
                   how == mode::multiply_accumulate) {}
    constexpr operator bool() const { return is_known; }
};

template <typename T, int Count> struct cooperative_tensor {
    T elements[Count];
    thread T &operator[](ushort index) thread BODY(return elements[index];)
};

/* Element i of a lane is in piece i / 8 of 16 x 16, at row LANE_ROW + i % 8 / 4 * 8 and column 4 * LANE_QUAD +
 * i % 4. The pieces of the transposed operand and of the result lie along n. */
template <bool IsKnown, typename Scope> struct matmul2d {
    static_assert(IsKnown, "the layout is known only for this shape");
    template <typename L, typename R, typename D>
    cooperative_tensor<L, 8> get_left_input_cooperative_tensor() thread BODY(return {};)
    template <typename L, typename R, typename D>
    cooperative_tensor<R, 16> get_right_input_cooperative_tensor() thread BODY(return {};)
    template <typename L, typename R, typename D>
    cooperative_tensor<D, 16> get_destination_cooperative_tensor() thread BODY(return {};)

    UNCHECKED void run(thread cooperative_tensor<bfloat, 8> &left, thread cooperative_tensor<bfloat, 16> &right,
                       thread cooperative_tensor<float, 16> &destination) thread BODY(
        struct simd_group *group = &simd_group;
        uint first_row = LANE_ROW, first_column = 4 * LANE_QUAD;
        for (uint i = 0; i < 16; i++) {
            uint row = first_row + i % 8 / 4 * 8, column = first_column + i % 4;
            group->left[row][column] = (float)left.elements[i % 8];
            group->right[column][i / 8 * 16 + row] = (float)right.elements[i];
            group->addend[row][i / 8 * 16 + column] = destination.elements[i];
        }
        multiply_in_group<16, 32, 16>(group);
        for (uint i = 0; i < 16; i++)
            destination.elements[i] = group->result[first_row + i % 8 / 4 * 8][i / 8 * 16 + first_column + i % 4];
    )
};
}
}
/* clang-format on */
