/* Takes the members of a job from new to running: calls each agent, settles where each rank will listen,
 * and only when all are ready has them start. */
#pragma once

#include "cluster/job.h"
#include "cluster/member.h"

/* Does what can be done now, and returns whether the ranks were told to start. What goes wrong ends the
 * member concerned. */
bool start_advance(const struct job *job, struct member *members);

/* The same for commands that are not ranks of one job. Each starts once its own host is ready, whatever
 * becomes of the others. */
void start_apart(const struct job *job, struct member *members);
