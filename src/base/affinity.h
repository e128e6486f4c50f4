/* Which of a machine's cores and memory nodes one rank uses. docs/reference/benchmark.md gives the rules. */
#pragma once

#include <hwloc.h>
#include <stdbool.h>

/* A zeroed affinity binds nothing. */
struct affinity {
    hwloc_topology_t topology;
    size_t threads;
    hwloc_cpuset_t *seats; /* [threads], or NULL to leave the threads to the system */
    hwloc_nodeset_t nodes; /* for the weights, or NULL likewise */
};

struct affinity_wish {
    size_t rank, ranks; /* on this machine */
    size_t threads;     /* 0 for one on each of the rank's cores, within its part of the quota */
    size_t quota;       /* as system_quota gives it */
};

/* Takes the topology, which may be NULL after a failure. Free the affinity after a failure too. */
bool affinity_plan(struct affinity *affinity, hwloc_topology_t topology, const struct affinity_wish *wish);
void affinity_free(struct affinity *affinity);

/* What follows only affects speed, so a system that refuses is left to its own choice. */

/* Binds the calling thread. */
void affinity_apply(const struct affinity *affinity, size_t thread);

/* Whether the calling thread runs elsewhere than on its own core, which takes nanoseconds to tell. The second
 * moves it there, and leaves it as free as it was. */
bool affinity_strayed(const struct affinity *affinity);
void affinity_return(const struct affinity *affinity);

/* For pages that were not touched yet. */
void affinity_place(const struct affinity *affinity, void *memory, size_t size);
