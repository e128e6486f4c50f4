#include "comm/reduce.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "base/floats.h"

#define AS_IT_IS(value) (value)
#define IS_NAN(value) (isnan(value) != 0)
#define NEVER(value) false

/* Defines a reduce function. Signed items are added as `adder`, an unsigned type, so that they wrap.
 * Two NaNs are never added, since which one survives depends on how the compiler orders the operands.
 * A float has more than twice the digits of either half type, so rounding a sum twice does no harm. */
#define REDUCER(name, item, adder, widen, narrow, is_nan)                                                    \
    static void name(enum reduce_op how, void *out, const void *left, const void *right, size_t count)       \
    {                                                                                                        \
        typedef item stored;                                                                                 \
        stored *result = out;                                                                                \
        const stored *a = left, *b = right;                                                                  \
        for (size_t i = 0; how == REDUCE_SUM && i < count; i++)                                              \
            result[i] = (stored)narrow((adder)widen(a[i]) + (is_nan(widen(a[i])) ? 0 : (adder)widen(b[i]))); \
        for (size_t i = 0; how == REDUCE_MAX && i < count; i++)                                              \
            result[i] = widen(a[i]) >= widen(b[i]) || is_nan(widen(a[i])) ? a[i] : b[i];                     \
        for (size_t i = 0; how == REDUCE_MIN && i < count; i++)                                              \
            result[i] = widen(a[i]) <= widen(b[i]) || is_nan(widen(a[i])) ? a[i] : b[i];                     \
    }

REDUCER(reduce_f16, uint16_t, float, float_from_f16, f16_from_float, IS_NAN)
REDUCER(reduce_bf16, uint16_t, float, float_from_bf16, bf16_from_float, IS_NAN)
REDUCER(reduce_f32, float, float, AS_IT_IS, AS_IT_IS, IS_NAN)
REDUCER(reduce_f64, double, double, AS_IT_IS, AS_IT_IS, IS_NAN)
REDUCER(reduce_i8, int8_t, uint8_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_i16, int16_t, uint16_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_i32, int32_t, uint32_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_i64, int64_t, uint64_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_u8, uint8_t, uint8_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_u16, uint16_t, uint16_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_u32, uint32_t, uint32_t, AS_IT_IS, AS_IT_IS, NEVER)
REDUCER(reduce_u64, uint64_t, uint64_t, AS_IT_IS, AS_IT_IS, NEVER)

const struct element_type ITEM_TYPES[TYPES] = {
    [YOKE_F16] = {"F16", 2, reduce_f16}, [YOKE_BF16] = {"BF16", 2, reduce_bf16},
    [YOKE_F32] = {"F32", 4, reduce_f32}, [YOKE_F64] = {"F64", 8, reduce_f64},
    [YOKE_I8] = {"I8", 1, reduce_i8},    [YOKE_I16] = {"I16", 2, reduce_i16},
    [YOKE_I32] = {"I32", 4, reduce_i32}, [YOKE_I64] = {"I64", 8, reduce_i64},
    [YOKE_U8] = {"U8", 1, reduce_u8},    [YOKE_U16] = {"U16", 2, reduce_u16},
    [YOKE_U32] = {"U32", 4, reduce_u32}, [YOKE_U64] = {"U64", 8, reduce_u64},
};
