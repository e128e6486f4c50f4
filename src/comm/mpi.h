/* Jobs that mpirun or srun started, with links over Open MPI. */
#pragma once

#include "comm/job_env.h"
#include "comm/link.h"

#define MPI_LIBRARY_VARIABLE "MLX_MPI_LIBNAME"

/* Whether such a launcher started this process as one of several ranks. */
bool mpi_launched(void);

/* Fills the job environment's rank, size and hosts, and `links` by rank, also in part when it fails. */
bool mpi_join(struct job_env *job_env, struct link **links, double deadline);

/* The job was given up, so the process hardly waits for the other ranks when it exits. */
void mpi_forsake(void);
