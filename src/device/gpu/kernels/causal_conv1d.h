/* A causal convolution of TAPS taps. A thread takes one channel through one chunk. There is a block_y for
 * each row, and only a chunk's first has work. A slot holds [channels][TAPS]: the latest inputs, oldest
 * first. */
KERNEL(convolve, 4 * WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE float, slots, 1);
    BUFFER(DEVICE const float, input, 2);
    BUFFER(DEVICE const float, filter, 3);
    BUFFER(DEVICE const struct step_row, rows, 4);
    ARGUMENTS(struct recurrent_arguments, a);
    uint channel = block_x * thread_count + thread_index;
    DEVICE const struct step_row *run = rows + block_y;
    if (channel >= a.channels || run->offset != 0)
        return;
    ulong pitch = (ulong)a.slot_units * 4;
    DEVICE float *state = slots + channel * TAPS;
    float recent[TAPS], taps[TAPS];
    UNROLL
    for (uint i = 0; i < TAPS; i++) {
        recent[i] = run->restored   ? state[run->restored * pitch + i]
                    : run->position ? state[run->slot * pitch + i]
                                    : 0.0f;
        taps[i] = filter[channel * TAPS + i];
    }
    for (uint row = block_y, end = block_y + run->count; row < end; row++) {
        uint snapshot = rows[row].snapshot;
        float sum = 0.0f;
        UNROLL
        for (uint i = 0; i < TAPS; i++) {
            recent[i] = i + 1 < TAPS ? recent[(i + 1) % TAPS] : input[(ulong)row * a.channels + channel];
            sum += recent[i] * taps[i];
            if (snapshot)
                state[snapshot * pitch + i] = recent[i];
        }
        out[(ulong)row * a.channels + channel] = sum;
    }
    UNROLL
    for (uint i = 0; i < TAPS; i++)
        state[run->slot * pitch + i] = recent[i];
}
