/* Child processes, for a program that has one thread; and signals. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct process {
    pid_t id; /* 0 before it starts and once it is reaped */
    bool detached;
    int pipes[3]; /* our ends of its stdin, stdout and stderr, which never block, or -1 */
    int ending;   /* once it is reaped: its exit status, or minus the signal that killed it */
};

#define NO_PROCESS ((struct process){.pipes = {-1, -1, -1}})

struct process_options {
    const int *standard; /* three descriptors to give it in place of pipes, or NULL */
    bool detached;       /* in a session of its own: beyond the terminal's signals, and ended as a group */
    bool mortal;         /* it is killed if this process is */
};

/* Looks for command[0] in PATH. */
bool process_start(struct process *process, const char *const *command, struct process_options options);

void process_signal(const struct process *process, int number);

/* Returns true once, when the process has ended. What is left of a detached one's group is killed. */
bool process_reap(struct process *process);

/* Waits until it has ended, and frees it. At the deadline it is killed. */
void process_finish(struct process *process, double deadline);

/* Kills it if it still runs, and closes the pipes. */
void process_free(struct process *process);

/* Until signals_release, SIGINT, SIGTERM and SIGHUP are kept for signals_next. They and SIGCHLD make the
 * returned descriptor readable. Returns -1 on failure. */
int signals_catch(void);
int signals_next(void);  /* 0 if there is none */
bool signals_seen(void); /* whether any has come, taken or not */
void signals_release(void);
