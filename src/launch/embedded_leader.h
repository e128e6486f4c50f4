/* Lets a program that no launcher started be rank 0 of a job. It runs `yoke follow`, whose own rank 0 hands
 * over its job environment and its line to the launcher, and then only waits. The job ends when the program
 * lets go, or dies. */
#pragma once

#include <stdio.h>

#include "launch/process.h"
#include "yoke/comm.h"

struct embedded_leader {
    struct process launcher;
    int socket;   /* the launcher's stdin */
    int line;     /* for rank_line_open, or -1 if the job has no other rank */
    FILE *errors; /* the launcher's stderr */
};

/* Runs the command, and joins its job. Stop it after a failure too. */
yoke_group *embedded_leader_start(struct embedded_leader *self, const char *const *command);

/* Call it once the group is left. Takes a zeroed one too, and keeps the thread's error. */
void embedded_leader_stop(struct embedded_leader *self);

/* For rank 0 of `yoke follow`. It returns when the program has let go. */
bool embedded_leader_hand_over(void);
