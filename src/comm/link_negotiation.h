/* Makes the link between two ranks from their TCP lines. Both take the same steps, and talk over the first.
 */
#pragma once

#include "comm/connector.h"
#include "comm/multipath.h"

enum need { UNWANTED, OPTIONAL, REQUIRED };

struct pair {
    const struct roster *roster;
    int peer;
    double deadline;
    enum need shared_memory, rdma;
    struct connection lines[ROSTER_MOST_ADDRESSES]; /* a link is NULL once it has been taken over */
    int line_count;

    struct bond *bond;         /* if that is what the link is */
    struct buffer description; /* or for a bond, what to add to its own */
};

struct link *pair_link(struct pair *pair);
