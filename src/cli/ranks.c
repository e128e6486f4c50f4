#include "cli/ranks.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "comm/job_env.h"
#include "comm/stream.h"
#include "hub/settings.h"
#include "launch/job.h"
#include "launch/mpirun.h"
#include "launch/process.h"
#include "node/installed_server.h"
#include "node/paired_hosts.h"

const struct flag *rank_flags_table(struct rank_flags *flags)
{
    *flags = (struct rank_flags){
        .table = {
            {"--ranks", "N", "Split the work over N ranks on this computer.", .integer = &flags->ranks,
             .least = 1, .most = GROUP_MOST_RANKS},
            {"--hosts", "A,B",
             "Start a rank on each of these paired machines or ssh hosts. This computer is localhost, and "
             "all is every paired machine.",
             .text = &flags->hosts},
            {"--hostfile", "FILE", "Take the hosts from a JSON file in mlx.launch's format.",
             .text = &flags->hostfile},
            {"--backend", BACKEND_NAMES,
             "How ranks talk: ring is TCP, jaccl is RDMA, and auto takes the best link for each pair. "
             "Overrides the hostfile.",
             .text = &flags->backend},
            {"--mpi-arg", "WORDS", "Give these words to mpirun, with the mpi backend. May be repeated.",
             .list = &flags->mpi_arguments},
            {"--timeout", "S", "How long a rank may be silent before it counts as lost (default 10).",
             .real = &flags->timeout, .least = LEAST_TIMEOUT, .most = MOST_TIMEOUT},
            {"--no-encryption", NULL, "Leave TCP between hosts unencrypted, for private cables.",
             .on = &flags->plain},
        }};
    return flags->table;
}

static bool set_variable(const char *name, const char *value)
{
    return !value || setenv(name, value, 1) == 0 || system_failure("cannot set a variable");
}

/* The links read these flags from the environment, so that they reach any program's ranks. */
static bool export_flags(const struct rank_flags *flags)
{
    char seconds[32];
    snprintf(seconds, sizeof seconds, "%g", flags->timeout);
    return set_variable(TIMEOUT_VARIABLE, flags->timeout ? seconds : NULL) &&
           set_variable(ENCRYPTION_VARIABLE, flags->plain ? "off" : NULL);
}

/* The hostfile's word comes first. */
static bool share(struct hosts *hosts, const char *const *names, size_t count)
{
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        const char *value = getenv(names[i]);
        if (!value)
            continue;
        char *assignment = format_text("%s=%s", names[i], value);
        bool given = false;
        for (size_t k = 0; assignment && k < hosts->variable_count; k++)
            given = given || strncmp(hosts->variables[k], assignment, strlen(names[i]) + 1) == 0;
        ok = assignment && (given || hosts_add_variable(hosts, assignment));
        free(assignment);
    }
    return ok;
}

bool names_all_hosts(const char *list)
{
    return list && strcmp(list, "all") == 0;
}

static void tell_omission(const char *line)
{
    fprintf(stderr, "yoke: %s\n", line);
}

static bool has_paired(const struct hosts *hosts)
{
    for (const struct host *host = hosts->items; host < hosts->items + hosts->count; host++)
        if (host->paired)
            return true;
    return false;
}

int choose_hosts(const char *command, const struct rank_flags *flags, int repeats, struct hosts *hosts)
{
    bool pairs = !flags->any_program && !(flags->backend && strcmp(flags->backend, "mpi") == 0);
    bool all = names_all_hosts(flags->hosts);
    if (flags->hosts && flags->hostfile)
        return usage_error(command, "give --hosts or --hostfile, not both");
    if (all && !pairs)
        return usage_error(
            command,
            "--hosts all stands for paired machines, which run only model commands, and not under MPI");
    if (flags->hostfile) {
        if (!hosts_add_file(hosts, flags->hostfile) ||
            !(hosts_settle(hosts, flags->backend) || failure_within("%s", flags->hostfile)))
            return report_failure();
    } else if (all ? !paired_hosts_add_all(hosts, flags->waits_for_hosts ? NULL : tell_omission)
                   : !hosts_add_list(hosts, flags->hosts ? flags->hosts : "127.0.0.1", repeats)) {
        return usage_error(command, "--hosts: %s", error_message());
    } else if (!hosts_settle(hosts, flags->backend)) {
        return usage_error(command, "%s", error_message());
    }
    if (pairs && (flags->hosts || flags->hostfile) && !hosts_use(hosts, "mpi") && !paired_hosts_mark(hosts))
        return report_failure();
    hosts->surveyed = !flags->hostfile && (all || has_paired(hosts));
    if (flags->mpi_arguments.count && !hosts_use(hosts, "mpi"))
        return usage_error(command, "--mpi-arg needs --backend mpi");
    static const char *const names[] = {TIMEOUT_VARIABLE, ENCRYPTION_VARIABLE};
    return (hosts->count == 1 && !all) || (export_flags(flags) && share(hosts, names, COUNT_OF(names)))
               ? KEEP_GOING
               : report_failure();
}

