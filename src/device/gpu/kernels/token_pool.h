/* Pools groups of STRIDE tokens. A thread takes one channel through one chunk. There is a block_y for each
 * row, and only a chunk's first has work. A slot holds [channels][HALVES] running means, of which the last is
 * the result. With two halves, that starts from the first half's mean of the group before. */

struct pool_mean {
    float largest, total, sum;
};

INLINE void store_means(DEVICE struct pool_mean *state, THREAD const struct pool_mean *means)
{
    UNROLL
    for (uint i = 0; i < HALVES; i++)
        state[i] = means[i];
}

KERNEL(token_pool, 4 * WARP_LANES)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, out, 0);
    BUFFER(DEVICE float, slots, 1);
    BUFFER(DEVICE const float, input, 2);
    BUFFER(DEVICE const float, logits, 3);
    BUFFER(DEVICE const float, bias, 4);
    BUFFER(DEVICE const struct step_row, rows, 5);
    ARGUMENTS(struct recurrent_arguments, a);
    uint channel = block_x * thread_count + thread_index;
    DEVICE const struct step_row *run = rows + block_y;
    if (channel >= a.channels || run->offset != 0)
        return;
    ulong pitch = (ulong)a.slot_units * 4;
    DEVICE float *state = slots + channel * HALVES * 3;
    struct pool_mean empty = {-LARGEST_FLOAT, 0.0f, 0.0f}, means[HALVES];
    UNROLL
    for (uint i = 0; i < HALVES; i++) {
        means[i] = empty;
        if (run->position)
            means[i] =
                ((DEVICE struct pool_mean *)(state + (run->restored ? run->restored : run->slot) * pitch))[i];
    }
    for (uint row = block_y, end = block_y + run->count; row < end; row++) {
        uint place = rows[row].position % STRIDE;
        if (place == 0) {
            means[HALVES - 1] = means[0];
            means[0] = empty;
        }
        UNROLL
        for (uint i = 0; i < HALVES; i++) {
            ulong item = ((ulong)row * HALVES + i) * a.channels + channel;
            float logit = (HAS_LOGITS ? logits[item] : 0.0f) +
                          (HAS_BIAS ? bias[(place * HALVES + i) * a.channels + channel] : 0.0f);
            float largest = maximum(logit, means[i].largest);
            float factor = expf(means[i].largest - largest), weight = expf(logit - largest);
            means[i].largest = largest;
            means[i].total = means[i].total * factor + weight;
            means[i].sum = means[i].sum * factor + input[item] * weight;
        }
        out[(ulong)row * a.channels + channel] = means[HALVES - 1].sum / means[HALVES - 1].total;
        if (rows[row].snapshot)
            store_means((DEVICE struct pool_mean *)(state + rows[row].snapshot * pitch), means);
    }
    store_means((DEVICE struct pool_mean *)(state + run->slot * pitch), means);
}
