/* A leading rank 0's channel to the launcher that started it, which alone can start ranks. They trade JSON:
 *
 *     leader    timeout, restarts     its heartbeat
 *               recall                all followers leave the job, and their hosts are called again
 *               start                 which places get a rank
 *     launcher  roll, surveying       each place's `host`, `state` and whether it is `paired`, on any change
 *               join_info             the job environment of the ranks that were started
 *
 * The launcher's news have the count of `recalls` so far. A place is an entry of the job's list of hosts,
 * which may grow. Its state is "called" until its agent answers, "leaving" while its follower finishes a
 * step, and then "ready", "running", and "ended" or "crashed". After a call that failed it is "absent", with
 * a `reason`. A machine that is no longer paired is "removed". */
#pragma once

#include "launch/rank_line.h"

/* Takes the line. With `restarts`, the loss of a follower no longer ends the job. Heartbeats stop while
 * `*stuck`, so that the launcher does. */
struct supervisor_client *supervisor_client_open(int line, double timeout, bool restarts,
                                                 const atomic_bool *stuck);
void supervisor_client_close(struct supervisor_client *self); /* takes NULL too */

void supervisor_client_recall(struct supervisor_client *self);

/* For any thread: the roll, or NULL if there was none since the last recall. Release it with json_decref. */
json_t *supervisor_client_roll(struct supervisor_client *self);

/* Has ranks started in the `chosen` of so many places, which must be ready, and joins them. */
yoke_group *supervisor_client_start(struct supervisor_client *self, const bool *chosen, int count);
