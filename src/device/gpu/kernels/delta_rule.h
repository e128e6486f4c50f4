/* The gated delta rule. A slot holds [heads][KEY_DIM][channels]. Four lanes keep one channel of one head in
 * their registers through a chunk. block_y counts heads and block_z rows, of which only a chunk's first has
 * work.
 */

#define CELLS ((KEY_DIM + 3) / 4)

INLINE void store_state(DEVICE float *state, THREAD const float *cells, uint c, uint channels)
{
    UNROLL
    for (uint i = 0; i < CELLS; i++)
        if (c * CELLS + i < KEY_DIM)
            state[(c * CELLS + i) * channels] = cells[i];
}

KERNEL(delta_rule, 4 * WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE float, slots, 1);
    BUFFER(DEVICE const float, queries, 2);
    BUFFER(DEVICE const float, keys, 3);
    BUFFER(DEVICE const float, values, 4);
    BUFFER(DEVICE const float, decays, 5);
    BUFFER(DEVICE const float, betas, 6);
    BUFFER(DEVICE const struct step_row, rows, 7);
    ARGUMENTS(struct recurrent_arguments, a);
    DEVICE const struct step_row *run = rows + block_z;
    if (run->offset != 0)
        return;
    uint lane = thread_index % WARP_LANES, c = fragment_column(lane);
    uint channel = (block_x * thread_count + thread_index) / WARP_LANES * 8 + fragment_row(lane);
    bool active = channel < a.channels; /* the others still take part in shuffles */
    ulong pitch = (ulong)a.slot_units * 4;
    DEVICE float *state = slots + (ulong)block_y * KEY_DIM * a.channels + channel;
    bool continues = active && (run->restored || run->position);
    ulong from = (run->restored ? run->restored : run->slot) * pitch;
    float cells[CELLS];
    UNROLL
    for (uint i = 0; i < CELLS; i++)
        cells[i] = continues && c * CELLS + i < KEY_DIM ? state[from + (c * CELLS + i) * a.channels] : 0.0f;

    for (uint row = block_z, end = block_z + run->count; row < end; row++) {
        ulong line = (ulong)row * a.heads + block_y;
        ulong first = ((ulong)row * a.key_heads + block_y / (a.heads / a.key_heads)) * KEY_DIM + c * CELLS;
        float key[CELLS], recalled = 0.0f, result = 0.0f, decay = DECAY_BY_ROW ? 1.0f : decays[line];
        UNROLL
        for (uint i = 0; i < CELLS; i++) {
            key[i] = c * CELLS + i < KEY_DIM ? keys[first + i] : 0.0f;
            if (DECAY_BY_ROW && c * CELLS + i < KEY_DIM)
                cells[i] *= decays[line * KEY_DIM + c * CELLS + i];
            recalled = fmaf(cells[i], key[i], recalled);
        }
        float value = active ? values[line * a.channels + channel] : 0.0f;
        float change = (value - quad_reduce(recalled, false) * decay) * betas[line];
        UNROLL
        for (uint i = 0; i < CELLS; i++) {
            cells[i] = fmaf(change, key[i], cells[i] * decay);
            result = fmaf(cells[i], c * CELLS + i < KEY_DIM ? queries[first + i] : 0.0f, result);
        }
        result = quad_reduce(result, false);
        if (active && c == 0)
            out[line * a.channels + channel] = result;
        if (active && rows[row].snapshot)
            store_state(state + rows[row].snapshot * pitch, cells, c, a.channels);
    }
    if (active)
        store_state(state + run->slot * pitch, cells, c, a.channels);
}
