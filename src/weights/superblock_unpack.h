/* Unpacks the K and IQ types, for the host, the CPU's vectors and the GPU alike. A lane holds one row.
 *
 * A superblock is read as words, after any lone F16 at either of its ends has been set apart, and after
 * block_types.c has repacked the bits of IQ1_M, IQ2_S and IQ3_S. In every type, 16 columns are unsigned codes
 * with one scale and one offset. The file that includes this supplies:
 *
 *     LANE_WORD, LANE_FLOAT, LANE_FUNCTION, LANE_UNROLL, and struct superblock_lanes
 *     lane_word(lanes, index), lane_half(lanes)   a word, and the bits of the lone F16
 *     lane_float(word), lane_from_bits(word)      a signed integer's value; a float's bits
 *     lane_bytes(codes, a, b, c, d)               looks each byte up in the 16 bytes of four words
 *     lane_constant(number)                       the number
 *     LANE_ENTRY(table, index)                    looks a word up in one of iq_codebooks.h */

/* The entry for a field of a word. An includer may have a faster way. */
#ifndef LANE_FIELD_ENTRY
#define LANE_FIELD_ENTRY(table, lanes, word, shift, width)                                                   \
    LANE_ENTRY(table, lane_word(lanes, word) >> (shift) & ((1u << (width)) - 1))
#endif
/* For a byte of a list that starts at a word. */
#define LANE_BYTE_ENTRY(table, lanes, word, index)                                                           \
    LANE_FIELD_ENTRY(table, lanes, (word) + (index) / 4, (index) % 4 * 8, 8)
#define FOUR_BYTES(a, b, c, d) ((a) | (b) << 8 | (c) << 16 | (unsigned)(d) << 24)

/* What a superblock's small scales and minimums are multiples of. */
struct superblock_units {
    LANE_FLOAT scale, minimum;
};

struct unpacked_columns {
    LANE_WORD quads[4]; /* a code in each byte */
    LANE_FLOAT scale, offset;
};

/* Of a list of fields that starts at a word. */
LANE_FUNCTION LANE_WORD lane_field(struct superblock_lanes b, unsigned word, unsigned index, unsigned width)
{
    return lane_word(b, word + index * width / 32) >> index * width % 32 & ((1u << width) - 1);
}

LANE_FUNCTION LANE_WORD lane_plane(struct superblock_lanes b, unsigned word, unsigned shift, unsigned width)
{
    return lane_word(b, word) >> shift & ((1u << width) - 1) * 0x01010101;
}

/* From the low half. Many units are subnormal F16s, and this meets no subnormal F32, which is slow or
 * flushed. */
LANE_FUNCTION LANE_FLOAT lane_from_f16(LANE_WORD bits)
{
    LANE_WORD exponent = bits >> 10 & 31, normal = (exponent + 31) >> 5;
    return lane_float((bits & 1023) | normal << 10) *
           lane_from_bits((bits & 0x8000) << 16 | (exponent + 103 - normal) << 23);
}

LANE_FUNCTION struct superblock_units superblock_units_of(unsigned type, struct superblock_lanes b)
{
    LANE_WORD bits;
    if (type == Q2_K)
        bits = lane_word(b, 20);
    else if (type == Q4_K || type == Q5_K || type == IQ4_XS)
        bits = lane_word(b, 0);
    else if (type == IQ1_M)
        bits = lane_field(b, 12, 3, 4) | lane_field(b, 12, 7, 4) << 4 | lane_field(b, 12, 11, 4) << 8 |
               lane_field(b, 12, 15, 4) << 12;
    else
        bits = lane_half(b);
    struct superblock_units units = {lane_from_f16(bits), lane_from_f16(bits >> 16)};
    if (type >= IQ1_S && type <= IQ2_S)
        units.scale *= 0.25f;
    else if (type == IQ3_S)
        units.scale *= 2.0f;
    return units;
}

/* IQ1 to IQ3 unpack 8 columns at once, as nibbles: the first four in the bytes' low ones. A nibble has the
 * rank of a magnitude, and the sign in its top bit. The product makes four copies of the signs, 7 bits apart.
 */
LANE_FUNCTION LANE_WORD seven_signs(LANE_WORD signs)
{
    return (signs & 127) * lane_constant(0x01020408) & lane_constant(0x88888888);
}

/* A repacked word has the signs of a whole block. */
LANE_FUNCTION LANE_WORD eight_signs(LANE_WORD signs, unsigned eight)
{
    return signs << eight & 0x88888888;
}
/* The eighth makes the count of negative ones even. The product adds up the nibbles. */
LANE_FUNCTION LANE_WORD signs_with_parity(LANE_WORD signs)
{
    return seven_signs(signs) | (seven_signs(signs) * lane_constant(0x11111111) & 0x80000000);
}

