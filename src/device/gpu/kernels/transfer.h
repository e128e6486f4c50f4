/* The GPU's side of its traffic with the host: copies to and from memory that both see, and flags. */

/* block_y counts rows, and block_z the ranks of a gather. */
KERNEL(copy, COPY_THREADS)
{
    BEGIN_KERNEL;
    BUFFER(COHERENT DEVICE uint, to, 0);
    BUFFER(DEVICE struct queue_state, state, 1);
    BUFFER(COHERENT DEVICE const uint, from, 2);
    BUFFER(DEVICE const struct step_row, rows, 3);
    BUFFER(DEVICE const uint, ranges, 4); /* [ranks][first, end] */
    ARGUMENTS(struct copy_arguments, a);
    uint first = a.rank_words ? ranges[2 * block_z] : 0,
         width = a.rank_words ? ranges[2 * block_z + 1] - first : a.width;
    uint row = a.by_source_row ? rows[block_y].source_row : block_y;
    from += (ulong)block_z * a.rank_words + (ulong)row * (a.rank_words ? width : a.from_pitch);
    to += (ulong)block_y * a.to_pitch + first;
    bool finite = true;
    UNROLL
    for (uint offset = 0; offset < COPY_BLOCK_WORDS; offset += COPY_THREADS) {
        uint i = block_x * COPY_BLOCK_WORDS + offset + thread_index;
        if (i < width) {
            uint word = from[i];
            to[i] = word;
            finite = finite && is_finite(bits_float(word));
        }
    }
    publish_stores();
    if (a.clears_blame && thread_index == 0)
        flag_store(&state->nonfinite, BLAME_NONE);
    if (a.blame && !finite && flag_load(&state->nonfinite) == BLAME_NONE)
        flag_store(&state->nonfinite, a.blame);
}

/* The wait is bounded, since a process that is killed can never answer. When it ends unanswered, all later
 * kernels do nothing, so the host can go on from here. */
INLINE void await_answer(DEVICE struct queue_state *state, DEVICE struct queue_flags *flags, uint spins)
{
    uint number = state->collectives;
    for (uint spin = 0; spin < spins && flag_load(&flags->answered) != number && !flag_load(&flags->aborted);
         spin++) {
        spin_pause();
        system_fence();
    }
    bool answered = flag_load(&flags->answered) == number;
    system_fence();
    state->halted = !answered;
    flag_store(answered ? &flags->passed : &flags->expired, number);
}

/* Tells the host that the kernels before it are done, and may wait for its answer. */
KERNEL(signal_host, WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE struct queue_state, state, 0);
    BUFFER(DEVICE struct queue_flags, flags, 1);
    ARGUMENTS(struct signal_arguments, a);
    if (thread_index != 0)
        return;
    if (state->nonfinite == BLAME_THIS_RANK) {
        state->nonfinite = BLAME_ELSEWHERE;
        flag_store(&flags->nonfinite_count, ++state->nonfinite_count);
    }
    if (a.requests && !a.spins) {
        flag_store(&flags->gate, 0);
        system_fence();
        if (flag_load(&flags->aborted)) /* the host may have opened it just before */
            flag_store(&flags->gate, 1);
    }
    system_fence();
    if (a.ticket)
        flag_store(&flags->finished, a.ticket);
    if (a.requests)
        flag_store(&flags->requested, ++state->collectives);
    if (a.spins)
        await_answer(state, flags, a.spins);
    publish_stores();
}
