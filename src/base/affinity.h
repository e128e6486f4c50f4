/* Which of a machine's cores and memory nodes one rank uses. docs/benchmark.md gives the rules. */
#pragma once

#include <hwloc.h>
#include <stdbool.h>

/* A zeroed seating binds nothing. */
struct seating {
    hwloc_topology_t topology;
    size_t threads;
    hwloc_cpuset_t *seats; /* [threads], or NULL to leave the threads to the system */
    hwloc_nodeset_t nodes; /* for the weights, or NULL likewise */
};

struct seating_wish {
    size_t rank, ranks; /* on this machine */
    size_t threads;     /* 0 for one on each of the rank's cores, within its part of the quota */
    size_t quota;       /* as system_quota gives it */
};

/* Takes the topology, which may be NULL after a failure. Free the seating after a failure too. */
bool seating_plan(struct seating *seating, hwloc_topology_t topology, const struct seating_wish *wish);
void seating_free(struct seating *seating);

/* What follows only affects speed, so a system that refuses is left to its own choice. */

/* Binds the calling thread. */
void seating_sit(const struct seating *seating, size_t thread);

/* Whether the calling thread runs elsewhere than on seat 0, which takes nanoseconds to tell. The second moves
 * it there, and leaves it as free as it was. */
bool seating_strayed(const struct seating *seating);
void seating_return(const struct seating *seating);

/* For pages that were not touched yet. */
void seating_place(const struct seating *seating, void *memory, size_t size);
