/* Gives activations the forms that products take, and finishes their results. */
#pragma once

#include "device/cpu/kernels/unpack.h"

/* Returns the sum of what the codes stand for. */
SPECIALISED float quantize_half(const float *restrict x, struct activation_block *restrict block, size_t half)
{
    /* Magnitudes compare as integers, with NaN above all, so that NaN reaches the result through the scale.
     */
    words largest = {0}, sums = {0};
    UNROLLED
    for (size_t i = 0; i < HALF; i += LANES)
        largest = words_greater(largest, words_load(x + i) & 0x7fffffff);
    float scale = float_from_bits(float_bits(float_from_bits(words_largest(largest)) * (1.0f / 127)) & ~3u);
    floats inverse = floats_all(scale > 0x1p-120f ? 1 / scale : 0), carrier = floats_all(CARRIER);
    UNROLLED
    for (size_t i = 0; i < HALF; i += LANES) {
        words codes = floats_bits(floats_fma(floats_load(x + i), inverse, carrier)) - floats_bits(carrier);
        words_store_bytes(block->codes + HALF * half + i, codes);
        sums += codes;
    }
    int32_t sum = words_total(sums);
    block->scales[half] = scale;
    block->biases[half] = -CARRIER * scale;
    block->starts[half] = float_bits(CARRIER) - E2M1_LIFT * (uint32_t)sum;
    return (float)sum * scale;
}

SPECIALISED void quantize_block(const float *x, struct activation_block *block)
{
    block->first_sum = quantize_half(x, block, 0);
    block->sum = block->first_sum + quantize_half(x + HALF, block, 1);
}

static void prepare_blocks(const float *x, size_t count, void *line)
{
    struct activation_block *block = line;
    for (; count >= BLOCK; count -= BLOCK, x += BLOCK)
        quantize_block(x, block++);
    if (count) {
        float padded[BLOCK] = {0};
        quantize_block(memcpy(padded, x, count * sizeof *x), block);
    }
}

/* Subnormal numbers become zero, as they do in some processors' dot products. */
SPECIALISED uint32_t rounded_bits(float x)
{
    uint32_t magnitude = float_bits(x) & 0x7fffffff;
    return magnitude > 0x7f800000 ? 0x7fc00000
           : magnitude < 0x800000 ? 0
                                  : (uint32_t)bf16_from_float(x) << 16;
}

static void prepare_rounded(const float *x, size_t count, void *line)
{
    float *restrict numbers = line;
    uint32_t *restrict pairs = (uint32_t *)line + round_up(count, 2);
    for (size_t i = 0; i < count; i++)
        numbers[i] = float_from_bits(rounded_bits(x[i]));
    if (count % 2)
        numbers[count] = 0;
    for (size_t i = 0; i < divide_up(count, 2); i++)
        pairs[i] = float_bits(numbers[2 * i]) | float_bits(numbers[2 * i + 1]) >> 16;
}

static void finish(const float *sums, const float *factors, size_t count, size_t tokens, float *const *out)
{
    for (size_t t = 0; t < tokens; t++, sums += PANEL) {
        size_t row = 0;
        for (float *to = out[t]; row + LANES <= count; row += LANES)
            floats_store(to + row, floats_load(sums + row) * floats_load(factors + row));
        for (; row < count; row++)
            out[t][row] = sums[row] * factors[row];
    }
}

static void narrow(const float *x, size_t count, uint16_t *halves)
{
    for (size_t i = 0; i < count; i++) {
        float magnitude = fabsf(x[i]) < 65504 ? fabsf(x[i]) : 65504;
        halves[i] = (float_bits(x[i]) >> 16 & 0x8000) | small_float_code(magnitude, 10, -14);
    }
}

SPECIALISED void scramble_pairs(float *x, size_t count, size_t apart)
{
    for (size_t first = 0; first < count; first += 2 * apart)
        for (size_t i = first; i < first + apart; i++) {
            float a = x[i], b = x[i + apart];
            x[i] = a + b;
            x[i + apart] = a - b;
        }
}

static void scramble(float *x, size_t count, size_t group)
{
    UNROLLED
    for (size_t level = 0; level < 6; level++)
        if (group >> level > 1)
            scramble_pairs(x, count, (size_t)1 << level);
}

static void install_prepare(struct kernels *kernels)
{
    kernels->prepare[FORM_BLOCKS] = prepare_blocks;
    kernels->prepare[FORM_ROUNDED] = prepare_rounded;
    kernels->finish = finish;
    kernels->narrow = narrow;
    kernels->scramble = scramble;
}
