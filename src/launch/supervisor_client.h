/* A leading rank 0's channel to the launcher that started it, which alone can start ranks. They trade JSON:
 *
 *     leader    timeout, restarts     its heartbeat
 *               recall                all followers are killed, and their hosts called again
 *               start, addresses      which places get a rank, and where the leader will listen
 *     launcher  roll, recalls         each place's `host` and `state`, whenever one changes
 *               join info, recalls   the job environment of the ranks that were started
 *
 * A place is an entry of the job's list of hosts. Its state is "called" until its agent answers, and then
 * "ready", "running", and "ended" or "crashed". After a call that failed it is "absent", with a `reason`. */
#pragma once

#include "comm/job_env.h"

/* Whether this process has such a channel. */
bool supervisor_client_offered(void);

/* With `restarts`, the loss of a follower no longer ends the job. Heartbeats stop while `*stuck`, so that the
 * launcher does. */
struct supervisor_client *supervisor_client_open(const struct job_env *first, bool restarts,
                                                 const atomic_bool *stuck);
void supervisor_client_close(struct supervisor_client *self); /* takes NULL too */

void supervisor_client_recall(struct supervisor_client *self);

/* For any thread: the roll, or NULL if there was none since the last recall. Release it with json_decref. */
json_t *supervisor_client_roll(struct supervisor_client *self);

/* Has ranks started in the `chosen` places, which must be ready, and joins them. */
yoke_group *supervisor_client_start(struct supervisor_client *self, const bool *chosen);