int choose_hosts_led_here(const char *command, const char *what, const struct rank_flags *flags,
                          struct hosts *hosts)
{
    int status = choose_hosts(command, flags, 1, hosts);
    if (status == KEEP_GOING && !hosts->items[0].local)
        return usage_error(command, "%s needs this machine first among the hosts", what);
    if (status == KEEP_GOING && hosts_use(hosts, "mpi"))
        return usage_error(command, "%s cannot use the mpi backend", what);
    return status;
}

/* Waits for a slow reader, such as a pager, but only a second once a signal has come. That is why each
 * write is small enough never to block. */
static bool show(int descriptor, const char *data, size_t size)
{
    const char *name = descriptor == STDOUT_FILENO ? "standard output" : "standard error";
    while (size) {
        bool hurried = signals_seen();
        struct pollfd watch = {.fd = descriptor, .events = POLLOUT};
        int ready = poll(&watch, 1, 1000);
        if (ready == 0 && hurried)
            return failure("nothing reads %s", name);
        ssize_t count = ready > 0 ? write(descriptor, data, smaller(size, PIPE_BUF)) : ready;
        if (count < 0 && !descriptor_busy())
            return system_failure("cannot write to %s", name);
        data += count > 0 ? count : 0;
        size -= count > 0 ? count : 0;
    }
    return true;
}

int run_job(const struct rank_flags *flags, struct job *job)
{
    if (hosts_use(job->hosts, "mpi")) {
        mpirun_become(job, flags->mpi_arguments.items, flags->mpi_arguments.count);
        return report_failure();
    }
    job->show = show;
    job->patience = flags->patience;
    job->waits_for_hosts = flags->waits_for_hosts;
    int status;
    return job_run(job, &status) ? status : report_failure();
}

/* Every rank fetches its own weights, so each needs our way to the hub, and rank 0 may be a server on another
 * host. */
bool share_variables(struct hosts *hosts)
{
    static const char *const names[] = {"HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "YOKE_API_KEY"};
    struct hub_settings hub; /* which also finds the token of `hf auth login`; rank 0 reports its errors */
    bool ok = !hub_settings_read(&hub) || set_variable("HF_TOKEN", hub.token);
    hub_settings_free(&hub);
    return ok && share(hosts, names, COUNT_OF(names));
}

static int run_led(const struct rank_flags *flags, struct hosts *hosts, char **argv)
{
    if (!share_variables(hosts))
        return report_failure();
    /* A rank 0 that is killed while it edits a line leaves the terminal without echo. */
    struct termios terminal;
    bool interactive = isatty(STDOUT_FILENO) && tcgetattr(STDIN_FILENO, &terminal) == 0;
    struct job job = {.hosts = hosts,
                      .words = argv,
                      .ports_per_ip = 1,
                      .led = true,
                      .installation = getenv(INSTALLATION_VARIABLE)};
    if (names_all_hosts(flags->hosts) || has_paired(hosts))
        job.update_hosts = names_all_hosts(flags->hosts) && flags->waits_for_hosts ? paired_hosts_update_all
                                                                                   : paired_hosts_update;
    int status = run_job(flags, &job);
    if (status != EXIT_SUCCESS && interactive && tcgetpgrp(STDIN_FILENO) == getpgrp())
        tcsetattr(STDIN_FILENO, TCSANOW, &terminal);
    return status;
}

int start_ranks(const struct rank_flags *flags, int argc, char **argv)
{
    (void)argc; /* argv ends with NULL */
    bool listed = flags->hosts || flags->hostfile;
    if (group_launched()) {
        /* After a fault, the launcher's choice of backend stands. */
        const char *backend = getenv(PLACE_VARIABLE) ? NULL : flags->backend;
        return set_variable("YOKE_BACKEND", backend) && export_flags(flags) ? KEEP_GOING : report_failure();
    }
    if (!listed && flags->ranks <= 1)
        return KEEP_GOING;
    struct hosts hosts = {0};
    int status = choose_hosts(argv[0], flags, listed ? 1 : (int)flags->ranks, &hosts);
    if (status == KEEP_GOING && flags->ranks && flags->ranks != hosts.count)
        status = usage_error(argv[0],
                             "--ranks is %d, but the hosts give %d; list a host once for each of its ranks",
                             (int)flags->ranks, hosts.count);
    if (status == KEEP_GOING &&
        (hosts.count > 1 || !hosts.items[0].local || hosts.variable_count || hosts.surveyed))
        status = run_led(flags, &hosts, argv);
    hosts_free(&hosts);
    return status;
}
