/* The collectives: all-reduce, reduce-scatter, all-gather, broadcast and barrier.
 *
 * Every collective but the chain is an exchange, in which each rank owns a block of the data. It has up to
 * two stages: the owners are sent every rank's copy of their block and reduce them, and the owners send
 * their block to everyone. Data moves in chunks, a few ahead of those awaited, so memory stays bounded.
 *
 * In every call's first round each rank hears from all others. Ranks that disagree about the call therefore
 * notice, even if they would go on with different algorithms. */
#include <string.h>

#include "base/memory.h"
#include "comm/collective_op.h"

enum {
    CHUNK = 256 << 10,
    AHEAD = 2,                 /* rounds between sending a chunk and awaiting the peers' */
    LARGEST_DIRECT = 96 << 10, /* up to so many bytes to all peers, one stage beats two that move less */
};

/* Sizes are in bytes. Rank r's block starts at r * stride, and is cut off at `total`. */
struct block_exchange {
    size_t total, block, stride;
    const char *in; /* for the first stage: all blocks */
    char *own;      /* this rank's block, between the stages */
    char *out;      /* for the second stage: all blocks */
};

struct byte_span {
    size_t start, size;
};

static struct byte_span chunk_of(const struct collective_op *call, const struct block_exchange *exchange,
                                 int owner, size_t round)
{
    size_t first = smaller(owner * exchange->stride, exchange->total);
    size_t end = smaller(first + exchange->block, exchange->total),
           start = smaller(first + round * CHUNK, end);
    bool empty = call->operation == BROADCAST && owner != call->root;
    return (struct byte_span){start, empty ? 0 : smaller(CHUNK, end - start)};
}

static void reduce(const struct collective_op *call, void *out, const void *a, const void *b, size_t size)
{
    const struct element_type *type = &ITEM_TYPES[call->type];
    enum reduce_op how = call->operation == ALL_MAX   ? REDUCE_MAX
                         : call->operation == ALL_MIN ? REDUCE_MIN
                                                      : REDUCE_SUM;
    type->reduce(how, out, a, b, size / type->size);
}

/* Each rank starts with the next, so that they do not all send to the same one at once. */
static int peer_in_turn(const yoke_group *group, int turn)
{
    return (group->rank + turn) % group->size;
}

static bool send_to_owners(const struct collective_op *call, const struct block_exchange *exchange,
                           size_t round)
{
    for (int turn = 1; turn < call->group->size; turn++) {
        int peer = peer_in_turn(call->group, turn);
        struct byte_span chunk = chunk_of(call, exchange, peer, round);
        if (!collective_op_send(call, peer, exchange->in + chunk.start, chunk.size))
            return false;
    }
    return true;
}

static char *own_chunk(const struct block_exchange *exchange, struct byte_span chunk, size_t round)
{
    return exchange->own + (chunk.size ? round * CHUNK : 0);
}

static bool reduce_own(const struct collective_op *call, const struct block_exchange *exchange, size_t round)
{
    yoke_group *group = call->group;
    struct byte_span chunk = chunk_of(call, exchange, group->rank, round);
    const char *sum = NULL;
    for (int rank = 0; rank < group->size; rank++) {
        struct buffer *message = &group->received[rank > 0];
        if (rank != group->rank && !collective_op_receive(call, rank, message, chunk.size))
            return false;
        const char *term = rank == group->rank ? exchange->in + chunk.start : message->data;
        /* The result may take the place of this rank's term, but only once that is used. */
        char *result = rank < group->rank ? group->received[0].data : own_chunk(exchange, chunk, round);
        if (rank > 0)
            reduce(call, result, sum, term, chunk.size);
        sum = rank > 0 ? result : term;
    }
    if (group->size == 1)
        memmove(own_chunk(exchange, chunk, round), exchange->in + chunk.start, chunk.size);
    return true;
}

static bool send_own(const struct collective_op *call, const struct block_exchange *exchange, size_t round)
{
    struct byte_span chunk = chunk_of(call, exchange, call->group->rank, round);
    for (int turn = 1; turn < call->group->size; turn++)
        if (!collective_op_send(call, peer_in_turn(call->group, turn), own_chunk(exchange, chunk, round),
                                chunk.size))
            return false;
    return true;
}

static bool receive_from_owners(const struct collective_op *call, const struct block_exchange *exchange,
                                size_t round)
{
    yoke_group *group = call->group;
    for (int turn = group->size - 1; turn > 0; turn--) {
        int peer = peer_in_turn(group, turn);
        struct byte_span chunk = chunk_of(call, exchange, peer, round);
        if (!collective_op_receive(call, peer, group->received, chunk.size))
            return false;
        memcpy(exchange->out + chunk.start, group->received[0].data, chunk.size);
    }
    return true;
}

/* Each step receives just what the peers sent AHEAD steps before, and in that order. A round before the first
 * wraps around, and so is skipped like one after the last. */
static bool run_exchange(const struct collective_op *call, const struct block_exchange *exchange)
{
    size_t rounds = larger(divide_up(exchange->block, CHUNK), 1);
    bool ok = true;
    for (size_t step = 0; ok && step < rounds + 2 * AHEAD; step++) {
        size_t middle = step - AHEAD, last = middle - AHEAD;
        if (exchange->in && step < rounds)
            ok = send_to_owners(call, exchange, step);
        if (exchange->in && middle < rounds)
            ok = ok && reduce_own(call, exchange, middle);
        if (exchange->out && middle < rounds)
            ok = ok && send_own(call, exchange, middle);
        if (exchange->out && last < rounds)
            ok = ok && receive_from_owners(call, exchange, last);
    }
    return ok;
}

