#include "comm/reduce.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "base/floats.h"

#define AS_IT_IS(value) (value)
#define IS_NAN(value) (isnan(value) != 0)
#define NEVER(value) false

/* Defines a combine function. Signed items are added as `adder`, an unsigned type, so that they wrap.
 * Two NaNs are never added, since which one survives depends on how the compiler orders the operands.
 * A float has more than twice the digits of either half type, so rounding a sum twice does no harm. */
#define COMBINER(name, item, adder, widen, narrow, is_nan)                                                   \
    static void name(enum combination how, void *out, const void *left, const void *right, size_t count)     \
    {                                                                                                        \
        typedef item stored;                                                                                 \
        stored *result = out;                                                                                \
        const stored *a = left, *b = right;                                                                  \
        for (size_t i = 0; how == COMBINE_SUM && i < count; i++)                                             \
            result[i] = (stored)narrow((adder)widen(a[i]) + (is_nan(widen(a[i])) ? 0 : (adder)widen(b[i]))); \
        for (size_t i = 0; how == COMBINE_MAX && i < count; i++)                                             \
            result[i] = widen(a[i]) >= widen(b[i]) || is_nan(widen(a[i])) ? a[i] : b[i];                     \
        for (size_t i = 0; how == COMBINE_MIN && i < count; i++)                                             \
            result[i] = widen(a[i]) <= widen(b[i]) || is_nan(widen(a[i])) ? a[i] : b[i];                     \
    }

COMBINER(combine_f16, uint16_t, float, float_from_f16, f16_from_float, IS_NAN)
COMBINER(combine_bf16, uint16_t, float, float_from_bf16, bf16_from_float, IS_NAN)
COMBINER(combine_f32, float, float, AS_IT_IS, AS_IT_IS, IS_NAN)
COMBINER(combine_f64, double, double, AS_IT_IS, AS_IT_IS, IS_NAN)
COMBINER(combine_i8, int8_t, uint8_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_i16, int16_t, uint16_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_i32, int32_t, uint32_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_i64, int64_t, uint64_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_u8, uint8_t, uint8_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_u16, uint16_t, uint16_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_u32, uint32_t, uint32_t, AS_IT_IS, AS_IT_IS, NEVER)
COMBINER(combine_u64, uint64_t, uint64_t, AS_IT_IS, AS_IT_IS, NEVER)

const struct element_type ITEM_TYPES[TYPES] = {
    [YOKE_F16] = {"F16", 2, combine_f16}, [YOKE_BF16] = {"BF16", 2, combine_bf16},
    [YOKE_F32] = {"F32", 4, combine_f32}, [YOKE_F64] = {"F64", 8, combine_f64},
    [YOKE_I8] = {"I8", 1, combine_i8},    [YOKE_I16] = {"I16", 2, combine_i16},
    [YOKE_I32] = {"I32", 4, combine_i32}, [YOKE_I64] = {"I64", 8, combine_i64},
    [YOKE_U8] = {"U8", 1, combine_u8},    [YOKE_U16] = {"U16", 2, combine_u16},
    [YOKE_U32] = {"U32", 4, combine_u32}, [YOKE_U64] = {"U64", 8, combine_u64},
};
