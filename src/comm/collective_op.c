#include "comm/collective_op.h"

#include <stdio.h>

#include "base/system.h"

/* A subject holds, from its lowest bit: operation, type, root, count. */
enum { TYPE_BIT = 4, ROOT_BIT = 8, COUNT_BIT = 16 };

static uint64_t subject_of(const struct collective_op *call)
{
    return call->operation | call->type << TYPE_BIT | call->root << ROOT_BIT |
           (uint64_t)call->count << COUNT_BIT;
}

struct op_description {
    char text[80];
};

static struct op_description describe(uint64_t subject)
{
    static const char *const NAMES[OPERATIONS] = {"all_sum",    "all_max",   "all_min", "sum_scatter",
                                                  "all_gather", "broadcast", "barrier"};
    enum collective_type operation = (subject & 0xf) % OPERATIONS;
    const char *name = NAMES[operation], *type = ITEM_TYPES[(subject >> TYPE_BIT & 0xf) % TYPES].name;
    size_t count = subject >> COUNT_BIT;
    struct op_description words;
    if (operation == BARRIER)
        snprintf(words.text, sizeof words.text, "%s", name);
    else if (operation == BROADCAST)
        snprintf(words.text, sizeof words.text, "%s of %zu bytes from rank %d", name, count,
                 (int)(subject >> ROOT_BIT & 0xff));
    else
        snprintf(words.text, sizeof words.text, "%s of %zu %s", name, count,
                 operation == ALL_GATHER ? "bytes" : type);
    return words;
}

bool collective_op_begin(struct collective_op *call)
{
    const yoke_group *group = call->group;
    call->deadline = clock_now() + group->timeout;
    if (group->failed)
        return failure("an earlier collective of this group failed");
    if ((unsigned)call->type >= TYPES)
        return failure("%d is not a yoke_type", (int)call->type);
    if (call->root < 0 || call->root >= group->size)
        return failure("the root is %d, but the group has ranks 0 to %d", call->root, group->size - 1);
    return call->count <= UINT64_MAX >> COUNT_BIT || failure("%zu items are too many", call->count);
}

bool collective_op_end(const struct collective_op *call, bool ok)
{
    yoke_group *group = call->group;
    if (ok || group->failed)
        return ok;
    group->failed = true;
    char cause[ERROR_CAPACITY], reason[ERROR_CAPACITY + 16];
    error_copy(cause);
    snprintf(reason, sizeof reason, "it gave up: %s", cause);
    for (int peer = 0; peer < group->size; peer++)
        router_hang_up(group->router, group->places[peer], reason);
    return failure("%s", cause);
}

bool collective_op_send(const struct collective_op *call, int peer, const void *data, size_t size)
{
    yoke_group *group = call->group;
    if (member_send(group, peer, LANE_COLLECTIVES, subject_of(call), data, size))
        return true;
    /* A peer that is gone may have said why. */
    char cause[ERROR_CAPACITY];
    error_copy(cause);
    for (uint64_t subject; member_receive(group, peer, LANE_COLLECTIVES, &subject, group->received, 0, 0);)
        continue;
    return group_lost(group, peer) ? false : failure("%s", cause);
}

bool collective_op_receive(const struct collective_op *call, int peer, struct buffer *message, size_t size)
{
    yoke_group *group = call->group;
    uint64_t subject;
    if (!member_receive(group, peer, LANE_COLLECTIVES, &subject, message, call->deadline, group->timeout))
        return false;
    int from = group->places[peer].rank;
    if (subject != subject_of(call))
        return failure("rank %d on %s called %s, but rank %d called %s", from, group_host(group, peer),
                       describe(subject).text, group->places[group->rank].rank,
                       describe(subject_of(call)).text);
    return message->size == size || failure("rank %d on %s sent %zu bytes of a collective, not %zu", from,
                                            group_host(group, peer), message->size, size);
}
