#include "device/cpu/x86/avx2.h"

/* Sums `run` quads at a time in 16 bits, and then widens with a weight. Those hold eight products of 127 with
 * codes of 5 bits, four with 6, and two with 7. */
SPECIALISED words dot_small(const words *quads, size_t shift, uint32_t mask, size_t run, const int8_t *x)
{
    words total = {0};
    UNROLLED
    for (size_t first = 0; first < 4; first += run) {
        __m256i sum = _mm256_setzero_si256();
        UNROLLED
        for (size_t i = first; i < first + run; i++) {
            __m256i codes = (__m256i)(quads[i] >> shift & mask);
            sum = _mm256_add_epi16(sum,
                                   _mm256_maddubs_epi16(codes, _mm256_set1_epi32((int)word_at(x + 4 * i))));
        }
        total += (words)_mm256_madd_epi16(sum, _mm256_set1_epi16((short)(1 << shift)));
    }
    return total;
}

SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    if (bits <= 7)
        return sum + dot_small(quads, 0, UINT32_MAX, bits <= 5 ? 4 : 8 - bits, x);
    return sum + dot_small(quads, 0, 0x0f0f0f0f, 4, x) + dot_small(quads, 4, 0x0f0f0f0f, 4, x);
}

/* Unlike the broadcast of integers, this one takes none of the arithmetic units of AMD's processors. */
SPECIALISED __m256i word_everywhere(const void *word)
{
    __m256i vector;
    __asm__("vbroadcastss %1, %0" : "=x"(vector) : "m"(*(const char(*)[4])word));
    return vector;
}

/* The gather instruction is slower than this on AMD's processors. */
SPECIALISED words load_entries(const uint32_t *table, const uint64_t places[LANES])
{
    __m256i pairs[LANES / 2];
    UNROLLED
    for (size_t i = 0; i < LANES / 2; i++)
        pairs[i] = _mm256_blend_epi32(word_everywhere(table + places[2 * i]),
                                      word_everywhere(table + places[2 * i + 1]), 0xaa);
    return (words)_mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xcc),
                                     _mm256_blend_epi32(pairs[2], pairs[3], 0xcc), 0xf0);
}

/* Places have 16 bits. */
SPECIALISED words words_gather(const uint32_t *table, words places)
{
    __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)places),
                                      _mm256_extracti128_si256((__m256i)places, 1));
    const uint64_t fours[] = {(uint64_t)_mm_cvtsi128_si64(packed), (uint64_t)_mm_extract_epi64(packed, 1)};
    uint64_t each[LANES];
    UNROLLED
    for (size_t i = 0; i < LANES; i++)
        each[i] = (uint16_t)((uint32_t)(fours[i / 4] >> i / 2 % 2 * 32) >> i % 2 * 16);
    return load_entries(table, each);
}

/* By a field of each of the words in memory, which costs less than taking a vector apart. */
SPECIALISED words gather_by_fields(const uint32_t *table, const uint8_t *stored, unsigned shift,
                                   unsigned width)
{
    uint64_t each[LANES];
    UNROLLED
    for (size_t i = 0; i < LANES; i++) {
        memcpy(&each[i], stored + i / 2 * 8, 8);
        each[i] = width == 8 ? stored[4 * i + shift / 8] : _bextr_u64(each[i], i % 2 * 32 + shift, width);
    }
    return load_entries(table, each);
}

#define LANE_FIELD_ENTRY(table, lanes, word, shift, width)                                                   \
    gather_by_fields(table, (lanes).words + (size_t)(word)*SUPERBLOCK_ROWS * 4, shift, width)

#include "device/cpu/kernels/install.h"

/* Sixteen registers cannot keep codes as blocks.h does and still overlap enough sums. So for several tokens a
 * block of E2M1 is unpacked into memory, and the registers go to a tile of sums. For one they go to its
 * activations. The arithmetic is the same. */
enum { PANEL_VECTORS = PANEL / LANES, HELD_VECTORS = 4, HELD_TOKENS = 2 };

struct unpacked_half {
    words quads[4][PANEL_VECTORS];
    floats scales[PANEL_VECTORS];
};

