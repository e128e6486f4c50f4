#include "comm/group.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/group_internal.h"
#include "comm/mpi.h"

enum { FIRST_TIMEOUT = 600 };

bool group_launched(void)
{
    return job_env_launched() || mpi_launched();
}

static bool is_meshed(const yoke_group *group)
{
    for (int i = 0; i < group->size; i++)
        for (int j = 0; j < i; j++)
            if (!routes_direct(router_routes(group->router), group->places[i].rank, group->places[j].rank))
                return false;
    return true;
}

static yoke_group *whole_job(struct router *router)
{
    yoke_group *group = router ? allocate(1, sizeof *group) : NULL;
    if (!group) {
        if (router)
            router_close_mailbox(router, 0, NULL, 0);
        return NULL;
    }
    group->router = router;
    group->rank = router_job_env(router)->rank;
    group->size = router_job_env(router)->size;
    group->timeout = FIRST_TIMEOUT;
    for (int rank = 0; rank < group->size; rank++)
        group->places[rank].rank = rank;
    group->meshed = is_meshed(group);
    return group;
}

yoke_group *yoke_group_join(const char *backend)
{
    return whole_job(router_join(backend));
}

yoke_group *group_alone(void)
{
    return whole_job(router_alone());
}

yoke_group *group_accept(const struct join_info *join_info)
{
    return whole_job(router_accept(join_info));
}

struct split_request {
    int32_t color, key;
    uint32_t mailbox;
};

static void pin_threads(yoke_group *part, const yoke_group *group, const struct split_request *wishes)
{
    int32_t color = wishes[group->rank].color;
    for (int rank = 0; rank < group->size; rank++) {
        if (wishes[rank].color != color)
            continue;
        int seat = 0;
        for (int other = 0; other < group->size; other++)
            seat +=
                wishes[other].color == color &&
                (wishes[other].key == wishes[rank].key ? other < rank : wishes[other].key < wishes[rank].key);
        part->places[seat] = (struct mailbox_address){group->places[rank].rank, wishes[rank].mailbox};
        part->size++;
        if (rank == group->rank)
            part->rank = seat;
    }
}

yoke_group *yoke_group_split(yoke_group *group, int color, int key)
{
    struct split_request wish = {.color = color, .key = key}, wishes[GROUP_MOST_RANKS];
    if (!router_open_mailbox(group->router, &wish.mailbox))
        return NULL;
    yoke_group *part =
        yoke_group_all_gather(group, &wish, wishes, sizeof wish) ? allocate(1, sizeof *part) : NULL;
    if (!part) {
        router_close_mailbox(group->router, wish.mailbox, NULL, 0);
        return NULL;
    }
    part->router = group->router;
    part->timeout = group->timeout;
    pin_threads(part, group, wishes);
    part->meshed = is_meshed(part);
    return part;
}

void yoke_group_leave(yoke_group *group)
{
    if (!group)
        return;
    struct saved_error saved = error_save();
    router_close_mailbox(group->router, group->places[group->rank].mailbox, group->places, group->size);
    for (size_t i = 0; i < COUNT_OF(group->received); i++)
        buffer_free(&group->received[i]);
    free(group);
    error_restore(&saved);
}

int yoke_group_rank(const yoke_group *group)
{
    return group->rank;
}

int yoke_group_size(const yoke_group *group)
{
    return group->size;
}

void yoke_group_set_timeout(yoke_group *group, double seconds)
{
    group->timeout = seconds > 0 ? seconds : 0;
}

const char *yoke_group_link(const yoke_group *group, int peer)
{
    return peer >= 0 && peer < group->size ? router_describe(group->router, group->places[peer].rank)
                                           : "no such rank";
}

const struct job_env *group_job_env(const yoke_group *group)
{
    return router_job_env(group->router);
}

int group_local_rank(const yoke_group *group)
{
    const struct job_env *job_env = router_job_env(group->router);
    return job_env_count_local(job_env, job_env->rank);
}

