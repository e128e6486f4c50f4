/* Chooses and opens this rank's link to each other rank. */
#pragma once

#include "comm/job_env.h"
#include "comm/multipath.h"

/* By rank. Neighbours in rank order always have a link. Other pairs may have none, at either end. */
struct link_setup {
    struct job_env job_env;
    bool over_mpi;
    struct link *links[GROUP_MOST_RANKS];
    struct multipath *multipaths[GROUP_MOST_RANKS]; /* for the links that are */
    char *descriptions[GROUP_MOST_RANKS];           /* the part that never changes, or NULL */
};

/* Takes a zeroed link setup, which must be closed also after a failure. `name` is yoke_group_join's backend,
 * and the join info may be NULL. */
bool link_setup_open(struct link_setup *link_setup, const char *name, const struct join_info *join_info,
                     double seconds);

/* Adds the present state of a link, for people. Any thread may call it. */
void link_setup_describe(const struct link_setup *link_setup, int peer, struct buffer *text);

/* Delivers what is still queued, until `deadline` at most. */
void link_setup_close(struct link_setup *link_setup, double deadline);
