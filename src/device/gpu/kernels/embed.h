/* A thread gives 16 columns of one token's row, or zeros if another rank has it. block_y counts tokens. */
KERNEL(embed, 4 * WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE const uchar, weights, 1);
    BUFFER(DEVICE const struct step_row, rows, 2);
    BUFFER(DEVICE const uint, sampled, 3);
    ARGUMENTS(struct embed_arguments, a);
    uint first = (block_x * thread_count + thread_index) * 16;
    if (first >= a.columns)
        return;
    uint row = token_at(rows, sampled, block_y) - a.first_row;
    bool held = row < a.rows;
    DEVICE const uchar *panel = weights + (ulong)(held ? row / TILE_ROWS : 0) * a.panel.bytes;
    struct packed packed;
    load_packed(panel, a.panel, first / CHUNK, row % 8, first % CHUNK / 16, &packed);
    float factor = factor_of(panel, a.panel, row % TILE_ROWS);
    UNROLL
    for (uint pair = 0; pair < 16; pair++) {
        float values[2];
        weight_floats(&packed, pair, &values[0], &values[1]);
        UNROLL
        for (uint i = 0; i < 2; i++) {
            uint column = first + pair % 8 * 2 + i;
            if (pair / 8 == row % TILE_ROWS / 8 && column < a.columns)
                out[(ulong)block_y * a.columns + column] = held ? values[i] * factor : 0.0f;
        }
    }
}
