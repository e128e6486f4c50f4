/* Tells slow ranks from dead ones, on a thread of its own. Rank 0 and each follower trade heartbeats,
 * whatever they compute and however long that takes.
 *
 * The first fault that a rank finds is its *verdict*. That abandons the job there, so every wait ends with
 * it, and calls off the vigil. Followers judge only rank 0, and leave all else to it: were they to end on
 * finding a neighbour gone, nobody could tell who went first. */
#pragma once

#include "base/json.h"
#include "base/watchdog.h"
#include "yoke/comm.h"

/* Ranks that answer may be without progress for so many timeouts. */
enum { STALL_TIMEOUTS = 6 };

/* One pulse serves one job after another. */
struct pulse *pulse_create(void);
void pulse_free(struct pulse *pulse); /* takes NULL too */
bool pulse_start(struct pulse *pulse, yoke_group *job);
void pulse_stop(struct pulse *pulse); /* before the job is left; harmless when stopped */

struct vigil *pulse_vigil(struct pulse *pulse); /* gives NULL for NULL */

/* Beats now. `figures` is an object for rank 0 to keep, whose reference it takes, or NULL. */
void pulse_publish(struct pulse *pulse, json_t *figures);

/* For a follower that failed: tells rank 0 the thread's error, and waits for its word. Returns whether rank 0
 * was ending the job in peace anyway. */
bool pulse_complain(struct pulse *pulse);

/* The rest are for rank 0. From this call on, it is a fault to wait or be engaged while no rank makes
 * progress. If rank 0 is stuck itself, nothing can act on the verdict: the followers end, and its vigil says
 * so.
 */
void pulse_expect_progress(struct pulse *pulse);

/* Fails with the verdict if there is one within `seconds`. `culprit` gets the rank at fault, or 0 for none.
 */
bool pulse_check(struct pulse *pulse, double seconds, int *culprit);

/* Fails, naming the rank that last spoiled its numbers. */
bool pulse_blame_numbers(struct pulse *pulse);

/* For any thread: a list of each rank's figures, with its `host`, `pid`, `peak` memory, `links`, seconds of
 * `silence`, and `state`: loading, ready, silent, lost or stopped. */
json_t *pulse_read(struct pulse *pulse);
