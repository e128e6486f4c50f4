/* The CPU's inner loops. They are written once, in kernels/, over a few vector operations that each
 * instruction set supplies. All sets give the same bits, and a token's result does not depend on its
 * neighbours. */
#pragma once

#include "device/cpu/layout.h"
#include "graph/graph.h"

/* Sums along a row run in PARTS interleaved parts, whatever the width of a vector. */
enum { MOST_KERNEL_TOKENS = 64, PARTS = 16, LIMIT_SCRATCH = 512 };

/* The softmax of one query over the keys so far. Start with {-FLT_MAX}. */
struct running_softmax {
    float largest, totals[PARTS];
};

/* While kernels read a panel, they ask for the memory that is `ahead` bytes further on. Some processors
 * bring two streams sooner than one. So for floats without scales, `apart` may put half of that amount so
 * many bytes further again. */
struct panel {
    const struct weight_layout *layout;
    const uint8_t *data;
    size_t columns;
    ptrdiff_t ahead, apart;
    size_t unused_rows; /* at its end; kernels may leave their sums as they are */
};

/* Far enough to cover memory's latency, and to cross pages, which hardware prefetchers do not. */
enum { USUALLY_AHEAD = 8192 };

/* Adds a panel's products with each token's line, without the factors, to sums [tokens][PANEL]. */
typedef void multiplier(const struct panel *panel, const void *const *x, size_t tokens, float *sums);

struct kernels {
    const char *name;

    /* Each takes lines in its form. Floats go with any codes, and the others with those of form_for.
     * Rounded lines also go with BF16. */
    multiplier *multiply[FORMS];
    /* Gives a line of floats another form, in form_bytes. */
    void (*prepare[FORMS])(const float *x, size_t count, void *line);

    /* Any codes. x is [tokens] of PANEL floats, and sums [columns / PANEL, rounded up][tokens][PANEL]. */
    multiplier *multiply_transposed;

    /* Multiplies each token's first `count` sums by their rows' factors. */
    void (*finish)(const float *sums, const float *factors, size_t count, size_t tokens, float *const *out);

    /* The values of the block that starts at `column`, without factors, as [BLOCK][PANEL]. */
    void (*expand)(const struct weight_layout *layout, const uint8_t *panel, size_t column, float *values);

    /* To F16. What does not fit, NaN included, becomes the largest finite value. */
    void (*narrow)(const float *x, size_t count, uint16_t *halves);

    /* Turns PANEL scores into weights. Returns the factor for what was summed with earlier weights. */
    float (*weigh)(float *scores, struct running_softmax *softmax);

    /* One token of the delta rule on PANEL columns of a state [count][PANEL]. `values` become the result.
     * There is one decay, or one for each row. */
    void (*delta_rule)(float *state, size_t count, const float *q, const float *k, const float *decays,
                       bool by_row, float beta, float *values);

    /* Shifts one token into the state of some channels. That and the filter are [count][taps]. */
    void (*convolve)(float *state, const float *filter, size_t taps, const float *x, size_t count,
                     float *out);

    /* In the rest, `out` may be the first input. */
    void (*apply)(enum operation function, const float *x, size_t count, float *out);
    /* An input that is not `wide` is a single item. */
    void (*combine)(enum operation operation, const float *a, bool a_wide, const float *b, bool b_wide,
                    size_t count, float *out);
    void (*rms_norm)(const float *x, const float *gain, float epsilon, size_t count, float *out);
    void (*softmax)(const float *x, size_t count, float *out);
    void (*rotate)(float *x, const float *cosines, const float *sines, size_t pairs, bool adjacent);
    /* Hadamard's transform, without its factor, of each `group` items. That is a power of two up to PANEL. */
    void (*scramble)(float *x, size_t count, size_t group);

    /* Reads a multiple of 256 bytes, in 1 or 4 streams. */
    float (*read_memory)(const uint8_t *memory, size_t size, size_t streams);
    /* Multiplies LIMIT_SCRATCH zeros in some form, and returns how many multiply-adds it did. */
    size_t (*multiply_only[FORMS])(size_t rounds, float *scratch);
};

/* Returns the line in that form: `x` itself, or `room`. */
static inline const void *in_form(const struct kernels *kernels, enum form form, const float *x, size_t count,
                                  void *room)
{
    if (form == FORM_FLOATS)
        return x;
    kernels->prepare[form](x, count, room);
    return room;
}

/* Each set starts from the one before it, and replaces what it does better. */
void install_plain(struct kernels *kernels);
void install_avx2(struct kernels *kernels);
void install_avx_vnni(struct kernels *kernels);
void install_avx512(struct kernels *kernels);
void install_avx512_bf16(struct kernels *kernels);
void install_neon(struct kernels *kernels);
void install_neon_dotprod(struct kernels *kernels);
void install_neon_i8mm(struct kernels *kernels);
void install_neon_bf16(struct kernels *kernels);

/* The sets that this processor can run, from plain C to the fastest. */
const struct kernels *kernels_available(size_t *count);

/* The set that YOKE_ISA names, or else the fastest. */
const struct kernels *kernels_choose(void);
