/* The flags with which a command spreads itself over several ranks. */
#pragma once

#include <stdint.h>

#include "cli/options.h"

struct rank_flags {
    int64_t ranks; /* 0 when not given */
    const char *hosts, *hostfile, *backend;
    struct words mpi_arguments;
    double timeout; /* 0 when not given */
    bool plain;
    double patience; /* these two are as in a job; a command sets them itself */
    bool waits_for_hosts;
    bool any_program; /* the ranks need not be yoke's, so nodes would not start them */
    struct flag table[8];
};

/* Sets the defaults, and returns a table for `struct usage` that lives in `flags` and writes to it. */
const struct flag *rank_flags_table(struct rank_flags *flags);

/* Returns KEEP_GOING if this process should run the command itself, starting with group_join: it is the
 * only rank, or a rank of a job already. Otherwise runs the same command line on every rank, and returns
 * the job's exit status. `argv` starts at the command's name. Call it before starting a thread.
 *
 * Rank 0 stands in for this process: it gets stdin, stdout, the terminal if it is local, and Ctrl-C,
 * which it may catch. The other ranks get no input, and what they print goes to stderr. */
int start_ranks(const struct rank_flags *flags, int argc, char **argv);

bool names_all_hosts(const char *list); /* which may be NULL */

/* What `yoke launch` and `yoke doctor` share with the above. */
struct hosts;
struct job;

/* Fills a zeroed `hosts`, which the caller frees. Returns KEEP_GOING, or the exit status. */
int choose_hosts(const char *command, const struct rank_flags *flags, int repeats, struct hosts *hosts);

/* The same where rank 0 must be on this machine, for the sake of `what`. */
int choose_hosts_led_here(const char *command, const char *what, const struct rank_flags *flags,
                          struct hosts *hosts);

/* Adds those of our variables that a rank needs to get a model. */
bool share_variables(struct hosts *hosts);

/* Runs the job with its output on ours, reports a failure, and returns the exit status. */
int run_job(const struct rank_flags *flags, struct job *job);
