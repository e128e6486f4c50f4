/* Chooses and opens this rank's link to each other rank. */
#pragma once

#include "comm/job_env.h"
#include "comm/multipath.h"

/* By rank. Neighbours in rank order always have a link. Other pairs may have none, at either end. */
struct wiring {
    struct roster roster;
    bool over_mpi;
    struct link *links[GROUP_MOST_RANKS];
    struct bond *bonds[GROUP_MOST_RANKS]; /* for the links that are */
    char *descriptions[GROUP_MOST_RANKS]; /* the part that never changes, or NULL */
};

/* Takes a zeroed wiring, which must be closed also after a failure. `name` is yoke_group_join's backend, and
 * the invitation may be NULL. */
bool wiring_open(struct wiring *wiring, const char *name, const struct invitation *invitation,
                 double seconds);

/* Adds the present state of a link, for people. Any thread may call it. */
void wiring_describe(const struct wiring *wiring, int peer, struct buffer *text);

/* Delivers what is still queued, until `deadline` at most. */
void wiring_close(struct wiring *wiring, double deadline);
