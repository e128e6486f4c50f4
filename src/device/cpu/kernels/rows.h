/* Work along one row. */
#pragma once

#include "device/cpu/kernels/unpack.h"

SPECIALISED float greater(float a, float b)
{
    return a > b ? a : b;
}

/* Folds the parts in halves, to their sum or their largest. */
SPECIALISED float fold(float parts[PARTS], bool largest)
{
    UNROLLED
    for (size_t level = 1; level <= 4; level++) {
        size_t half = (size_t)PARTS >> level;
        VECTORISED
        for (size_t i = 0; i < half; i++) {
            float other = parts[i + half];
            parts[i] = largest ? greater(parts[i], other) : parts[i] + other;
        }
    }
    return parts[0];
}

enum row_reduction { SUM, SQUARES, LARGEST };

SPECIALISED float reduce_one(enum row_reduction reduction, float so_far, float x)
{
    return reduction == SUM ? so_far + x : reduction == SQUARES ? so_far + x * x : greater(x, so_far);
}

SPECIALISED float reduce(enum row_reduction reduction, const float *x, size_t count)
{
    float parts[PARTS];
    VECTORISED
    for (size_t part = 0; part < PARTS; part++)
        parts[part] = reduction == LARGEST ? -FLT_MAX : 0;
    size_t whole = count - count % PARTS;
    for (size_t i = 0; i < whole; i += PARTS) {
        VECTORISED
        for (size_t part = 0; part < PARTS; part++)
            parts[part] = reduce_one(reduction, parts[part], x[i + part]);
    }
    float result = fold(parts, reduction == LARGEST);
    for (size_t i = whole; i < count; i++)
        result = reduce_one(reduction, result, x[i]);
    return result;
}

/* e^x is `power` times one more than the result. Below -87.7 the power is 0, and above 88 it stops growing.
 */
SPECIALISED floats exponential_parts(floats x, floats *power)
{
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
    floats held = floats_lesser(floats_all(88), floats_greater(floats_all(-88), x));
    floats carrier = floats_fma(held, floats_all(1.44269504f), floats_all(CARRIER));
    floats twos = carrier - floats_all(CARRIER), series = floats_all(1.0f / 5040);
    floats rest = floats_fma(twos, floats_all(-0x1.62e4p-1f), held); /* ln 2, in two parts */
    rest = floats_fma(twos, floats_all(-0x1.7f7d1cp-20f), rest);
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(terms); i++)
        series = floats_fma(series, rest, floats_all(terms[i]));
    *power = floats_from_bits((floats_bits(carrier) + 127) << 23);
    return series * rest;
}

/* Within 2 units in the last place, and exact for 0. */
SPECIALISED floats exponential(floats x)
{
    floats power, more = exponential_parts(x, &power);
    return floats_fma(more, power, power);
}

SPECIALISED floats hyperbolic_tangent(floats x)
{
    floats power, more = exponential_parts(floats_lesser(floats_all(40), x + x), &power);
    floats less_one = floats_fma(more, power, power - floats_all(1));
    return less_one / (less_one + floats_all(2));
}

/* Functions of one input ignore `b`. */
SPECIALISED floats compute(enum operation operation, floats a, floats b)
{
    switch (operation) {
    case OP_EXP:
        return exponential(a);
    case OP_TANH:
        return hyperbolic_tangent(a);
    case OP_SIGMOID:
        return floats_all(1) / (floats_all(1) + exponential(-a));
    case OP_SILU:
        return a / (floats_all(1) + exponential(-a));
    case OP_SWIGLU:
        return a / (floats_all(1) + exponential(-a)) * b;
    case OP_ADD:
        return a + b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    default:
        return floats_greater(a, b);
    }
}

SPECIALISED void compute_all(enum operation operation, const float *a, bool a_wide, const float *b,
                             bool b_wide, size_t count, float *out)
{
    floats left = floats_all(a[0]), right = floats_all(b[0]);
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        floats_store(out + i, compute(operation, a_wide ? floats_load(a + i) : left,
                                      b_wide ? floats_load(b + i) : right));
    if (i == count)
        return;
    floats last[2] = {left, right};
    memcpy(&last[0], a_wide ? a + i : a, (a_wide ? count - i : 0) * sizeof *a);
    memcpy(&last[1], b_wide ? b + i : b, (b_wide ? count - i : 0) * sizeof *b);
    last[0] = compute(operation, last[0], last[1]);
    memcpy(out + i, last, (count - i) * sizeof *out);
}