/* In the rest, a block has 32 columns, and a `part` is its first or last 16. */
LANE_FUNCTION LANE_WORD k_quad(unsigned type, struct superblock_lanes b, unsigned block, unsigned quad)
{
    if (type == Q2_K)
        return lane_plane(b, 4 + block / 4 * 8 + quad, block % 4 * 2, 2);
    if (type == Q3_K)
        return lane_plane(b, 8 + block / 4 * 8 + quad, block % 4 * 2, 2) | lane_plane(b, quad, block, 1) << 2;
    if (type == Q4_K)
        return lane_plane(b, 4 + block / 2 * 8 + quad, block % 2 * 4, 4);
    if (type == Q5_K)
        return lane_plane(b, 12 + block / 2 * 8 + quad, block % 2 * 4, 4) | lane_plane(b, 4 + quad, block, 1)
                                                                                << 4;
    return lane_plane(b, block / 4 * 16 + block % 2 * 8 + quad, block % 4 / 2 * 4, 4) |
           lane_plane(b, 32 + block / 4 * 8 + quad, block % 4 * 2, 2) << 4;
}

/* The `eight`th 8 columns of a block. In IQ1, one sign shifts all their values. */
LANE_FUNCTION LANE_WORD iq_eight(unsigned type, struct superblock_lanes b, unsigned block, unsigned eight)
{
    if (type == IQ1_S)
        return LANE_ENTRY(IQ1_S_CODEBOOK, lane_field(b, block, eight, 8) |
                                              (lane_field(b, 8, block, 16) >> 3 * eight & 7) << 8) |
               (lane_field(b, 8, block, 16) >> 15) * lane_constant(0x88888888);
    if (type == IQ1_M) {
        LANE_WORD last = lane_word(b, 8 + block / 2) >> block % 2 * 16;
        LANE_WORD entry =
            eight < 2 ? LANE_FIELD_ENTRY(IQ1_S_CODEBOOK, b, block, 21 * eight, 11)
            : eight == 2
                ? LANE_FIELD_ENTRY(IQ1_S_CODEBOOK, b, 8 + block / 2, block % 2 * 16, 11)
                : LANE_ENTRY(IQ1_S_CODEBOOK, (lane_word(b, block) >> 11 & 1023) | (last >> 1 & 1024));
        return entry | eight_signs((last >> 12 & 15) * lane_constant(0x11111111), eight);
    }
    if (type == IQ2_XXS)
        return LANE_BYTE_ENTRY(IQ2_XXS_CODEBOOK, b, 2 * block, eight) |
               signs_with_parity(lane_word(b, 2 * block + 1) >> 7 * eight);
    if (type == IQ2_S)
        return (eight < 3 ? LANE_FIELD_ENTRY(IQ2_S_CODEBOOK, b, block, 10 * eight, 10)
                          : LANE_ENTRY(IQ2_S_CODEBOOK, lane_word(b, block) >> 30 | lane_field(b, 16, block, 8)
                                                                                       << 2)) |
               eight_signs(lane_word(b, 8 + block), eight);
    if (type == IQ2_XS)
        return LANE_FIELD_ENTRY(IQ2_XS_CODEBOOK, b, 2 * block + eight / 2, eight % 2 * 16, 9) |
               signs_with_parity(lane_word(b, 2 * block + eight / 2) >> (eight % 2 * 16 + 9));
    if (type == IQ3_XXS)
        return LANE_BYTE_ENTRY(IQ3_XXS_CODEBOOK, b, 2 * block, 2 * eight) |
               LANE_BYTE_ENTRY(IQ3_XXS_CODEBOOK, b, 2 * block, 2 * eight + 1) << 4 |
               signs_with_parity(lane_word(b, 16 + block) >> 7 * eight);
    LANE_WORD shifts = lane_field(b, 16, block, 8) << 2 >> 2 * eight;
    return (LANE_BYTE_ENTRY(IQ3_S_CODEBOOK, b, 2 * block, 2 * eight) >> (shifts & 4) & 0x07070707) |
           (LANE_BYTE_ENTRY(IQ3_S_CODEBOOK, b, 2 * block, 2 * eight + 1) << (~shifts >> 1 & 4) & 0x70707070) |
           eight_signs(lane_word(b, 18 + block), eight);
}

