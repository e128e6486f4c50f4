/* Finds the TCP connections between a job's ranks: one for each cable that joins a pair. */
#pragma once

#include "comm/connector.h"

/* Fills `connections`, by rank. Each rank must be able to reach the next; other pairs may end up without a
 * connection. With `ring`, it looks for none but neighbours, which the last and the first rank are too.
 * Completes the job environment's addresses if they come from a coordinator. On failure no connection is
 * open. */
bool mesh_connect(struct job_env *job_env, bool ring, double seconds, struct connections *connections);
