#include "comm/mpi/runtime.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "comm/mpi/library.h"

/* A rank that exits before MPI has ended makes mpirun stop the others. */
enum { END_SECONDS = 600 };

/* A message is late by this share of the quiet before it. Below the shortest nap, a yield is truer. */
static const double NAP_SHARE = 1.0 / 32, SHORTEST_NAP = 20e-6, LONGEST_NAP = 1e-3;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static enum { UNBORN, STARTING, RUNNING, ENDING, ENDED } stage;
static char obituary[ERROR_CAPACITY] = "MPI has ended";
static struct mpi_chore *chores;
static int doubts;
static double doubtful_seconds = END_SECONDS;
static pid_t owner; /* a forked child has no part in MPI */

static void enter(int next)
{
    stage = next;
    pthread_cond_broadcast(&changed);
}

static void nap(double start)
{
    double seconds = fmin((clock_now() - start) * NAP_SHARE, LONGEST_NAP);
    pthread_mutex_unlock(&lock);
    if (seconds < SHORTEST_NAP)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
    pthread_mutex_lock(&lock);
}

static bool do_chores(void)
{
    bool moved = false;
    for (struct mpi_chore **place = &chores; *place;) {
        struct mpi_chore *chore = *place, *next = chore->next;
        chore->listed = false;
        enum chore_state state = chore->step(chore);
        moved = moved || state == CHORE_MOVED;
        if (state == CHORE_DONE) {
            *place = next;
        } else {
            chore->listed = true;
            place = &chore->next;
        }
    }
    return moved;
}

/* A program that has started MPI itself may call it while we do, and will end it itself. */
static bool initialise(bool *ours)
{
    int started = 0, level = 0;
    if (!mpi_load() || !mpi_succeeded(mpi.Initialized(&started)) ||
        !mpi_succeeded(started ? mpi.Query_thread(&level)
                               : mpi.Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level)))
        return false;
    *ours = !started;
    return level >= (started ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED) ||
           failure("MPI was started without MPI_THREAD_MULTIPLE");
}

static void *attend(void *argument)
{
    bool ours = false, ok = initialise(&ours);
    pthread_mutex_lock(&lock);
    if (!ok)
        error_copy(obituary);
    if (ok && stage == STARTING)
        enter(RUNNING);
    for (double quiet_since = 0; ok && stage == RUNNING;) {
        bool idle = !chores;
        if (idle)
            pthread_cond_wait(&changed, &lock);
        if (idle || do_chores())
            quiet_since = clock_now();
        nap(quiet_since);
    }
    pthread_mutex_unlock(&lock);
    if (ours)
        mpi.Finalize();
    pthread_mutex_lock(&lock);
    enter(ENDED);
    pthread_mutex_unlock(&lock);
    return argument;
}

static void end(void)
{
    if (getpid() != owner)
        return;
    fflush(NULL); /* mpirun may stop this rank while it waits */
    pthread_mutex_lock(&lock);
    double deadline = clock_now() + (doubts ? doubtful_seconds : END_SECONDS);
    if (stage == RUNNING)
        enter(ENDING);
    while (stage == ENDING && clock_now() < deadline)
        clock_await(&changed, &lock, deadline);
    pthread_mutex_unlock(&lock);
}

bool mpi_start(double deadline)
{
    pthread_mutex_lock(&lock);
    pthread_t thread;
    if (stage == UNBORN && system_start_thread(&thread, attend, NULL)) {
        pthread_detach(thread);
        enter(STARTING);
        while (stage == STARTING && clock_now() < deadline)
            clock_await(&changed, &lock, deadline);
        /* Exit handlers run last to first, so this one comes before any of MPI's own. */
        owner = getpid();
        atexit(end);
    }
    bool ok = stage == RUNNING;
    if (!ok && stage != UNBORN)
        error_set("%s", stage == STARTING ? "not every rank has started MPI in time" : obituary);
    pthread_mutex_unlock(&lock);
    return ok;
}

static bool still_running(void)
{
    if (stage == RUNNING)
        return true;
    pthread_mutex_unlock(&lock);
    return failure("MPI has ended");
}

bool mpi_lock(void)
{
    pthread_mutex_lock(&lock);
    return still_running();
}

void mpi_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void mpi_assign(struct mpi_chore *chore)
{
    if (chore->listed)
        return;
    chore->listed = true;
    chore->next = chores;
    chores = chore;
    pthread_cond_broadcast(&changed);
}

bool mpi_nap(double start)
{
    nap(start);
    return still_running();
}

void mpi_doubt(int change)
{
    doubts += change;
}

void mpi_limit_doubt(double seconds)
{
    doubtful_seconds = fmin(doubtful_seconds, seconds);
}
