/* Reads weights in their own bits. The host defines the format, as value = (code * scale + offset) * factor:
 * CODE_*, BITS, SCALE_* with SCALE_BYTES, GROUP, SHARED_SCALES, OFFSET_* and FACTORED. TERMS is 1 or 3.
 *
 * The order along k is free, so a lane takes 16 neighbouring columns of a chunk, from rows g and g + 8. They
 * are 16 pairs of codes, and share a scale in each row. weights.c packs them. */

#define VECTOR_WORDS (BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1)

struct packed {
    uint words[BITS];
    uint scales[2], offsets[2];
};

/* Two neighbouring numbers of so many bytes each. They stay as they were read, since a warp waits for a load
 * at the first instruction that uses it. */
INLINE void load_two(DEVICE const uchar *from, uint index, uint bytes, THREAD uint *two)
{
    if (bytes == 4) {
        words2 words = ((DEVICE const words2 *)from)[index];
        two[0] = words.x;
        two[1] = words.y;
    } else {
        two[0] = bytes == 2 ? ((DEVICE const uint *)from)[index] : ((DEVICE const ushort *)from)[index];
    }
}

INLINE uint one_of_two(THREAD const uint *two, uint bytes, uint which)
{
    return bytes == 4 ? two[which] : two[0] >> 8 * bytes * which & (bytes == 2 ? 0xffff : 0xff);
}

#ifdef SUPERBLOCK_TYPE
INLINE void load_packed(DEVICE const uchar *panel, struct panel_layout layout, uint chunk, uint g, uint c,
                        THREAD struct packed *w)
{
    uint column = chunk * CHUNK + c * 16;
    UNROLL
    for (uint row = 0; row < 2; row++) {
        struct superblock_lanes lanes = {panel + column / SUPERBLOCK_ITEMS * (SUPERBLOCK_BYTES * TILE_ROWS),
                                         g + 8 * row};
        struct unpacked_columns some =
            superblock_unpack(SUPERBLOCK_TYPE, lanes, superblock_units_of(SUPERBLOCK_TYPE, lanes),
                              column % SUPERBLOCK_ITEMS / 32, c % 2);
        UNROLL
        for (uint i = 0; i < 4; i++) /* a pair's codes go into the two halves */
            w->words[4 * row + i] = (some.quads[i] & 0xff0000ff) | (some.quads[i] >> 8 & 0xff00) |
                                    (some.quads[i] << 8 & 0xff0000);
        w->scales[row] = float_bits(some.scale);
        w->offsets[row] = float_bits(some.offset);
    }
}
#else
INLINE void load_packed(DEVICE const uchar *panel, struct panel_layout layout, uint chunk, uint g, uint c,
                        THREAD struct packed *w)
{
    DEVICE const uint *codes =
        (DEVICE const uint *)panel + chunk * (BITS * WARP_LANES) + (4 * g + c) * VECTOR_WORDS;
    UNROLL
    for (uint i = 0; i < BITS; i += VECTOR_WORDS) {
#if VECTOR_WORDS == 4
        words4 four = load_streaming((DEVICE const words4 *)(codes + i * WARP_LANES));
        w->words[i] = four.x;
        w->words[i + 1] = four.y;
        w->words[i + 2] = four.z;
        w->words[i + 3] = four.w;
#elif VECTOR_WORDS == 2
        words2 two = load_streaming((DEVICE const words2 *)(codes + i * WARP_LANES));
        w->words[i] = two.x;
        w->words[i + 1] = two.y;
#else
        w->words[i] = load_streaming(codes + i * WARP_LANES);
#endif
    }
#if GROUP
    uint group = (chunk * CHUNK + c * 16) / GROUP;
    load_two(panel + layout.scales, SHARED_SCALES ? group : group * 8 + g, SCALE_BYTES, w->scales);
#endif
#if defined(OFFSET_BIAS)
    load_two(panel + layout.offsets, group * 8 + g, SCALE_BYTES, w->offsets);
#elif defined(OFFSET_POINT)
    load_two(panel + layout.offsets, group * 8 + g, 1, w->offsets);
#endif
}
#endif

