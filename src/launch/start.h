/* Takes the members of a job from new to running: calls each agent, settles where each rank will listen,
 * and only when all are ready has them start. */
#pragma once

#include "launch/job.h"
#include "launch/link_survey.h"

/* The members that will be ranks together. */
struct rendezvous {
    const struct job *job;
    int count;
    struct rank_handle *members[GROUP_MOST_RANKS];
    json_t *cables;      /* between those, or NULL */
    const char *backend; /* for those */
    bool partial;        /* the members were chosen */
    bool rejoins;        /* rank 0 runs already */
    bool reserving;
    struct link_survey survey;
    json_t *join_info; /* for such a rank 0, once the others have started */
};

/* All of a job's members, or with `chosen`, those for which it is true. */
void rendezvous_make(struct rendezvous *rendezvous, const struct job *job, struct rank_handle *members,
                     const bool *chosen);
void rendezvous_free(struct rendezvous *rendezvous);

/* Calls the members that are new. */
void start_calling(const struct job *job, struct rank_handle *members);

/* Does what can be done now, and returns whether the ranks were told to start. What goes wrong ends the
 * member concerned. */
bool start_advance(struct rendezvous *rendezvous);

/* Both of the above, for commands that are not ranks of one job. Each starts once its own host is ready,
 * whatever becomes of the others. */
void start_apart(const struct job *job, struct rank_handle *members);