/* Stands in for the caller's pointers, which may be NULL, when there are no bytes. */
static char nothing[1];

static bool meet(const struct collective_op *call)
{
    return run_exchange(call, &(struct block_exchange){.own = nothing, .out = nothing});
}

static bool pass_up(const struct collective_op *call, const char *in, char *out, size_t size)
{
    yoke_group *group = call->group;
    struct buffer *sum = group->received;
    if (group->rank == 0)
        return collective_op_send(call, 1, in, size);
    if (!collective_op_receive(call, group->rank - 1, sum, size))
        return false;
    bool last = group->rank == group->size - 1;
    reduce(call, last ? out : sum->data, sum->data, in, size);
    return last || collective_op_send(call, group->rank + 1, sum->data, size);
}

static bool pass_down(const struct collective_op *call, char *out, size_t size)
{
    yoke_group *group = call->group;
    if (group->rank < group->size - 1) {
        if (!collective_op_receive(call, group->rank + 1, group->received, size))
            return false;
        memcpy(out, group->received[0].data, size);
    }
    return group->rank == 0 || collective_op_send(call, group->rank - 1, out, size);
}

/* Chunks of the sum grow on their way up the ranks, and come back down whole. So each link carries the data
 * once each way, and nothing is forwarded. A ring's usual algorithm starts each block at another rank, which
 * would change the order of the sum. */
static bool run_chain(const struct collective_op *call, const char *in, char *out, size_t total)
{
    size_t rounds = divide_up(total, CHUNK),
           lag = AHEAD * (size_t)(call->group->size - 1 - call->group->rank);
    bool ok = meet(call);
    for (size_t step = 0; ok && step < rounds + lag; step++) {
        size_t up = step * CHUNK, down = (step - lag) * CHUNK;
        if (step < rounds)
            ok = pass_up(call, in + up, out + up, smaller(CHUNK, total - up));
        if (step >= lag)
            ok = ok && pass_down(call, out + down, smaller(CHUNK, total - down));
    }
    return ok;
}

static bool reduce_all(const struct collective_op *call, const char *in, char *out)
{
    const yoke_group *group = call->group;
    size_t item = ITEM_TYPES[call->type].size, total = call->count * item;
    /* Every rank owns everything. Two ranks would move no less with two stages. */
    if (group->size <= 2 || total * (group->size - 1) <= LARGEST_DIRECT)
        return run_exchange(call, &(struct block_exchange){total, total, 0, in, out, NULL});
    if (!group->meshed)
        return run_chain(call, in, out, total);
    size_t block = divide_up(call->count, group->size) * item;
    return run_exchange(call, &(struct block_exchange){total, block, block, in,
                                                       out + smaller(group->rank * block, total), out});
}

static bool all_reduce(yoke_group *group, enum collective_type operation, const void *in, void *out,
                       size_t count, yoke_type type)
{
    struct collective_op call = {.group = group, .operation = operation, .type = type, .count = count};
    return collective_op_end(&call, collective_op_begin(&call) &&
                                        (count ? reduce_all(&call, in, out) : meet(&call)));
}

bool yoke_group_all_sum(yoke_group *group, const void *in, void *out, size_t count, yoke_type type)
{
    return all_reduce(group, ALL_SUM, in, out, count, type);
}

bool yoke_group_all_max(yoke_group *group, const void *in, void *out, size_t count, yoke_type type)
{
    return all_reduce(group, ALL_MAX, in, out, count, type);
}

bool yoke_group_all_min(yoke_group *group, const void *in, void *out, size_t count, yoke_type type)
{
    return all_reduce(group, ALL_MIN, in, out, count, type);
}

static bool scatter(const struct collective_op *call, const char *in, char *out)
{
    size_t block = call->count * ITEM_TYPES[call->type].size;
    return run_exchange(call,
                        &(struct block_exchange){block * call->group->size, block, block, in, out, NULL});
}

bool yoke_group_sum_scatter(yoke_group *group, const void *in, void *out, size_t count, yoke_type type)
{
    struct collective_op call = {.group = group, .operation = SUM_SCATTER, .type = type, .count = count};
    return collective_op_end(&call,
                             collective_op_begin(&call) && (count ? scatter(&call, in, out) : meet(&call)));
}

static bool gather(const struct collective_op *call, const char *in, char *out)
{
    size_t block = call->count;
    char *own = out + call->group->rank * block;
    if (own != in)
        memmove(own, in, block);
    return run_exchange(call,
                        &(struct block_exchange){block * call->group->size, block, block, NULL, own, out});
}

bool yoke_group_all_gather(yoke_group *group, const void *in, void *out, size_t size)
{
    struct collective_op call = {.group = group, .operation = ALL_GATHER, .count = size};
    return collective_op_end(&call,
                             collective_op_begin(&call) && (size ? gather(&call, in, out) : meet(&call)));
}

/* The other ranks' empty chunks keep the root from running ahead. */
bool yoke_group_broadcast(yoke_group *group, void *data, size_t size, int root)
{
    struct collective_op call = {.group = group, .operation = BROADCAST, .count = size, .root = root};
    struct block_exchange exchange = {size, size, 0, NULL, data, data};
    return collective_op_end(&call, collective_op_begin(&call) &&
                                        (size ? run_exchange(&call, &exchange) : meet(&call)));
}

bool yoke_group_barrier(yoke_group *group)
{
    struct collective_op call = {.group = group, .operation = BARRIER};
    return collective_op_end(&call, collective_op_begin(&call) && meet(&call));
}
