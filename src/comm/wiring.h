/* Chooses and opens this rank's link to each other rank. */
#pragma once

#include "comm/link.h"
#include "comm/roster.h"

/* By rank. Neighbours in rank order always have a link. Other pairs may have none, at either end. */
struct wiring {
    struct roster roster;
    struct link *links[GROUP_MOST_RANKS];
    char *descriptions[GROUP_MOST_RANKS]; /* of the links, for people */
};

/* Takes a zeroed wiring, which must be closed also after a failure. `name` is yoke_group_join's backend, and
 * the invitation may be NULL. */
bool wiring_open(struct wiring *wiring, const char *name, const struct invitation *invitation,
                 double seconds);

/* Delivers what is still queued, until `deadline` at most. */
void wiring_close(struct wiring *wiring, double deadline);