static float apply_rare(enum operation function, float x)
{
    switch (function) {
    case OP_LOG:
        return logf(x);
    case OP_SOFTPLUS:
        /* glibc's log1pf rounds some results differently on x86 and Arm. */
        return x > 20 ? x : (float)log1p((double)expf(x));
    case OP_SQRT:
        return sqrtf(x);
    case OP_FLOOR:
        return floorf(x);
    case OP_COS:
        return cosf(x);
    default:
        return sinf(x);
    }
}

static void apply(enum operation function, const float *x, size_t count, float *out)
{
    if (function == OP_SILU)
        compute_all(OP_SILU, x, true, x, false, count, out);
    else if (function == OP_SIGMOID)
        compute_all(OP_SIGMOID, x, true, x, false, count, out);
    else if (function == OP_EXP)
        compute_all(OP_EXP, x, true, x, false, count, out);
    else if (function == OP_TANH)
        compute_all(OP_TANH, x, true, x, false, count, out);
    else
        for (size_t i = 0; i < count; i++)
            out[i] = apply_rare(function, x[i]);
}

static void combine(enum operation operation, const float *a, bool a_wide, const float *b, bool b_wide,
                    size_t count, float *out)
{
    if (operation == OP_ADD)
        compute_all(OP_ADD, a, a_wide, b, b_wide, count, out);
    else if (operation == OP_MULTIPLY)
        compute_all(OP_MULTIPLY, a, a_wide, b, b_wide, count, out);
    else if (operation == OP_SWIGLU)
        compute_all(OP_SWIGLU, a, a_wide, b, b_wide, count, out);
    else if (operation == OP_DIVIDE)
        compute_all(OP_DIVIDE, a, a_wide, b, b_wide, count, out);
    else
        compute_all(OP_MAXIMUM, a, a_wide, b, b_wide, count, out);
}

static void rms_norm(const float *x, const float *gain, float epsilon, size_t count, float *out)
{
    float inverse = 1 / sqrtf(reduce(SQUARES, x, count) / (float)count + epsilon);
    for (size_t i = 0; i < count; i++)
        out[i] = gain ? x[i] * inverse * gain[i] : x[i] * inverse;
}

static void softmax(const float *x, size_t count, float *out)
{
    float shift = -reduce(LARGEST, x, count);
    combine(OP_ADD, x, true, &shift, false, count, out);
    apply(OP_EXP, out, count, out);
    float total = reduce(SUM, out, count);
    combine(OP_DIVIDE, out, true, &total, false, count, out);
}

/* Returns the factor for earlier weights. */
static float raise_largest(const float *scores, struct running_softmax *running)
{
    float largest = greater(reduce(LARGEST, scores, PANEL), running->largest), factor;
    floats factors = exponential(floats_all(running->largest - largest));
    for (size_t i = 0; i < PARTS; i += LANES)
        floats_store(running->totals + i, floats_load(running->totals + i) * factors);
    running->largest = largest;
    memcpy(&factor, &factors, sizeof factor);
    return factor;
}

static float weigh(float *scores, struct running_softmax *running)
{
    floats largest = floats_all(running->largest);
    UNROLLED
    for (size_t i = 0; i < PANEL; i += LANES)
        largest = floats_greater(floats_load(scores + i), largest);
    /* Far into a context, few pages hold a new largest score. */
    bool raised = words_largest(floats_bits(largest - floats_all(running->largest))) > 0;
    float factor = raised ? raise_largest(scores, running) : 1;
    largest = floats_all(running->largest);
    for (size_t part = 0; part < PARTS; part += LANES) {
        floats total = floats_load(running->totals + part);
        UNROLLED
        for (size_t i = part; i < part + PANEL; i += PARTS) {
            floats weights = exponential(floats_load(scores + i) - largest);
            floats_store(scores + i, weights);
            total += weights;
        }
        floats_store(running->totals + part, total);
    }
    return factor;
}

SPECIALISED void rotate_pairs(float *restrict firsts, float *restrict seconds, size_t step,
                              const float *cosines, const float *sines, size_t pairs)
{
    for (size_t i = 0; i < pairs; i++) {
        float first = firsts[i * step], second = seconds[i * step];
        firsts[i * step] = first * cosines[i] - second * sines[i];
        seconds[i * step] = second * cosines[i] + first * sines[i];
    }
}

static void rotate(float *x, const float *cosines, const float *sines, size_t pairs, bool adjacent)
{
    if (adjacent)
        rotate_pairs(x, x + 1, 2, cosines, sines, pairs);
    else
        rotate_pairs(x, x + pairs, 1, cosines, sines, pairs);
}

static void install_rows(struct kernels *kernels)
{
    kernels->weigh = weigh;
    kernels->apply = apply;
    kernels->combine = combine;
    kernels->rms_norm = rms_norm;
    kernels->softmax = softmax;
    kernels->rotate = rotate;
}