/* These hold the compiler to the order as written, and make it store and load what is held in memory, of
 * which it would otherwise spill copies. */
#define NOW(vector) __asm__ volatile("" : "+x"(vector))
#define FORGET(held) __asm__ volatile("" ::"r"(held) : "memory")

SPECIALISED void multiply_unpacked(const struct unpacked_half *codes, size_t half, size_t first_vector,
                                   const struct activation_block *const *x, size_t tokens,
                                   float *restrict sums)
{
    __m256i tile[HELD_TOKENS][HELD_VECTORS] = {0}, given[HELD_TOKENS];
    UNROLLED
    for (size_t quad = 0; quad < 4; quad++) {
        UNROLLED
        for (size_t t = 0; t < tokens; t++)
            given[t] = word_everywhere(x[t]->codes + HALF * half + 4 * quad);
        UNROLLED
        for (size_t v = 0; v < HELD_VECTORS; v++) {
            __m256i weights = (__m256i)codes->quads[quad][first_vector + v];
            NOW(weights);
            UNROLLED
            for (size_t t = 0; t < tokens; t++) {
                tile[t][v] = _mm256_add_epi16(tile[t][v], _mm256_maddubs_epi16(weights, given[t]));
                NOW(tile[t][v]);
            }
        }
    }
    UNROLLED
    for (size_t i = 0; i < tokens * HELD_VECTORS; i++) {
        size_t t = i / HELD_VECTORS, v = i % HELD_VECTORS;
        tile[t][v] = _mm256_add_epi32(_mm256_madd_epi16(tile[t][v], _mm256_set1_epi16(1)),
                                      word_everywhere(&x[t]->starts[half]));
        NOW(tile[t][v]);
    }
    UNROLLED
    for (size_t i = 0; i < tokens * HELD_VECTORS; i++) {
        size_t t = i / HELD_VECTORS, v = i % HELD_VECTORS;
        tile[t][v] = (__m256i)floats_fma((floats)tile[t][v], floats_all(x[t]->scales[half]),
                                         floats_all(x[t]->biases[half]));
        NOW(tile[t][v]);
    }
    UNROLLED
    for (size_t i = 0; i < tokens * HELD_VECTORS; i++) {
        size_t t = i / HELD_VECTORS, v = i % HELD_VECTORS;
        float *sum = sums + t * PANEL + (first_vector + v) * LANES;
        floats_store(sum, floats_fma((floats)tile[t][v], codes->scales[first_vector + v], floats_load(sum)));
    }
}

SPECIALISED const uint8_t *codes_of_half(const struct weight_layout *layout, const uint8_t *segment,
                                         size_t half)
{
    return segment + layout->head_bytes + half * HALF * PANEL / 2;
}

SPECIALISED void unpack_half(const struct weight_layout *layout, const uint8_t *segment, size_t half,
                             ptrdiff_t ahead, struct unpacked_half *codes)
{
    const uint8_t *packed = codes_of_half(layout, segment, half);
    prefetch(segment + ahead + half * LINE, LINE);
    UNROLLED
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        prefetch(packed + ahead + v * LINE, LINE);
        codes->scales[v] = load_scales(&layout->format, segment, half, v * LANES);
        UNROLLED
        for (size_t quad = 0; quad < 4; quad++)
            codes->quads[quad][v] = load_quad(CODE_E2M1, 4, packed, quad, v * LANES);
        FORGET(codes);
    }
}

SPECIALISED void multiply_halves(const struct unpacked_half *halves, const void *const *x, size_t index,
                                 size_t tokens, float *sums)
{
    const struct activation_block *given[HELD_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++) {
        given[t] = (const struct activation_block *)x[t] + index;
        __builtin_prefetch(given[t] + 1);
    }
    UNROLLED
    for (size_t i = 0; i < 2 * PANEL_VECTORS / HELD_VECTORS; i++) {
        FORGET(halves);
        multiply_unpacked(&halves[i % 2], i % 2, i / 2 * HELD_VECTORS, given, tokens, sums);
    }
}

