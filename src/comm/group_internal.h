/* Inside a group: what its messages and its collectives share. */
#pragma once

#include <stdatomic.h>

#include "comm/router.h"

struct yoke_group {
    struct router *router;
    int rank, size;
    struct mailbox_address
        places[GROUP_MOST_RANKS]; /* each member's rank in the job, and its mailbox for this group */
    atomic_bool lost[GROUP_MOST_RANKS];
    double timeout;
    bool meshed;               /* whether every two members have a link */
    bool failed;               /* after a collective has */
    struct buffer received[2]; /* of the thread that uses comm.h */
};

/* As the router's calls, with ranks of the group and errors that name them. `seconds` is for the error. */
bool member_send(yoke_group *group, int peer, enum lane lane, uint64_t subject, const void *data,
                 size_t size);
bool member_receive(yoke_group *group, int peer, enum lane lane, uint64_t *subject, struct buffer *message,
                    double deadline, double seconds);