/* Each table has a type's values plus superblock_zero. IQ1's are 8 times as large, and IQ3_XXS's half. */
LANE_FUNCTION LANE_WORD iq_codes(unsigned type, LANE_WORD nibbles)
{
    nibbles &= 0x0f0f0f0f;
    if (type == IQ4_NL || type == IQ4_XS)
        return lane_bytes(nibbles, FOUR_BYTES(1, 24, 45, 63), FOUR_BYTES(79, 93, 106, 118),
                          FOUR_BYTES(129, 141, 153, 166), FOUR_BYTES(181, 197, 217, 241));
    if (type == IQ3_S)
        return lane_bytes(nibbles, FOUR_BYTES(16, 18, 20, 22), FOUR_BYTES(24, 26, 28, 30),
                          FOUR_BYTES(14, 12, 10, 8), FOUR_BYTES(6, 4, 2, 0));
    if (type == IQ3_XXS)
        return lane_bytes(nibbles, FOUR_BYTES(33, 37, 41, 45), FOUR_BYTES(49, 53, 57, 62),
                          FOUR_BYTES(29, 25, 21, 17), FOUR_BYTES(13, 9, 5, 0));
    if (type == IQ1_S || type == IQ1_M)
        return lane_bytes(nibbles, FOUR_BYTES(2, 10, 18, 0), 0, FOUR_BYTES(0, 8, 16, 0), 0);
    return lane_bytes(nibbles, FOUR_BYTES(51, 68, 86, 0), 0, FOUR_BYTES(35, 18, 0, 0), 0);
}

/* The code that means zero, in the types without minimums. */
LANE_FUNCTION unsigned superblock_zero(unsigned type)
{
    return type == Q3_K      ? 4
           : type == Q6_K    ? 32
           : type <= IQ1_M   ? 9
           : type <= IQ2_S   ? 43
           : type == IQ3_XXS ? 31
           : type == IQ3_S   ? 15
                             : 128;
}

/* Six bits of Q4_K and Q5_K: with `word` 1 the scale's, and with 2 the minimum's. */
LANE_FUNCTION LANE_WORD six_bits(struct superblock_lanes b, unsigned word, unsigned block)
{
    LANE_WORD own = lane_field(b, word, block % 4, 8);
    return block < 4 ? own & 63 : lane_field(b, 3, block % 4 * 2 + word - 1, 4) | own >> 6 << 4;
}

LANE_FUNCTION LANE_FLOAT small_scale(unsigned type, struct superblock_lanes b, unsigned block, unsigned part)
{
    unsigned group = 2 * block + part;
    switch (type) {
    case Q2_K:
        return lane_float(lane_field(b, 0, 2 * group, 4));
    case Q3_K:
        return lane_float((lane_field(b, 24, group % 8 * 2 + group / 8, 4) |
                           lane_field(b, 26, group % 4 * 4 + group / 4, 2) << 4) -
                          32);
    case Q4_K:
    case Q5_K:
        return lane_float(six_bits(b, 1, block));
    case Q6_K:
        return lane_float((lane_field(b, 48, group, 8) ^ 128) - 128);
    case IQ1_S:
        return lane_float(lane_field(b, 8, 4 * block + 3, 4) & 7) + 0.5f;
    case IQ1_M:
        return lane_float(lane_word(b, 12 + block / 4) >> (block % 4 / 2 * 16 + group % 4 * 3) & 7) + 0.5f;
    case IQ2_XXS:
        return lane_float(lane_field(b, 2 * block + 1, 7, 4)) + 0.5f;
    case IQ2_XS:
    case IQ2_S:
        return lane_float(lane_field(b, type == IQ2_S ? 18 : 16, group, 4)) + 0.5f;
    case IQ3_XXS:
        return lane_float(lane_field(b, 16 + block, 7, 4)) + 0.5f;
    case IQ3_S:
        return lane_float(lane_field(b, 26, block, 4)) + 0.5f;
    default:
        return lane_float((lane_field(b, 1, block, 4) | lane_field(b, 0, 8 + block, 2) << 4) - 32);
    }
}

LANE_FUNCTION struct unpacked_columns superblock_unpack(unsigned type, struct superblock_lanes b,
                                                        struct superblock_units units, unsigned block,
                                                        unsigned part)
{
    struct unpacked_columns out;
    LANE_UNROLL
    for (unsigned i = 0; i < 4; i += 2)
        if (type <= Q6_K) {
            out.quads[i] = k_quad(type, b, block, 4 * part + i);
            out.quads[i + 1] = k_quad(type, b, block, 4 * part + i + 1);
        } else if (type == IQ4_NL || type == IQ4_XS) {
            unsigned first = (type == IQ4_XS ? 2 + 4 * block : 0) + i;
            out.quads[i] = iq_codes(type, lane_word(b, first) >> 4 * part);
            out.quads[i + 1] = iq_codes(type, lane_word(b, first + 1) >> 4 * part);
        } else {
            LANE_WORD nibbles = iq_eight(type, b, block, 2 * part + i / 2);
            out.quads[i] = iq_codes(type, nibbles);
            out.quads[i + 1] = iq_codes(type, nibbles >> 4);
        }
    out.scale = units.scale;
    if (type != IQ4_NL)
        out.scale *= small_scale(type, b, block, part);
    if (type == Q2_K)
        out.offset = -units.minimum * lane_float(lane_field(b, 0, 4 * block + 2 * part + 1, 4));
    else if (type == Q4_K || type == Q5_K)
        out.offset = -units.minimum * lane_float(six_bits(b, 2, block));
    else
        out.offset = out.scale * -(float)superblock_zero(type);
    return out;
}