SPECIALISED void multiply_several(const struct weight_layout *layout, const uint8_t *segment, ptrdiff_t ahead,
                                  const void *const *x, size_t index, size_t tokens, float *sums)
{
    struct unpacked_half halves[2];
    UNROLLED
    for (size_t half = 0; half < 2; half++)
        unpack_half(layout, segment, half, ahead, &halves[half]);
    size_t first = 0;
    for (; first + HELD_TOKENS <= tokens; first += HELD_TOKENS)
        multiply_halves(halves, x + first, index, HELD_TOKENS, sums + first * PANEL);
    if (first < tokens)
        multiply_halves(halves, x + first, index, 1, sums + first * PANEL);
}

SPECIALISED void multiply_lone(const struct weight_layout *layout, const uint8_t *segment, size_t half,
                               ptrdiff_t ahead, const struct activation_block *x, float *restrict sums)
{
    const uint8_t *packed = codes_of_half(layout, segment, half);
    const struct activation_block given = *x; /* out of reach of FORGET, which keeps the rows in order */
    prefetch(segment + ahead + half * LINE, LINE);
    UNROLLED
    for (size_t row = 0; row < PANEL; row += LANES) {
        words quads[4];
        prefetch(packed + ahead + row / LANES * LINE, LINE);
        UNROLLED
        for (size_t quad = 0; quad < 4; quad++)
            quads[quad] = load_quad(CODE_E2M1, 4, packed, quad, row);
        floats_store(sums + row,
                     floats_fma(e2m1_products(quads, &given, half),
                                load_scales(&layout->format, segment, half, row), floats_load(sums + row)));
        FORGET(sums);
    }
}

SPECIALISED void multiply_e2m1(struct weight_layout layout, const struct panel *panel, const void *const *x,
                               size_t tokens, float *sums)
{
    const size_t blocks = divide_up(panel->columns, BLOCK);
    const ptrdiff_t ahead = panel->ahead;
    const uint8_t *segment = panel->data;
    for (size_t index = 0; tokens > 1 && index < blocks; index++, segment += layout.segment_bytes)
        multiply_several(&layout, segment, ahead, x, index, tokens, sums);
    for (size_t index = 0; tokens == 1 && index < blocks; index++, segment += layout.segment_bytes) {
        UNROLLED
        for (size_t half = 0; half < 2; half++)
            multiply_lone(&layout, segment, half, ahead, (const struct activation_block *)x[0] + index, sums);
    }
}

/* Products of whole bytes would saturate, so a block of 8-bit codes is unpacked into its two nibbles, once
 * for all tokens. */
struct unpacked_bytes {
    words nibbles[PANEL_VECTORS][QUADS][2];
    floats scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
};

SPECIALISED void split_bytes(words quad, words nibbles[static 2])
{
    nibbles[0] = quad & 0x0f0f0f0f;
    nibbles[1] = quad >> 4 & 0x0f0f0f0f;
}

enum { BYTE_TOKENS = 4 };

SPECIALISED void multiply_nibbles(const struct unpacked_bytes *codes, size_t v,
                                  const struct activation_block *const *x, size_t tokens,
                                  float *restrict sums)
{
    floats products[BYTE_TOKENS];
    UNROLLED
    for (size_t half = 0; half < 2; half++) {
        __m256i tile[BYTE_TOKENS][2];
        UNROLLED
        for (size_t quad = 4 * half; quad < 4 * half + 4; quad++) {
            UNROLLED
            for (size_t t = 0; t < tokens; t++) {
                __m256i given = word_everywhere(x[t]->codes + 4 * quad);
                UNROLLED
                for (size_t i = 0; i < 2; i++) {
                    __m256i product = _mm256_maddubs_epi16((__m256i)codes->nibbles[v][quad][i], given);
                    tile[t][i] = quad % 4 ? _mm256_add_epi16(tile[t][i], product) : product;
                    NOW(tile[t][i]);
                }
            }
        }
        UNROLLED
        for (size_t t = 0; t < tokens; t++) {
            floats dots =
                _mm256_cvtepi32_ps(_mm256_add_epi32(_mm256_madd_epi16(tile[t][0], _mm256_set1_epi16(1)),
                                                    _mm256_madd_epi16(tile[t][1], _mm256_set1_epi16(16))));
            if (half)
                products[t] = floats_fma(dots, floats_all(x[t]->scales[1]), products[t]);
            else
                products[t] = dots * floats_all(x[t]->scales[0]);
        }
    }
    UNROLLED
    for (size_t t = 0; t < tokens; t++) {
        float *sum = sums + t * PANEL + v * LANES;
        floats_store(sum, floats_fma(products[t], codes->scales[v],
                                     floats_fma(codes->offsets[v], floats_all(x[t]->sum), floats_load(sum))));
    }
}

