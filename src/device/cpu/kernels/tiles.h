/* Products of float codes, in tiles of rows by tokens whose sums stay in registers. The file that includes
 * this says how a tile takes a pair of columns. */
#pragma once

#include "device/cpu/kernels/unpack.h"

/* Columns are summed from zero in ranges, which stay in the first cache while the tokens pass. */
enum { RANGE = 128 };

struct tile_range {
    const uint8_t *codes;
    size_t first, count; /* columns of x */
    const float *scales; /* [PANEL], or NULL */
    ptrdiff_t ahead, apart;
    size_t unused_rows;
};

/* Goes through the memory that a range asks for, in order though rows are read in passes, and in pieces of
 * up to a line. It takes its two places in turn. */
struct fetcher {
    const uint8_t *next, *other;
    size_t stride;
};

SPECIALISED struct fetcher fetcher_of(const struct tile_range *range, size_t piece)
{
    const uint8_t *start = range->codes + range->ahead;
    return range->apart ? (struct fetcher){start, start + range->apart, piece}
                        : (struct fetcher){start, start + piece, 2 * piece};
}

SPECIALISED void fetch_pieces(struct fetcher *fetcher, size_t count)
{
    UNROLLED
    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(fetcher->next);
        *fetcher = (struct fetcher){fetcher->other, fetcher->next + fetcher->stride, fetcher->stride};
    }
}

/* Its totals lie outside it, or Clang would not see that the sizes are constants. */
struct tile {
    size_t vectors, tokens;
    floats (*totals)[LONE_VECTORS]; /* [tokens] */
};

/* Adds the products of the `count` columns, 1 or 2, from `column` on. `codes` are those of the tile's first
 * row. */
SPECIALISED void add_pair(struct tile *tile, enum code code, const uint8_t *codes, const void *const *x,
                          size_t column, size_t count);

SPECIALISED size_t column_bytes(enum code code)
{
    return PANEL * (code == CODE_F32 ? 4 : code == CODE_E4M3 ? 1 : 2);
}

/* From one row to the next: a code, or a pair of them. */
SPECIALISED size_t row_bytes(enum code code)
{
    return code == CODE_F32 || code == CODE_BF16 ? 4 : 2;
}

/* Few tokens take more rows, to have enough sums under way. */
SPECIALISED size_t tile_vectors(size_t tokens)
{
    if (tokens <= 2)
        return tokens == 1 ? LONE_VECTORS : smaller(LONE_VECTORS, 2 * TILE_VECTORS);
    return tokens == 8 ? TILE_VECTORS / 2 : TILE_VECTORS;
}

SPECIALISED void multiply_tile(enum code code, size_t tokens, bool fetch, const struct tile_range *range,
                               const void *const *x, float *restrict sums)
{
    const size_t vectors = tile_vectors(tokens);
    const size_t end = range->first + range->count;
    const size_t pair_bytes = 2 * column_bytes(code), share = pair_bytes * vectors * LANES / PANEL;
    struct fetcher fetcher = fetcher_of(range, smaller(share, LINE));
    for (size_t row = 0; row < PANEL - range->unused_rows; row += vectors * LANES) {
        floats totals[TILE_TOKENS][LONE_VECTORS] = {0};
        struct tile tile = {vectors, tokens, totals};
        const uint8_t *codes = range->codes + row * row_bytes(code);
        size_t column = range->first;
        for (; column + 2 <= end; column += 2, codes += pair_bytes) {
            if (fetch)
                fetch_pieces(&fetcher, divide_up(share, LINE));
            add_pair(&tile, code, codes, x, column, 2);
        }
        if (column < end)
            add_pair(&tile, code, codes, x, column, 1);
        UNROLLED
        for (size_t v = 0; v < vectors; v++) {
            floats scale = range->scales ? floats_load(range->scales + row + v * LANES) : floats_all(1);
            UNROLLED
            for (size_t t = 0; t < tokens; t++) {
                float *sum = sums + t * PANEL + row + v * LANES;
                floats_store(sum, floats_fma(totals[t][v], scale, floats_load(sum)));
            }
        }
    }
}

/* Many tiles share the fetching out among them. Of a few, the first fetches as it goes. */
SPECIALISED void multiply_tiles(enum code code, const struct tile_range *range, const void *const *x,
                                size_t tokens, float *sums)
{
    bool shared = tokens >= 4 * TILE_TOKENS;
    size_t lines = range->count * column_bytes(code) / LINE, line = 0;
    struct fetcher fetcher = fetcher_of(range, LINE);
    for (size_t t = 0; t < tokens;) {
        size_t left = tokens - t, tile = left >= TILE_TOKENS ? TILE_TOKENS : smaller(left, 4);
        if (left == 8 && tile == 6) /* which would leave a poor tile of 2 */
            tile = 4;
        bool fetch = !shared && t == 0;
        for (; shared && line * tokens < lines * (t + tile); line++)
            fetch_pieces(&fetcher, 1);
        if (tile == TILE_TOKENS)
            multiply_tile(code, TILE_TOKENS, fetch, range, x + t, sums + t * PANEL);
        else if (tile == 4)
            multiply_tile(code, 4, fetch, range, x + t, sums + t * PANEL);
        else if (tile == 3)
            multiply_tile(code, 3, fetch, range, x + t, sums + t * PANEL);
        else if (tile == 2)
            multiply_tile(code, 2, fetch, range, x + t, sums + t * PANEL);
        else
            multiply_tile(code, 1, true, range, x + t, sums + t * PANEL);
        t += tile;
    }
}

/* The range of float codes that starts at column `first`. Its scales go to `scales`. */
SPECIALISED struct tile_range range_at(const struct panel *panel, size_t first, float scales[PANEL])
{
    const struct weight_layout *layout = panel->layout;
    if (!layout->format.group) {
        ptrdiff_t offset = (ptrdiff_t)(first * column_bytes(layout->format.code));
        return (struct tile_range){panel->data + offset,
                                   first,
                                   smaller(RANGE, panel->columns - first),
                                   .ahead = panel->ahead - (panel->apart ? offset / 2 : 0),
                                   panel->apart,
                                   panel->unused_rows};
    }
    const uint8_t *segment = panel->data + first / layout->span * layout->segment_bytes;
    prefetch(segment + panel->ahead, LINE);
    for (size_t row = 0; row < PANEL; row += LANES)
        floats_store(scales + row, float_code_scales(&layout->format, segment, row));
    return (struct tile_range){segment + layout->head_bytes, first,
                               smaller(layout->span, panel->columns - first), scales, .ahead = panel->ahead};
}
