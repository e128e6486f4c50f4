/* Makes the link between two ranks from their TCP connections. Both take the same steps, and talk over the
 * first.
 */
#pragma once

#include "comm/connector.h"
#include "comm/multipath.h"

enum need { UNWANTED, OPTIONAL, REQUIRED };

struct pair {
    const struct job_env *job_env;
    int peer;
    double deadline;
    enum need shared_memory, rdma;
    struct connection connections[JOB_ENV_MOST_ADDRESSES]; /* a link is NULL once it has been taken over */
    int connection_count;

    struct multipath *multipath; /* if that is what the link is */
    struct buffer description;   /* or for a multipath, what to add to its own */
};

struct link *pair_link(struct pair *pair);