SPECIALISED void pass_nibbles(const struct unpacked_bytes *codes, const void *const *x, size_t index,
                              size_t tokens, float *sums)
{
    const struct activation_block *given[BYTE_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++) {
        given[t] = (const struct activation_block *)x[t] + index;
        __builtin_prefetch(given[t] + 1);
    }
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        FORGET(codes);
        multiply_nibbles(codes, v, given, tokens, sums);
    }
}

static void multiply_unpacked_bytes(const struct unpacked_bytes *codes, const void *const *x, size_t index,
                                    size_t tokens, float *sums)
{
    size_t first = 0;
    for (; first + BYTE_TOKENS <= tokens; first += BYTE_TOKENS)
        pass_nibbles(codes, x + first, index, BYTE_TOKENS, sums + first * PANEL);
    for (; first < tokens; first++)
        pass_nibbles(codes, x + first, index, 1, sums + first * PANEL);
}

static void multiply_bytes(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const struct weight_layout layout = with_codes(*panel->layout, CODE_UNSIGNED, 8);
    const size_t each = layout.span / BLOCK;
    struct unpacked_bytes codes;
    for (size_t index = 0; index < divide_up(panel->columns, BLOCK); index++) {
        const uint8_t *segment = panel->data + index / each * layout.segment_bytes,
                      *block = segment + layout.head_bytes + index % each * layout.block_bytes;
        prefetch(segment + panel->ahead, 2 * LINE);
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            prefetch_share(&layout, block + panel->ahead, v, PANEL_VECTORS);
            codes.scales[v] = load_scales(&layout.format, segment, 0, v * LANES);
            codes.offsets[v] = load_offsets(&layout, segment, v * LANES, codes.scales[v]);
            UNROLLED
            for (size_t quad = 0; quad < QUADS; quad++)
                split_bytes(load_quad(CODE_UNSIGNED, 8, block, quad, v * LANES), codes.nibbles[v][quad]);
        }
        multiply_unpacked_bytes(&codes, x, index, tokens, sums);
    }
}

static void multiply_iq4(const struct unpacked_panel *panel, const void *const *x, size_t index,
                         size_t tokens, float *sums)
{
    struct unpacked_bytes codes;
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        codes.scales[v] = panel->halves[v][0].scale;
        codes.offsets[v] = panel->halves[v][0].offset;
        UNROLLED
        for (size_t quad = 0; quad < QUADS; quad++)
            split_bytes(panel->halves[v][quad / 4].quads[quad % 4], codes.nibbles[v][quad]);
    }
    multiply_unpacked_bytes(&codes, x, index, tokens, sums);
}

static void multiply_any(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const struct format *format = &panel->layout->format;
    if (is_e2m1(format, 16, DTYPE_E4M3))
        multiply_e2m1(e2m1_layout(16, DTYPE_E4M3), panel, x, tokens, sums);
    else if (is_e2m1(format, 32, DTYPE_E8M0))
        multiply_e2m1(e2m1_layout(32, DTYPE_E8M0), panel, x, tokens, sums);
    else if (tokens >= BYTE_TOKENS && format->code == CODE_UNSIGNED && format->bits == 8)
        multiply_bytes(panel, x, tokens, sums);
    else if (tokens >= BYTE_TOKENS && format->superblocks && UNPACKERS[format->superblocks].bits == 8)
        walk_superblocks(panel, x, tokens, sums, multiply_iq4);
    else
        multiply_quantised(panel, x, tokens, sums);
}

void install_avx2(struct kernels *kernels)
{
    install_all(kernels);
    kernels->multiply[FORM_BLOCKS] = multiply_any;
}
