/* The way from each rank to each other, where not every pair has a link. All ranks hold the same table. */
#pragma once

#include <stdint.h>

#include "comm/link_setup.h"

struct routes {
    int size;
    uint8_t next[GROUP_MOST_RANKS][GROUP_MOST_RANKS]; /* [at][to]: the next rank on a shortest way */
};

/* Every rank calls this, to tell the others which links it has. */
bool routes_learn(struct routes *routes, const struct link_setup *link_setup, double deadline);

static inline bool routes_direct(const struct routes *routes, int from, int to)
{
    return routes->next[from][to] == to;
}

/* The rank that hands `at` the messages from `from` to `to`, or -1 if they never come to `at`. */
int routes_before(const struct routes *routes, int from, int to, int at);

/* Whether some pair's messages pass through `rank`. */
bool routes_pass(const struct routes *routes, int rank);
