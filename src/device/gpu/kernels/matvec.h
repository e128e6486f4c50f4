/* The product for one token, where matrix instructions run on the ordinary ALUs and seven of their eight
 * columns would be wasted. It follows matmul.h, and adds in the order of its kernels: if a matrix instruction
 * is a chain of multiply-adds along k, they all give the same bits, which the tuning checks.
 *
 * A thread takes rows g and g + 8 of one panel through one segment, and a warp four panels. */

KERNEL(matvec, MATMUL_WARPS *WARP_LANES)
{
    BEGIN_KERNEL;
    DECLARE_MATMUL_BUFFERS;
    ARGUMENTS(struct matmul_arguments, a);
    SHARED(float, partial_sums, MATMUL_WARPS * 2 * WARP_LANES);
    struct block_work task = find_task(a, outs, weights, sorted, picks, PANELS, block_x, block_y, block_z);
    uint warp = thread_index / WARP_LANES, lane = thread_index % WARP_LANES, g = lane % 8;
    DEVICE const uchar *panel = task.matrix ? panel_at(task, a, task.first_panel + lane / 8) : task.matrix;
    uint end = task.matrix ? lesser((warp + 1) * a.segment, a.panel.chunks) : 0;

    for (uint token = 0; token < task.count; token++) {
        DEVICE const ushort *line = input_line(input, task, a, token);
        float sums[2] = {0.0f, 0.0f};
        for (uint chunk = warp * a.segment; chunk < end; chunk++) {
            struct packed packed[4];
            struct input_fragments x[4];
            UNROLL
            for (uint c = 0; c < 4; c++) {
                load_packed(panel, a.panel, chunk, g, c, &packed[c]);
                load_input(line, a.panel.chunks, chunk, c, &x[c]);
            }
            UNROLL
            for (uint i = 0; i < 8 * 4 * 2; i++) {
                uint pair = i / 8, c = i / 2 % 4, row = i % 2, inputs = x[c].pairs[0][pair];
                float low, high;
                rounded_weights(&packed[c], 8 * row + pair, &low, &high);
                sums[row] = fmaf(low, bits_float(inputs << 16), sums[row]);
                sums[row] = fmaf(high, bits_float(inputs & 0xffff0000), sums[row]);
            }
        }
        partial_sums[2 * thread_index] = sums[0];
        partial_sums[2 * thread_index + 1] = sums[1];
        barrier();
        for (uint i = 0; warp == 0 && i < 2; i++) {
            uint row = (task.first_panel + lane / 8) * TILE_ROWS + g + 8 * i;
            float total = 0.0f;
            for (uint segment = 0; segment < thread_count / WARP_LANES; segment++)
                total += partial_sums[2 * (segment * WARP_LANES + lane) + i];
            if (row < task.rows)
                task.out[(ulong)line_of(task, a, token) * task.rows + row] =
                    task.matrix ? total * factor_of(panel, a.panel, g + 8 * i) : 0.0f;
        }
        barrier();
    }
}
