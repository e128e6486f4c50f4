/* Products of matrices of bytes. One takes 8 columns of two rows and of a couple of tokens, and gives a
 * square of four sums: the first row's with both tokens, and then the second's. The floats stay in squares
 * for a whole panel, so the loop over the tokens moves nothing between lanes. Each lane's arithmetic is that
 * of blocks.h. */
#include "device/cpu/arm/neon.h"

#include "device/cpu/kernels/codes.h"
#include "device/cpu/kernels/superblock_panel.h"

/* Fewer tokens do not repay arranging the rows, and go to the set before this one. */
enum { LEAST_TOKENS = 4 };
static multiplier *multiply_few;

enum { EIGHTS = BLOCK / 8 };

/* A block of two tokens. */
struct couple {
    int8x16_t eights[EIGHTS];
    floats scales[2], sum, first_sum;
};

/* A block of two rows. */
struct two_rows {
    words eights[EIGHTS];
    floats scales, others; /* the second half's scales, or the offsets */
};

SPECIALISED void join_tokens(const struct activation_block *a, const struct activation_block *b,
                             struct couple *couple)
{
    UNROLLED
    for (size_t half = 0; half < 2; half++) {
        uint64x2_t first = (uint64x2_t)vld1q_s8(a->codes + half * HALF),
                   second = (uint64x2_t)vld1q_s8(b->codes + half * HALF);
        couple->eights[2 * half] = (int8x16_t)vzip1q_u64(first, second);
        couple->eights[2 * half + 1] = (int8x16_t)vzip2q_u64(first, second);
        couple->scales[half] = vzip1q_f32(floats_all(a->scales[half]), floats_all(b->scales[half]));
    }
    couple->sum = vzip1q_f32(floats_all(a->sum), floats_all(b->sum));
    couple->first_sum = vzip1q_f32(floats_all(a->first_sum), floats_all(b->first_sum));
}

SPECIALISED void unpack_four_rows(const struct weight_layout *layout, const uint8_t *segment,
                                  const uint8_t *block, size_t row, struct two_rows *first,
                                  struct two_rows *last)
{
    const struct format *format = &layout->format;
    floats scales = load_scales(format, segment, 0, row);
    floats others = format->code == CODE_E2M1 ? load_scales(format, segment, 1, row)
                                              : load_offsets(layout, segment, row, scales);
    *first = (struct two_rows){.scales = vzip1q_f32(scales, scales), .others = vzip1q_f32(others, others)};
    *last = (struct two_rows){.scales = vzip2q_f32(scales, scales), .others = vzip2q_f32(others, others)};
    UNROLLED
    for (size_t i = 0; i < EIGHTS; i++) {
        words left = load_quad(format->code, format->bits, block, 2 * i, row),
              right = load_quad(format->code, format->bits, block, 2 * i + 1, row);
        first->eights[i] = vzip1q_u32(left, right);
        last->eights[i] = vzip2q_u32(left, right);
    }
}

SPECIALISED floats dot_half(enum code code, const struct two_rows *w, const struct couple *x, size_t half)
{
    int32x4_t dots = {0};
    UNROLLED
    for (size_t i = 2 * half; i < 2 * half + 2; i++)
        dots = code == CODE_E2M1 ? vmmlaq_s32(dots, (int8x16_t)w->eights[i], x->eights[i])
                                 : vusmmlaq_s32(dots, (uint8x16_t)w->eights[i], x->eights[i]);
    return vcvtq_f32_s32(dots);
}

SPECIALISED floats add_square(enum code code, const struct two_rows *w, const struct couple *x, floats sum)
{
    floats first = dot_half(code, w, x, 0) * x->scales[0], second = dot_half(code, w, x, 1);
    if (code == CODE_E2M1)
        return floats_fma(second * x->scales[1], w->others, floats_fma(first, w->scales, sum));
    return floats_fma(floats_fma(second, x->scales[1], first), w->scales, floats_fma(w->others, x->sum, sum));
}

/* `tokens` is even, and `sums` are squares: [tokens / 2][PANEL / 2]. */
SPECIALISED void multiply_block(const struct weight_layout *layout, const uint8_t *segment,
                                const uint8_t *block, ptrdiff_t ahead, const void *const *x, size_t index,
                                size_t tokens, float *restrict sums)
{
    struct couple couples[MOST_KERNEL_TOKENS / 2];
    for (size_t i = 0; i < tokens / 2; i++)
        join_tokens((const struct activation_block *)x[2 * i] + index,
                    (const struct activation_block *)x[2 * i + 1] + index, &couples[i]);
    for (size_t row = 0; row < PANEL; row += LANES) {
        prefetch_share(layout, block + ahead, row / LANES, PANEL / LANES);
        struct two_rows first, last;
        unpack_four_rows(layout, segment, block, row, &first, &last);
        for (size_t i = 0; i < tokens / 2; i++) {
            float *sum = sums + 2 * (i * PANEL + row);
            floats upper = add_square(layout->format.code, &first, &couples[i], floats_load(sum)),
                   lower = add_square(layout->format.code, &last, &couples[i], floats_load(sum + LANES));
            floats_store(sum, upper);
            floats_store(sum + LANES, lower);
        }
    }
}

