/* The product with a matrix's transpose, with which MLA takes queries into its latent space. A block turns 64
 * rows of one chunk around in shared memory at a time. block_x counts tiles of tokens, block_y chunks,
 * block_z heads. */

#define WARPS (CHUNK / TILE_ROWS)

KERNEL(matmul_transposed, WARPS *WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE const uchar, weights, 1);
    BUFFER(DEVICE const ushort, input, 2);
    ARGUMENTS(struct matmul_arguments, a);
    SHARED(float, turned, CHUNK *(CHUNK + 1)); /* [column][row] */
    uint warp = thread_index / WARP_LANES, lane = thread_index % WARP_LANES;
    uint g = fragment_row(lane), c = fragment_column(lane), first_token = block_x * TOKEN_TILES * TILE_TOKENS;
    uint panels = (a.rows[0] + TILE_ROWS - 1) / TILE_ROWS, input_chunks = (a.rows[0] + CHUNK - 1) / CHUNK;
    float sums[TOKEN_TILES][4] = {{0.0f}};

    for (uint chunk = 0; chunk < input_chunks; chunk++) {
        /* The input is zero beyond the last row, so any finite weights will do there. */
        DEVICE const uchar *panel =
            weights + ((ulong)block_z * panels + lesser(chunk * WARPS + warp, panels - 1)) * a.panel.bytes;
        struct packed packed;
        load_packed(panel, a.panel, block_y, g, c, &packed);
        UNROLL
        for (uint pair = 0; pair < 16; pair++) {
            uint row = g + pair / 8 * 8,
                 place = (c * 16 + pair % 8 * 2) * (CHUNK + 1) + warp * TILE_ROWS + row;
            float low, high, factor = factor_of(panel, a.panel, row);
            weight_floats(&packed, pair, &low, &high);
            turned[place] = low * factor;
            turned[place + CHUNK + 1] = high * factor;
        }
        barrier();
        struct weight_fragments fragments;
        UNROLL
        for (uint pair = 0; pair < 16; pair++) {
            uint place = (warp * TILE_ROWS + g + pair / 8 * 8) * (CHUNK + 1) + c * 16 + pair % 8 * 2;
            put_floats(&fragments, pair, turned[place], turned[place + 1]);
        }
        barrier();
        UNROLL
        for (uint t = 0; t < TOKEN_TILES; t++) {
            if (first_token + t * TILE_TOKENS >= a.tokens)
                break;
            ulong line = (ulong)lesser(first_token + t * TILE_TOKENS + g, a.tokens - 1) * a.stack + block_z;
            struct input_fragments x;
            load_input(input + line * (TERMS * CHUNK) * input_chunks, input_chunks, chunk, c, &x);
            multiply_chunk(sums[t], &fragments, &x, lane);
        }
    }
    UNROLL
    for (uint i = 0; i < TOKEN_TILES * 4; i++) {
        uint token = first_token + i / 4 * TILE_TOKENS + 2 * c + i % 2;
        uint column = block_y * CHUNK + warp * TILE_ROWS + g + i % 4 / 2 * 8;
        if (token < a.tokens && column < a.columns)
            out[((ulong)token * a.stack + block_z) * a.columns + column] = sums[i / 4][i % 4];
    }
}
