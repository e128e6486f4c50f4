/* The life of MPI in this process. It can start only once, so it stays from the first job until the exit.
 *
 * Starting and ending wait for every rank without limit, so a thread of ours does both while the program
 * waits with a deadline. In between, that thread moves data on while the program makes no calls. */
#pragma once

#include <stdbool.h>

/* Work for that thread. `step` returns whether anything moved. */
struct mpi_chore {
    struct mpi_chore *next;
    bool listed;
    enum chore_state { CHORE_MOVED, CHORE_WAITING, CHORE_DONE } (*step)(struct mpi_chore *chore);
};

bool mpi_start(double deadline);

/* Every call of MPI, and of what follows, needs the lock. Fails, holding nothing, once MPI has ended. */
bool mpi_lock(void);
void mpi_unlock(void);

/* The chore is stepped until it is done. Its last step may free it. */
void mpi_assign(struct mpi_chore *chore);

/* MPI cannot sleep until something happens, so waits nap, for longer as the time since `start` grows.
 * Gives up the lock meanwhile, and fails as mpi_lock does. */
bool mpi_nap(double start);

/* Counts the peers that may never come to MPI's end, which is then not awaited for long. */
void mpi_doubt(int change);
void mpi_limit_doubt(double seconds); /* to at most this long */
