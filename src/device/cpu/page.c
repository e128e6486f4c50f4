#include "device/cpu/page.h"

#include <float.h>
#include <math.h>

enum { SCALE_BYTES = 2 };

struct page_layout page_layout_of(const yoke_array *cache, size_t bits)
{
    struct page_layout page = {
        .width = input_width(cache, 0),
        .value_dim = cache->inputs[1] ? cache->kv_cache.value_dim : 0,
    };
    struct format keys = format_of_floats(bits == 32 ? DTYPE_F32 : DTYPE_F16), values = keys;
    if (bits < 16) {
        keys = (struct format){CODE_UNSIGNED, bits, PANEL, DTYPE_BF16, .offset = OFFSET_MIDDLE};
        values = (struct format){CODE_UNSIGNED, bits, .offset = OFFSET_MIDDLE};
        size_t widths = page.width | cache->kv_cache.value_dim | PANEL;
        page.scrambled = widths & -widths;
    }
    page.keys = layout_of(&keys);
    page.values = layout_of(&values);
    page.key_bytes = panel_bytes(&page.keys, page.width);
    page.value_panel_bytes =
        panel_bytes(&page.values, PAGE_TOKENS) + (bits < 16 ? PAGE_TOKENS * SCALE_BYTES : 0);
    page.bytes = page.key_bytes + divide_up(page.value_dim, PANEL) * page.value_panel_bytes;
    return page;
}

/* Up to PANEL numbers of a token's key or value. */
struct kv_fragment {
    bool of_value;
    size_t first, count;
};

static size_t piece_count(const struct page_layout *layout)
{
    return divide_up(layout->width, PANEL) + divide_up(layout->value_dim, PANEL);
}

static struct kv_fragment piece_at(const struct page_layout *layout, size_t index)
{
    size_t keys = divide_up(layout->width, PANEL), first = (index < keys ? index : index - keys) * PANEL;
    return (struct kv_fragment){index >= keys, first,
                                smaller(PANEL, (index < keys ? layout->width : layout->value_dim) - first)};
}

static size_t piece_bytes(const struct page_layout *layout, struct kv_fragment piece)
{
    return (layout->scrambled ? SCALE_BYTES : 0) + divide_up(piece.count * layout->keys.format.bits, 8);
}

static inline void move_numbers(uint8_t *held, size_t step, uint8_t *record, size_t count, size_t size,
                                bool into_page)
{
    for (size_t i = 0; into_page && i < count; i++)
        memcpy(held + i * step * size, record + i * size, size);
    for (size_t i = 0; !into_page && i < count; i++)
        memcpy(record + i * size, held + i * step * size, size);
}

static inline void copy_code(uint8_t *to, size_t to_bit, const uint8_t *from, size_t from_bit, size_t bits)
{
    unsigned mask = (1u << bits) - 1, code = from[from_bit / 8] >> from_bit % 8 & mask;
    to[to_bit / 8] = (to[to_bit / 8] & ~(mask << to_bit % 8)) | code << to_bit % 8;
}

/* `codes` are two blocks, with one plane. */
static void move_codes(uint8_t *codes, size_t bits, struct kv_fragment piece, size_t slot, uint8_t *record,
                       bool into_page)
{
    if (!into_page)
        memset(record, 0, divide_up(piece.count * bits, 8));
    for (size_t i = 0; i < piece.count; i++) {
        size_t row = piece.of_value ? i : slot, column = piece.of_value ? slot : i, start = column / 4 * bits;
        size_t bit = (start / 8 * PANEL + row) * 32 + column % 4 * 8 + start % 8;
        if (into_page)
            copy_code(codes, bit, record, i * bits, bits);
        else
            copy_code(record, i * bits, codes, bit, bits);
    }
}

