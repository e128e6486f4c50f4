/* The CPU's inner loops. They are written once, in body/, over a few vector operations that each instruction
 * set supplies. All sets give the same bits, and a token's result does not depend on its neighbours. */
#pragma once

#include "device/cpu/layout.h"
#include "graph/graph.h"

enum { MOST_KERNEL_TOKENS = 64, LIMIT_SCRATCH = 512 };

/* The softmax of one query over the keys so far. Start with {-FLT_MAX, 0}. */
struct running_softmax {
    float largest, total;
};

struct kernels {
    const char *name;

    /* These three add a strip's products, without its factors, to `sums`. */

    /* Codes that are not floats. x is [blocks][tokens], and sums [tokens][STRIP]. */
    void (*multiply_blocks)(const struct layout *layout, const uint8_t *strip, size_t columns,
                            const struct block *x, size_t tokens, float *sums);
    /* Any codes. x is [tokens] of [columns], and sums [tokens][STRIP]. */
    void (*multiply_floats)(const struct layout *layout, const uint8_t *strip, size_t columns,
                            const float *const *x, size_t tokens, float *sums);
    /* Any codes. x is [tokens] of [STRIP], and sums [columns / STRIP, rounded up][tokens][STRIP]. */
    void (*multiply_transposed)(const struct layout *layout, const uint8_t *strip, size_t columns,
                                const float *const *x, size_t tokens, float *sums);

    /* The values of the block that starts at `column`, without factors, as [BLOCK][STRIP]. */
    void (*expand)(const struct layout *layout, const uint8_t *strip, size_t column, float *values);

    /* Writes a row's blocks `stride` apart. */
    void (*quantize)(const float *x, size_t count, struct block *blocks, size_t stride);

    /* To F16. What does not fit, NaN included, becomes the largest finite value. */
    void (*narrow)(const float *x, size_t count, uint16_t *halves);

    /* Turns STRIP scores, of which those from `first` to `end` count, into weights. Returns the factor for
     * what was summed with earlier weights. */
    float (*weigh)(float *scores, size_t first, size_t end, float scale, struct running_softmax *softmax);

    /* One token of the delta rule on STRIP columns of a state [count][STRIP]. `values` become the result. */
    void (*delta_rule)(float *state, size_t count, const float *q, const float *k, float decay, float beta,
                       float *values);

    /* In the rest, `out` may be the first input. */
    void (*apply)(enum operation function, const float *x, size_t count, float *out);
    /* An input that is not `wide` is a single item. */
    void (*combine)(enum operation operation, const float *a, bool a_wide, const float *b, bool b_wide,
                    size_t count, float *out);
    void (*rms_norm)(const float *x, const float *gain, float epsilon, size_t count, float *out);
    void (*softmax)(const float *x, size_t count, float *out);
    void (*rotate)(float *x, const float *cosines, const float *sines, size_t pairs, bool adjacent);

    /* Reads a multiple of 256 bytes, in 1 or 4 streams. */
    float (*read_memory)(const uint8_t *memory, size_t size, size_t streams);
    /* Multiplies bytes or floats from LIMIT_SCRATCH zeros, and returns how many multiply-adds it did. */
    size_t (*multiply_only)(bool bytes, size_t rounds, float *scratch);
};

extern const struct kernels PLAIN_KERNELS, AVX2_KERNELS, AVX512_KERNELS;

enum { MOST_KERNEL_SETS = 3 };

/* The sets that this processor can run, from plain C to the fastest. Returns their number. */
size_t kernels_available(const struct kernels *sets[MOST_KERNEL_SETS]);

/* The set that YOKE_ISA names, or else the fastest. */
const struct kernels *kernels_choose(void);
