#include "weights/dtype.h"

#include <math.h>

#include "base/memory.h"

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [DTYPE_OTHER] = {"an unsupported type", 0},
    [DTYPE_F32] = {"F32", 4},
    [DTYPE_F16] = {"F16", 2},
    [DTYPE_BF16] = {"BF16", 2},
    [DTYPE_E4M3] = {"F8_E4M3", 1},
    [DTYPE_E8M0] = {"F8_E8M0", 1},
    [DTYPE_U8] = {"U8", 1},
    [DTYPE_U32] = {"U32", 4},
    [DTYPE_I32] = {"I32", 4},
    [DTYPE_I8] = {"I8", 1},
    [DTYPE_I64] = {"I64", 8},
};

enum dtype dtype_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (strcmp(name, dtypes[i].name) == 0)
            return (enum dtype)i;
    return DTYPE_OTHER;
}

enum dtype dtype_of_torch(const char *name)
{
    return strcmp(name, "float32") == 0 ? DTYPE_F32 : strcmp(name, "float16") == 0 ? DTYPE_F16 : DTYPE_BF16;
}

const char *dtype_name(enum dtype dtype)
{
    return dtypes[dtype].name;
}

size_t dtype_size(enum dtype dtype)
{
    return dtypes[dtype].size;
}

float dtype_load(enum dtype dtype, const void *array, size_t index)
{
    const uint8_t *bytes = array;
    uint32_t word;
    uint16_t half;
    switch (dtype) {
    case DTYPE_F32:
        memcpy(&word, bytes + 4 * index, 4);
        return float_from_bits(word);
    case DTYPE_F16:
    case DTYPE_BF16:
        memcpy(&half, bytes + 2 * index, 2);
        return dtype == DTYPE_F16 ? float_from_f16(half) : float_from_bf16(half);
    case DTYPE_E4M3:
        return float_from_f16(f16_from_e4m3(bytes[index])) * 256;
    case DTYPE_E8M0:
        return bytes[index] ? float_from_bits((uint32_t)bytes[index] << 23) : 0x1p-127f;
    default:
        return bytes[index];
    }
}

void dtype_store(enum dtype dtype, void *array, size_t index, float value)
{
    uint8_t *bytes = array;
    uint32_t sign = float_bits(value) >> 31;
    uint16_t half;
    switch (dtype) {
    case DTYPE_F32:
        memcpy(bytes + 4 * index, &value, 4);
        return;
    case DTYPE_E4M3:
        bytes[index] = sign << 7 | smaller(small_float_code(fabsf(value), 3, -6), 0x7e);
        return;
    case DTYPE_F16:
        half = f16_from_float(value);
        break;
    default:
        half = bf16_from_float(value);
    }
    half = isnan(value) ? 0x7fff : half;
    memcpy(bytes + 2 * index, &half, 2);
}