static void move_piece(const struct page_layout *layout, struct kv_fragment piece, uint8_t *page, size_t slot,
                       uint8_t *record, bool into_page)
{
    size_t bits = layout->keys.format.bits;
    uint8_t *start = piece.of_value
                         ? page + layout->key_bytes + piece.first / PANEL * layout->value_panel_bytes
                         : page + panel_bytes(&layout->keys, piece.first);
    if (layout->scrambled) {
        uint8_t *scales = start + (piece.of_value ? panel_bytes(&layout->values, PAGE_TOKENS) : 0);
        move_bytes(scales + slot * SCALE_BYTES, record, SCALE_BYTES, into_page);
        move_codes(start + (piece.of_value ? 0 : layout->keys.head_bytes), bits, piece, slot,
                   record + SCALE_BYTES, into_page);
    } else if (piece.of_value) {
        move_bytes(start + slot * PANEL * bits / 8, record, piece.count * bits / 8, into_page);
    } else if (bits == 16) {
        move_numbers(start + slot * 2, PANEL, record, piece.count, 2, into_page);
    } else {
        move_numbers(start + slot * 4, PANEL, record, piece.count, 4, into_page);
    }
}

/* The number that is furthest from zero gets the lowest code, since that is furthest from the middle. */
static void quantize_piece(const struct kernels *kernels, const struct page_layout *layout,
                           const float *given, size_t count, uint8_t *record)
{
    size_t bits = layout->keys.format.bits;
    float x[PANEL], extreme = 0, middle = (float)(1 << (bits - 1));
    for (size_t i = 0; i < count; i++)
        x[i] = fabsf(given[i]) < 1e30f ? given[i] : 1e30f;
    kernels->scramble(x, count, layout->scrambled);
    for (size_t i = 0; i < count; i++)
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
    uint16_t scale = fabsf(extreme) > 1e-30f ? bf16_from_float(-extreme / middle) : 0;
    float inverse = scale ? 1 / float_from_bf16(scale) : 0;
    uint8_t codes[PANEL] = {0};
    for (size_t i = 0; i < count; i++) {
        float code = x[i] * inverse + (middle + 0.5f);
        codes[i] = (uint8_t)(code < 0 ? 0 : code < 2 * middle ? code : 2 * middle - 1);
    }
    for (size_t i = 0; bits == 4 && i < PANEL / 2; i++)
        codes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    memcpy(record, &scale, SCALE_BYTES);
    memcpy(record + SCALE_BYTES, codes, divide_up(count * bits, 8));
}

union piece_record {
    float floats[PANEL];
    uint16_t halves[PANEL];
    uint8_t bytes[SCALE_BYTES + PANEL];
};

/* Numbers are made finite, because a page's later owner multiplies what it has not yet overwritten by zero.
 */
static inline void encode_piece(const struct kernels *kernels, const struct page_layout *layout,
                                const float *x, size_t count, union piece_record *record)
{
    if (layout->scrambled)
        quantize_piece(kernels, layout, x, count, record->bytes);
    else if (layout->keys.format.bits == 16)
        kernels->narrow(x, count, record->halves);
    else
        for (size_t i = 0; i < count; i++)
            record->floats[i] = isfinite(x[i]) ? x[i] : FLT_MAX;
}

static void decode_piece(const struct kernels *kernels, const struct page_layout *layout,
                         const uint8_t *record, size_t count, float *x)
{
    size_t bits = layout->keys.format.bits;
    if (!layout->scrambled) {
        for (size_t i = 0; i < count; i++)
            x[i] = dtype_load(format_dtype(&layout->keys.format), record, i);
        return;
    }
    float scale = dtype_load(DTYPE_BF16, record, 0) / (float)layout->scrambled;
    for (size_t i = 0; i < count; i++)
        x[i] = scale * (float)((int)code_at(record + SCALE_BYTES, i, bits) - (1 << (bits - 1)));
    kernels->scramble(x, count, layout->scrambled);
}

void page_store(const struct kernels *kernels, const struct page_layout *layout, const float *key,
                const float *value, uint8_t *page, size_t slot)
{
    union piece_record record;
    for (size_t index = 0; index < piece_count(layout); index++) {
        struct kv_fragment piece = piece_at(layout, index);
        encode_piece(kernels, layout, (piece.of_value ? value : key) + piece.first, piece.count, &record);
        move_piece(layout, piece, page, slot, (uint8_t *)&record, true);
    }
}

