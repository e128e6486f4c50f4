/* Runs one command on every host, and sees to it that all of them end. */
#pragma once

#include "launch/hosts.h"

/* For ranks that do not all start together: "2/4" in the third of the job's four places, whatever its rank
 * is. */
#define PLACE_VARIABLE "YOKE_PLACE"

struct job {
    struct hosts *hosts;
    char *const *words; /* the command, up to a NULL */
    const char *runner; /* if set, a word that goes before them */
    const char *folder; /* NULL for ours, on the hosts that have it */
    int first_port;     /* counts up over all addresses; 0 picks free ports */
    int ports_per_ip;
    double patience; /* more seconds than usual for the ranks to end by themselves after a signal */

    /* If set, the words are given to yoke itself, and rank 0 stands in for this process: it alone gets
     * stdin, stdout and Ctrl-C, and the job ends when it does. Otherwise all ranks are alike. */
    bool led;

    /* Such a rank 0 starts alone if a host cannot be reached, and then has the others started itself. */
    bool waits_for_hosts;

    /* For a server that a node runs again and again: the same text each time, by which followers on paired
     * machines outlast this process and are found by the next. Otherwise NULL. */
    const char *installation;

    void (*update_hosts)(struct hosts *hosts); /* may add hosts, or mark them removed; may be NULL */

    bool inner; /* the words are given to yoke itself, on ranks that are all alike and get no stdin */

    /* Takes a rank's output, for our STDOUT_FILENO or STDERR_FILENO. Failing ends the job. */
    bool (*show)(int descriptor, const char *data, size_t size);

    void (*note)(const char *text); /* takes news of each step; may be NULL */
};

/* Gives the status to exit with: 0, 128 plus a signal that ended the job, or that of a leading rank 0
 * which has explained itself. Any other failure is an error that names the rank and its host.
 * The process must have one thread, and ignore SIGPIPE. */
bool job_run(const struct job *job, int *status);
