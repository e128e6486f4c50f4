/* Hands a job to Open MPI's launcher, which then starts and supervises the ranks. */
#pragma once

#include "launch/job.h"

/* Replaces this process with mpirun, and returns only if that fails. Each of the `count` `arguments` holds
 * words for mpirun, split as a shell would. Of the job, the ports, `show` and `note` are not used. */
void mpirun_become(const struct job *job, char *const *arguments, size_t count);