void page_convert_record(const struct kernels *kernels, const struct page_layout *layout, bool of_value,
                         float *numbers, uint8_t *record, bool into_numbers)
{
    for (size_t index = 0; index < piece_count(layout); index++) {
        struct kv_fragment piece = piece_at(layout, index);
        if (piece.of_value == of_value && into_numbers) {
            decode_piece(kernels, layout, record, piece.count, numbers + piece.first);
        } else if (piece.of_value == of_value) {
            union piece_record encoded;
            encode_piece(kernels, layout, numbers + piece.first, piece.count, &encoded);
            memcpy(record, &encoded, piece_bytes(layout, piece));
        }
        record += piece_bytes(layout, piece);
    }
}

void page_value_scales(const struct page_layout *layout, const uint8_t *panel, float scales[PAGE_TOKENS])
{
    uint16_t halves[PAGE_TOKENS];
    memcpy(halves, panel + panel_bytes(&layout->values, PAGE_TOKENS), sizeof halves);
    for (size_t i = 0; i < PAGE_TOKENS; i++)
        scales[i] = float_from_bf16(halves[i]);
}

size_t page_record_bytes(const struct page_layout *layout)
{
    size_t bytes = 0;
    for (size_t index = 0; index < piece_count(layout); index++)
        bytes += piece_bytes(layout, piece_at(layout, index));
    return bytes;
}

void page_move_record(const struct page_layout *layout, uint8_t *page, size_t slot, uint8_t *record,
                      bool into_page)
{
    for (size_t index = 0; index < piece_count(layout); index++) {
        struct kv_fragment piece = piece_at(layout, index);
        move_piece(layout, piece, page, slot, record, into_page);
        record += piece_bytes(layout, piece);
    }
}

enum { SQUARE = 8 };

typedef uint16_t half_line __attribute__((vector_size(SQUARE * sizeof(uint16_t))));

/* Three rounds of interleaving transpose a square of 8. */
static inline void transpose_halves(uint8_t *const *records, size_t column, uint8_t *keys)
{
    half_line lines[SQUARE], next[SQUARE];
    for (size_t i = 0; i < SQUARE; i++)
        memcpy(&lines[i], records[i] + column * sizeof(uint16_t), sizeof *lines);
    for (size_t round = 0; round < 3; round++) {
        for (size_t i = 0; i < SQUARE / 2; i++) {
            next[2 * i] = __builtin_shufflevector(lines[i], lines[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * i + 1] = __builtin_shufflevector(lines[i], lines[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        for (size_t i = 0; i < SQUARE; i++)
            lines[i] = next[i];
    }
    for (size_t i = 0; i < SQUARE; i++)
        memcpy(keys + (column + i) * PANEL * sizeof(uint16_t), &lines[i], sizeof *lines);
}

/* SQUARE records of F16s, into the slots from `slot` on. */
static void gather_square(const struct page_layout *layout, uint8_t *const *records, size_t slot,
                          uint8_t *page)
{
    for (size_t column = 0; column < layout->width; column += SQUARE)
        transpose_halves(records, column, page + slot * sizeof(uint16_t));
    for (size_t index = divide_up(layout->width, PANEL); index < piece_count(layout); index++) {
        struct kv_fragment piece = piece_at(layout, index);
        for (size_t i = 0; i < SQUARE; i++)
            move_piece(layout, piece, page, slot + i,
                       records[i] + (layout->width + piece.first) * sizeof(uint16_t), true);
    }
}

void page_gather(const struct page_layout *layout, uint8_t *const *records, size_t count, uint8_t *page)
{
    bool by_squares = layout->keys.format.bits == 16 && layout->width % SQUARE == 0;
    size_t slot = 0, bytes = page_record_bytes(layout);
    if (count < PAGE_TOKENS || (layout->width | layout->value_dim) % PANEL)
        memset(page, 0, layout->bytes);
    for (; by_squares && slot + SQUARE <= count; slot += SQUARE) {
        for (size_t next = slot + SQUARE; next < smaller(slot + 2 * SQUARE, count); next++)
            for (size_t byte = 0; byte < bytes; byte += LINE)
                __builtin_prefetch(records[next] + byte);
        gather_square(layout, records + slot, slot, page);
    }
    for (; slot < count; slot++)
        page_move_record(layout, page, slot, records[slot], true);
}
