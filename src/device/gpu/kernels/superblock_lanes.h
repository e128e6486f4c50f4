/* What weights/superblock_unpack.h needs. A thread is one lane, and reads one row of a panel's superblock. */

struct superblock_lanes {
    DEVICE const uchar *start;
    uint row;
};

INLINE uint lane_word(struct superblock_lanes lanes, uint index)
{
    return (
        (DEVICE const uint *)(lanes.start + SUPERBLOCK_BYTES % 4 * TILE_ROWS))[index * TILE_ROWS + lanes.row];
}

INLINE uint lane_half(struct superblock_lanes lanes)
{
    return ((DEVICE const ushort *)lanes.start)[lanes.row];
}

INLINE uint lane_bytes(uint codes, uint a, uint b, uint c, uint d)
{
    uint found = 0;
    UNROLL
    for (uint shift = 0; shift < 32; shift += 8) {
        uint code = codes >> shift, word = code & 8 ? (code & 4 ? d : c) : (code & 4 ? b : a);
        found |= (word >> code % 4 * 8 & 255) << shift;
    }
    return found;
}

#define lane_constant(number) (number)
#define LANE_WORD uint
#define LANE_FLOAT float
#define LANE_FUNCTION INLINE
#define LANE_UNROLL UNROLL
#define LANE_ENTRY(table, index) (table)[index]
#define lane_float(word) ((float)(int)(word))
#define lane_from_bits bits_float
