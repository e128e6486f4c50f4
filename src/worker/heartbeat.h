/* Tells slow ranks from dead ones, on a thread of its own. Rank 0 and each follower trade heartbeats,
 * whatever they compute and however long that takes.
 *
 * The first fault that a rank finds is final. That abandons the job there, so every wait ends with
 * it, and calls off the watchdog. Followers judge only rank 0, and leave all else to it: were they to end on
 * finding a neighbour gone, nobody could tell who went first. */
#pragma once

#include "base/json.h"
#include "base/watchdog.h"
#include "yoke/comm.h"

/* Ranks that answer may be without progress for so many timeouts. */
enum { STALL_TIMEOUTS = 6 };

/* One heartbeat serves one job after another. */
struct heartbeat *heartbeat_create(void);
void heartbeat_free(struct heartbeat *heartbeat); /* takes NULL too */
bool heartbeat_start(struct heartbeat *heartbeat, yoke_group *job);
void heartbeat_stop(struct heartbeat *heartbeat); /* before the job is left; harmless when stopped */

struct watchdog *heartbeat_watchdog(struct heartbeat *heartbeat); /* gives NULL for NULL */

/* Beats now. `figures` is an object for rank 0 to keep, whose reference it takes, or NULL. */
void heartbeat_publish(struct heartbeat *heartbeat, json_t *figures);

/* For a follower that failed: tells rank 0 the thread's error, and waits for its word. Returns whether rank 0
 * was ending the job in peace anyway. */
bool heartbeat_complain(struct heartbeat *heartbeat);

/* The rest are for rank 0. From this call on, it is a fault to wait or have the watchdog armed while no rank
 * makes progress. If rank 0 is stuck itself, nothing can act on the fault: the followers end, and its
 * watchdog says so.
 */
void heartbeat_expect_progress(struct heartbeat *heartbeat);

/* Fails with the verdict if there is one within `seconds`. `culprit` gets the rank at fault, or 0 for none.
 */
bool heartbeat_check(struct heartbeat *heartbeat, double seconds, int *culprit);

/* Fails, naming the rank that last spoiled its numbers. */
bool heartbeat_blame_nonfinite(struct heartbeat *heartbeat);

/* For any thread: a list of each rank's figures, with its `host`, `pid`, `peak` memory, `links`, seconds of
 * `silence`, and `state`: loading, ready, silent, lost or stopped. */
json_t *heartbeat_read(struct heartbeat *heartbeat);