/* The first or the last two of a vector of rows. */
SPECIALISED words zip_rows(words left, words right, bool last)
{
    return last ? vzip2q_u32(left, right) : vzip1q_u32(left, right);
}

SPECIALISED floats twice_each(floats rows, bool last)
{
    return floats_from_bits(zip_rows(floats_bits(rows), floats_bits(rows), last));
}

/* As multiply_block, with the arithmetic of superblocks.h. */
SPECIALISED void pass_couples(bool fine, const struct unpacked_panel *codes, const void *const *x,
                              size_t index, size_t tokens, float *restrict sums)
{
    struct couple couples[MOST_KERNEL_TOKENS / 2];
    for (size_t i = 0; i < tokens / 2; i++)
        join_tokens((const struct activation_block *)x[2 * i] + index,
                    (const struct activation_block *)x[2 * i + 1] + index, &couples[i]);
    for (size_t row = 0; row < PANEL; row += 2) {
        const struct unpacked_columns *halves = codes->halves[row / LANES];
        const bool last = row % LANES;
        struct two_rows w = {.scales = twice_each(halves[0].scale, last), twice_each(halves[0].offset, last)};
        const floats scales = twice_each(halves[fine].scale, last),
                     offsets = twice_each(halves[fine].offset, last);
        UNROLLED
        for (size_t i = 0; i < EIGHTS; i++)
            w.eights[i] = zip_rows(halves[i / 2].quads[i % 2 * 2], halves[i / 2].quads[i % 2 * 2 + 1], last);
        for (size_t i = 0; i < tokens / 2; i++) {
            const struct couple *given = &couples[i];
            float *sum = sums + 2 * (i * PANEL + row);
            if (!fine) {
                floats_store(sum, add_square(CODE_UNSIGNED, &w, given, floats_load(sum)));
                continue;
            }
            floats first = dot_half(CODE_UNSIGNED, &w, given, 0) * given->scales[0],
                   second = dot_half(CODE_UNSIGNED, &w, given, 1) * given->scales[1];
            floats own = floats_fma(w.others - offsets, given->first_sum, first * w.scales);
            floats_store(sum,
                         floats_fma(second, scales, floats_fma(offsets, given->sum, floats_load(sum))) + own);
        }
    }
}

static void multiply_fine(const struct unpacked_panel *codes, const void *const *x, size_t index,
                          size_t tokens, float *sums)
{
    pass_couples(true, codes, x, index, tokens, sums);
}

static void multiply_coarse(const struct unpacked_panel *codes, const void *const *x, size_t index,
                            size_t tokens, float *sums)
{
    pass_couples(false, codes, x, index, tokens, sums);
}

static void multiply_squares(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const enum superblock_type type = panel->layout->format.superblocks;
    if (tokens < LEAST_TOKENS) {
        multiply_few(panel, x, tokens, sums);
        return;
    }
    alignas(LINE) float squares[MOST_KERNEL_TOKENS * PANEL];
    const void *lines[MOST_KERNEL_TOKENS];
    for (size_t t = 0; t < tokens; t += 2) {
        size_t other = smaller(t + 1, tokens - 1); /* a token that is left over goes with itself */
        lines[t] = x[t];
        lines[t + 1] = x[other];
        for (size_t row = 0; row < PANEL; row += LANES) {
            float32x4x2_t both = {
                {floats_load(sums + t * PANEL + row), floats_load(sums + other * PANEL + row)}};
            vst2q_f32(squares + t * PANEL + 2 * row, both);
        }
    }
    if (type)
        walk_superblocks(panel, lines, round_up(tokens, 2), squares,
                         UNPACKERS[type].fine ? multiply_fine : multiply_coarse);
    else
        multiply_blocks(panel, lines, round_up(tokens, 2), squares);
    for (size_t t = 0; t < tokens; t += 2)
        for (size_t row = 0, other = smaller(t + 1, tokens - 1); row < PANEL; row += LANES) {
            float32x4x2_t both = vld2q_f32(squares + t * PANEL + 2 * row);
            floats_store(sums + t * PANEL + row, both.val[0]);
            floats_store(sums + other * PANEL + row, both.val[1]);
        }
}

static size_t multiply_only_squares(size_t rounds, float *scratch)
{
    int32x4_t sums[2 * CHAINS] = {0};
    int8x16_t rows[4];
    memcpy(rows, scratch, sizeof rows);
    for (size_t round = 0; round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < COUNT_OF(sums); i++)
            sums[i] = vmmlaq_s32(sums[i], rows[i % 4],
                                 (int8x16_t)words_load(scratch + round % 16 * 32 + i / 4 * LANES));
    }
    memcpy(scratch, sums, sizeof sums);
    return rounds * COUNT_OF(sums) * LANES * 8;
}

void install_neon_i8mm(struct kernels *kernels)
{
    multiply_few = kernels->multiply[FORM_BLOCKS];
    kernels->multiply[FORM_BLOCKS] = multiply_squares;
    kernels->multiply_only[FORM_BLOCKS] = multiply_only_squares;
}