INLINE float factor_of(DEVICE const uchar *panel, struct panel_layout layout, uint row)
{
    return FACTORED ? ((DEVICE const float *)(panel + layout.factors))[row] : 1.0f;
}

/* Two codes, at bits 0 and 16. Their bits are in planes of 16, 8, 4, 2 and 1. */
INLINE uint code_pair(THREAD const struct packed *w, uint pair)
{
    uint codes = 0, done = 0;
    UNROLL
    for (uint width = 16; width > 0; width /= 2) {
        if (BITS & width)
            codes |= (w->words[done + pair * width / 16] >> pair * width % 16 & ((1u << width) - 1) * 0x10001)
                     << done;
        done += BITS & width;
    }
    return codes;
}

/* A small float's bits in the places of an F16's are its value over a power of two, also if it is subnormal.
 */
INLINE float e4m3_float(uint code)
{
    return f16_float((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
}

INLINE float code_float(uint code)
{
#if defined(CODE_F16)
    return f16_float(code);
#elif defined(CODE_BF16)
    return bits_float(code << 16);
#elif defined(CODE_E4M3)
    return e4m3_float(code);
#elif defined(CODE_E2M1)
    return f16_float((code & 8) << 12 | (code & 7) << 9) * 16384.0f;
#else
    return bits_float(0x4b000000 | code) - 8388608.0f; /* faster than a conversion */
#endif
}

INLINE float scale_float(uint bits)
{
#if defined(SCALE_F16)
    return f16_float(bits);
#elif defined(SCALE_BF16)
    return bits_float(bits << 16);
#elif defined(SCALE_E4M3)
    return e4m3_float(bits);
#elif defined(SCALE_E8M0)
    return bits_float(greater(bits << 23, 1 << 22));
#else
    return bits_float(bits);
#endif
}

/* Pairs 0 to 7 are of row g, and the others of row g + 8. The factor is left out. */
INLINE void weight_floats(THREAD const struct packed *w, uint pair, THREAD float *low, THREAD float *high)
{
#if BITS == 32
    *low = bits_float(w->words[2 * pair]);
    *high = bits_float(w->words[2 * pair + 1]);
#else
    uint codes = code_pair(w, pair);
    *low = code_float(codes & 0xffff);
    *high = code_float(codes >> 16);
#endif
#if GROUP
    float scale = scale_float(one_of_two(w->scales, SCALE_BYTES, pair / 8)), offset = 0.0f;
#if defined(OFFSET_BIAS)
    offset = scale_float(one_of_two(w->offsets, SCALE_BYTES, pair / 8));
#elif defined(OFFSET_MIDDLE)
    offset = -scale * (float)(1 << (BITS - 1));
#elif defined(OFFSET_POINT)
    offset = -scale * (float)one_of_two(w->offsets, 1, pair / 8);
#endif
    *low = fmaf(*low, scale, offset);
    *high = fmaf(*high, scale, offset);
#endif
}

/* Where a code times its scale is a BF16 exactly, two are unpacked at a time. */
#if TERMS == 1 && (defined(CODE_E2M1) || defined(CODE_E4M3)) &&                                              \
    (!GROUP || defined(SCALE_E8M0) || (defined(CODE_E2M1) && defined(SCALE_E4M3)))
#define EXACT_IN_BF16
#ifdef FLUSHES_SUBNORMALS
INLINE uint weight_pair(THREAD const struct packed *w, uint pair)
{
    float low, high;
    weight_floats(w, pair, &low, &high);
    return float_bits(low) >> 16 | (float_bits(high) & 0xffff0000);
}
#else
#define TWICE_POWER_OF_2(exponent) (((127 + (exponent)) << 7) * 0x10001u) /* as BF16s */

INLINE uint e4m3_pair(uint codes)
{
    return bf16x2_multiply((codes & 0x800080) << 8 | (codes & 0x7f007f) << 4, TWICE_POWER_OF_2(120));
}

/* The values over 2^126. One multiplication copies each code to where its sign and its other bits belong. */
INLINE uint e2m1_pair(THREAD const struct packed *w, uint pair)
{
    uint word = w->words[pair / 4] >> pair % 4 / 2 * 8, shift = pair % 2 * 4;
    return (word & 0xf000fu << shift) * (0x1040u >> shift) & 0x81c081c0;
}

#ifdef SCALE_E4M3
/* NVFP4 needs one multiplication if its scale has the 2^126 in it. Only 2^118 fits, and the sums get the
 * rest. */
#define SUM_FACTOR 256.0f
INLINE uint weight_pair(THREAD const struct packed *w, uint pair)
{
    uint scales = e4m3_pair(one_of_two(w->scales, 1, 0) | one_of_two(w->scales, 1, 1) << 16);
    scales = bf16x2_multiply(scales, TWICE_POWER_OF_2(118));
    return bf16x2_multiply(e2m1_pair(w, pair), one_of_two(&scales, 2, pair / 8) * 0x10001);
}
#else
INLINE uint weight_pair(THREAD const struct packed *w, uint pair)
{
#ifdef CODE_E2M1
    uint values = bf16x2_multiply(e2m1_pair(w, pair), TWICE_POWER_OF_2(126));
#else
    uint values = e4m3_pair(code_pair(w, pair));
#endif
#if GROUP
    float scale = scale_float(one_of_two(w->scales, SCALE_BYTES, pair / 8));
    values = bf16x2_multiply(values, (float_bits(scale) >> 16) * 0x10001);
#endif
    return values;
}
#endif
#endif
#elif TERMS == 1 && defined(CODE_BF16)
#define EXACT_IN_BF16
#define weight_pair code_pair
#endif

/* For the sums of what `unpack` gives. */
#ifndef SUM_FACTOR
#define SUM_FACTOR 1.0f
#endif

/* As the matrix instructions would get them, for one term. */
INLINE void rounded_weights(THREAD const struct packed *w, uint pair, THREAD float *low, THREAD float *high)
{
    weight_floats(w, pair, low, high);
#ifndef EXACT_IN_BF16
    uint rounded = bf16x2_from_floats(*low, *high);
    *low = bits_float(rounded << 16);
    *high = bits_float(rounded & 0xffff0000);
#endif
}

/* The first operand of a chunk's four matrix instructions. */
struct weight_fragments {
    uint steps[4][TERMS][4];
};

INLINE void put_floats(THREAD struct weight_fragments *a, uint pair, float low, float high)
{
    UNROLL
    for (uint term = 0; term < TERMS; term++)
        a->steps[pair % 8 / 2][term][pair / 8 + pair % 2 * 2] = next_term(&low, &high);
}

INLINE void unpack(THREAD const struct packed *w, THREAD struct weight_fragments *a)
{
    UNROLL
    for (uint pair = 0; pair < 16; pair++) {
#ifdef EXACT_IN_BF16
        a->steps[pair % 8 / 2][0][pair / 8 + pair % 2 * 2] = weight_pair(w, pair);
#else
        float low, high;
        weight_floats(w, pair, &low, &high);
        put_floats(a, pair, low, high);
#endif
    }
}

/* The second operand: a lane's 16 columns of one token. In memory a line is [TERMS][chunks][CHUNK] BF16s. */
struct input_fragments {
    uint pairs[TERMS][8];
};

INLINE void load_input(DEVICE const ushort *line, uint chunks, uint chunk, uint c,
                       THREAD struct input_fragments *b)
{
    UNROLL
    for (uint term = 0; term < TERMS; term++) {
        load_four(line + (term * chunks + chunk) * CHUNK + c * 16, b->pairs[term]);
        load_four(line + (term * chunks + chunk) * CHUNK + c * 16 + 8, b->pairs[term] + 4);
    }
}

/* Products of two small terms are below an F32's last bit. */
INLINE void multiply_chunk(THREAD float *sums, THREAD const struct weight_fragments *a,
                           THREAD const struct input_fragments *b, uint lane)
{
    UNROLL
    for (uint step = 0; step < 4; step++) {
        UNROLL
        for (uint i = 0; i < TERMS * TERMS; i++)
            if (i / TERMS + i % TERMS < TERMS)
                mma_bf16(sums, a->steps[step][i / TERMS], b->pairs[i % TERMS][2 * step],
                         b->pairs[i % TERMS][2 * step + 1], lane);
    }
}
