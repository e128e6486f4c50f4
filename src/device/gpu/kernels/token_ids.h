/* A block gives one row's token. */
KERNEL(token_ids, WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE int, out, 0);
    BUFFER(DEVICE const struct step_row, rows, 1);
    BUFFER(DEVICE const uint, sampled, 2);
    ARGUMENTS(struct embed_arguments, a);
    if (thread_index == 0)
        out[block_x] = (int)lesser(token_at(rows, sampled, block_x), a.rows - 1);
}
