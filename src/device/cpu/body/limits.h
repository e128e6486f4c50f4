/* Loops that do nothing but read or multiply, to find what the processor can do at best. */
#pragma once

#include "device/cpu/body/unpack.h"

enum { READ_STREAMS = 4, CHAINS = 6 };

static float read_memory(const uint8_t *memory, size_t size, size_t streams)
{
    floats sums[READ_STREAMS] = {0};
    size_t apart = size / streams, next = streams == 1 ? LINE : apart;
    for (size_t at = 0; at < apart; at += READ_STREAMS / streams * LINE) {
        UNROLLED
        for (size_t i = 0; i < READ_STREAMS; i++) {
            prefetch_ahead(memory + at + i * next, LINE);
            sums[i] += floats_load(memory + at + i * next);
        }
    }
    float total;
    memcpy(&total, &(floats[]){sums[0] + sums[1] + sums[2] + sums[3]}, sizeof total);
    return total;
}

static size_t multiply_only(bool bytes, size_t rounds, float *scratch)
{
    words quads[2][4], integers[CHAINS][2] = {0};
    floats weights[2], sums[CHAINS][2] = {0};
    memcpy(quads, scratch, sizeof quads);
    memcpy(weights, scratch, sizeof weights);
    for (size_t round = 0; bytes && round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < 2 * CHAINS; i++)
            integers[i / 2][i % 2] = dot_quads(integers[i / 2][i % 2], quads[i % 2],
                                               (const int8_t *)(scratch + round % 16 * 32 + i / 2 * 4), 4);
    }
    for (size_t round = 0; !bytes && round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < 2 * CHAINS; i++)
            sums[i / 2][i % 2] =
                floats_fma(weights[i % 2], floats_all(scratch[round % 16 * 32 + i / 2]), sums[i / 2][i % 2]);
    }
    UNROLLED
    for (size_t i = 0; i < 2 * CHAINS; i++)
        floats_store(scratch + i * LANES, sums[i / 2][i % 2] + floats_from_signed(integers[i / 2][i % 2]));
    return rounds * 2 * CHAINS * LANES * (bytes ? HALF : 1);
}