int group_local_size(const yoke_group *group)
{
    const struct job_env *job_env = router_job_env(group->router);
    return job_env_count_local(job_env, job_env->size);
}

const char *group_host(const yoke_group *group, int rank)
{
    return router_job_env(group->router)->ranks[group->places[rank].rank].host;
}

static bool is_peer(const yoke_group *group, int peer)
{
    return (peer >= 0 && peer < group->size && peer != group->rank) ||
           failure("rank %d of %d has no link to rank %d", group->rank, group->size, peer);
}

bool member_send(yoke_group *group, int peer, enum lane lane, uint64_t subject, const void *data, size_t size)
{
    bool ok = size <= GROUP_LARGEST_MESSAGE
                  ? post_send(group->router, group->places[peer], lane, subject, data, size)
                  : failure("%zu bytes are more than a message's limit of %d", size, GROUP_LARGEST_MESSAGE);
    if (!ok && router_abandoned(group->router))
        return false;
    return ok ||
           failure_within("cannot send to rank %d on %s", group->places[peer].rank, group_host(group, peer));
}

bool member_receive(yoke_group *group, int peer, enum lane lane, uint64_t *subject, struct buffer *message,
                    double deadline, double seconds)
{
    struct mailbox_address own = group->places[group->rank];
    int from = group->places[peer].rank;
    enum arrival arrival = router_receive(group->router, own.mailbox, lane, from, subject, message, deadline);
    if (arrival == ARRIVED)
        return true;
    if (arrival == LOST) {
        if (router_abandoned(group->router))
            return false;
        group->lost[peer] = true;
        return failure_within("lost rank %d on %s", from, group_host(group, peer));
    }
    int last = routes_before(router_routes(group->router), from, own.rank, own.rank);
    if (last != from)
        return failure("rank %d on %s sent no message within %g s, or rank %d did not forward it", from,
                       group_host(group, peer), seconds, last);
    return failure("rank %d on %s sent no message within %g s", from, group_host(group, peer), seconds);
}

bool group_send(yoke_group *group, int peer, const void *data, size_t size)
{
    return is_peer(group, peer) && member_send(group, peer, LANE_MESSAGES, 0, data, size);
}

bool group_receive(yoke_group *group, int peer, struct buffer *message, double seconds)
{
    uint64_t subject;
    return is_peer(group, peer) &&
           member_receive(group, peer, LANE_MESSAGES, &subject, message, clock_now() + seconds, seconds);
}

bool group_lost(const yoke_group *group, int peer)
{
    return peer >= 0 && peer < group->size && (group->lost[peer] || router_abandoned(group->router));
}

bool group_lost_any(const yoke_group *group)
{
    return router_lost_any(group->router);
}

bool group_send_beat(yoke_group *group, int peer, const void *data, size_t size)
{
    return member_send(group, peer, LANE_HEARTBEAT, 0, data, size);
}

enum arrival group_take_beat(yoke_group *group, int peer, struct buffer *message)
{
    uint64_t subject;
    return router_receive(group->router, group->places[group->rank].mailbox, LANE_HEARTBEAT,
                          group->places[peer].rank, &subject, message, 0);
}

uint64_t group_heard(const yoke_group *group, int peer)
{
    return router_heard(group->router, group->places[peer].rank);
}

uint64_t group_naps(const yoke_group *group)
{
    return router_naps(group->router);
}

void group_abandon(yoke_group *group, const char *reason)
{
    router_abandon(group->router, reason);
}

bool yoke_group_send(yoke_group *group, const void *data, size_t size, int peer)
{
    return group_send(group, peer, data, size);
}

bool yoke_group_receive(yoke_group *group, void *data, size_t size, int peer)
{
    struct buffer *message = &group->received[0];
    if (!group_receive(group, peer, message, group->timeout))
        return false;
    if (message->size != size)
        return failure("rank %d on %s sent %zu bytes, but %zu were expected", group->places[peer].rank,
                       group_host(group, peer), message->size, size);
    if (size)
        memcpy(data, message->data, size);
    return true;
}
