/* A thread takes one channel of one row from the row before it in its chunk. */

KERNEL(token_shift, 4 * WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE const float, input, 1);
    BUFFER(DEVICE const struct step_row, rows, 2);
    ARGUMENTS(struct recurrent_arguments, a);
    uint channel = block_x * thread_count + thread_index;
    ulong item = (ulong)block_y * a.channels + channel;
    if (channel < a.channels)
        out[item] = rows[block_y].offset ? input[item - a.channels] : 0.0f;
}
