/* One token's change to a state. */
#pragma once

#include "device/cpu/kernels/unpack.h"

static void delta_rule(float *state, size_t count, const float *q, const float *k, const float *decays,
                       bool by_row, float beta, float *values)
{
    enum { VECTORS = 4 };
    float decay = by_row ? 1 : *decays;
    for (size_t i = 0; by_row && i < count; i++) {
        UNROLLED
        for (size_t row = 0; row < PANEL; row += LANES)
            floats_store(state + i * PANEL + row,
                         floats_load(state + i * PANEL + row) * floats_all(decays[i]));
    }
    for (size_t row = 0; row < PANEL; row += VECTORS * LANES) {
        floats changes[VECTORS] = {0}, results[VECTORS] = {0};
        for (size_t i = 0; i < count; i++) {
            UNROLLED
            for (size_t v = 0; v < VECTORS; v++)
                changes[v] = floats_fma(floats_load(state + i * PANEL + row + v * LANES), floats_all(k[i]),
                                        changes[v]);
        }
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++)
            changes[v] =
                (floats_load(values + row + v * LANES) - changes[v] * floats_all(decay)) * floats_all(beta);
        for (size_t i = 0; i < count; i++) {
            UNROLLED
            for (size_t v = 0; v < VECTORS; v++) {
                float *cell = state + i * PANEL + row + v * LANES;
                floats updated =
                    floats_fma(changes[v], floats_all(k[i]), floats_load(cell) * floats_all(decay));
                floats_store(cell, updated);
                results[v] = floats_fma(updated, floats_all(q[i]), results[v]);
            }
        }
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++)
            floats_store(values + row + v * LANES, results[v]);
    }
}

SPECIALISED void convolve_taps(float *restrict state, const float *restrict filter, size_t taps,
                               const float *restrict x, size_t count, float *restrict out)
{
    for (size_t channel = 0; channel < count; channel++) {
        float *recent = state + channel * taps, sum = 0;
        for (size_t tap = 0; tap < taps; tap++) {
            recent[tap] = tap + 1 < taps ? recent[tap + 1] : x[channel];
            sum += recent[tap] * filter[channel * taps + tap];
        }
        out[channel] = sum;
    }
}

static void convolve(float *state, const float *filter, size_t taps, const float *x, size_t count, float *out)
{
    if (taps == 4) /* as in every published model */
        convolve_taps(state, filter, 4, x, count, out);
    else
        convolve_taps(state, filter, taps, x, count, out);
}

static void install_recurrent(struct kernels *kernels)
{
    kernels->delta_rule = delta_rule;
    kernels->convolve = convolve;
}
