#include "weights/random.h"

#include "base/random.h"
#include "weights/block_types.h"

enum { PALETTE = 16 };

static const float DEVIATION = 0.02f;

/* Random bits under `mask`, with the `fixed` ones set, are codes with this root mean square. */
static const struct {
    uint64_t mask, fixed;
    float size;
} patterns[] = {
    [CODE_F32] = {0x80ffffff80ffffff, 0x3c0000003c000000, 0.02f},
    [CODE_F16] = {0x87ff87ff87ff87ff, 0x2000200020002000, 0.02f},
    [CODE_BF16] = {0x80ff80ff80ff80ff, 0x3c003c003c003c00, 0.02f},
    [CODE_E4M3] = {0x8f8f8f8f8f8f8f8f, 0x6060606060606060, 75},
    [CODE_E2M1] = {UINT64_MAX, 0, 2.93f},
    [CODE_UNSIGNED] = {UINT64_MAX, 0, 0.289f}, /* of the number of codes */
    [CODE_SUPERBLOCKS] = {UINT64_MAX, 0, 1},
};

static void fill_codes(struct rows *rows, uint64_t seed)
{
    size_t size = rows->count * format_code_bytes(&rows->format, rows->columns);
    uint64_t mask = patterns[rows->format.code].mask, fixed = patterns[rows->format.code].fixed;
    /* The buffer holds BATCH_ROWS rows, which is a whole number of words. */
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        uint64_t word = (random_bits(seed, i) & mask) | fixed;
        memcpy(rows->codes + i, &word, sizeof word);
    }
}

static void fill_scales(struct rows *rows, uint64_t seed, float typical)
{
    const struct format *format = &rows->format;
    size_t size = dtype_size(format->scale), groups = format_groups(format, rows->columns);
    uint8_t scales[PALETTE * sizeof(float)], biases[PALETTE * sizeof(float)];
    for (size_t i = 0; i < PALETTE; i++) {
        float scale = typical * (0.75f + 0.5f * (float)i / PALETTE);
        if (format->scale == DTYPE_E8M0)
            scales[i] = float_bits(scale * 1.5f) >> 23;
        else
            dtype_store(format->scale, scales, i, scale);
        if (format->offset == OFFSET_BIAS)
            dtype_store(format->scale, biases, i, -0.5f * scale * (float)((1 << format->bits) - 1));
    }
    if (format->offset == OFFSET_POINT)
        memset(rows->offsets, 1 << (format->bits - 1), rows->count * groups);
    uint64_t picks = 0;
    for (size_t i = 0; i < rows->count * groups; i++, picks /= PALETTE) {
        picks = i % 16 ? picks : random_bits(seed, i);
        size_t pick = format->shared_scales ? random_bits(seed, i % groups) % PALETTE : picks % PALETTE;
        for (size_t byte = 0; byte < size; byte++) {
            rows->scales[i * size + byte] = scales[pick * size + byte];
            if (format->offset == OFFSET_BIAS)
                rows->offsets[i * size + byte] = biases[pick * size + byte];
        }
    }
}

void random_rows(const char *name, size_t batch, struct rows *rows)
{
    const struct format *format = &rows->format;
    uint64_t seed = random_bits(hash_bytes(0, name, strlen(name)), batch);
    float unit = DEVIATION / patterns[format->code].size;
    unit /= format->code == CODE_UNSIGNED ? (float)(1 << format->bits) : 1;
    float factor = !format->factored ? 1 : format->group ? unit / 128 : unit;
    fill_codes(rows, seed);
    if (format->superblocks)
        superblocks_tame(format->superblocks, rows->codes,
                         rows->count * (rows->columns / format_column_unit(format)));
    if (format->group)
        fill_scales(rows, seed + 1, unit / factor);
    for (size_t row = 0; row < rows->count; row++)
        rows->factors[row] = factor;
}

void random_vector(const char *name, float typical, size_t count, float *values)
{
    uint64_t seed = hash_bytes(0, name, strlen(name));
    for (size_t i = 0; i < count; i++)
        values[i] = typical + DEVIATION * (float)(2 * random_unit(seed, i) - 1);
}

void random_indices(const char *name, size_t limit, size_t count, float *values)
{
    uint64_t seed = hash_bytes(0, name, strlen(name));
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(random_bits(seed, i) % limit);
}
