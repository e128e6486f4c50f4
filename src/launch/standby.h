/* Lets a follower outlast its job, so that it brings its weights to the next. Its agent keeps it for as long
 * as it sends heartbeats, and the launcher renews a lease. */
#pragma once

#include "base/watchdog.h"
#include "launch/rank_line.h"

/* Needs a line. Once the launcher has ended the job, a follower that neither makes progress nor leaves is
 * stuck, and its heartbeats stop. */
struct standby *standby_open(double timeout, const struct watchdog *watchdog);
void standby_close(struct standby *self); /* takes NULL too */

/* For a follower that has left its job: waits for the next and joins it. Gives NULL if none will come. */
yoke_group *standby_await_job(struct standby *self);
