#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/address.h"
#include "cli/commands.h"
#include "cli/ranks.h"
#include "launch/agent.h"
#include "launch/channel.h"
#include "launch/job.h"

static const char description[] =
    "Runs PROGRAM once for each rank, here or over ssh, with mlx.launch's flags, hostfiles and\n"
    "environment. Every host needs yoke and PROGRAM, and must let ssh in without a prompt.\n"
    "All ranks get standard input. If one fails, the rest are stopped and the exit status is 1.\n"
    "\n"
    "  yoke launch -n 4 -- python train.py\n"
    "  yoke launch --hosts localhost,studio.local -- yoke generate --model M --prompt Hello\n";

struct launch_flags {
    struct rank_flags hosts;
    int64_t repeats, first_port, ports_per_ip;
    struct words variables;
    const char *folder, *python, *nccl_port;
    bool print_python, verbose, agent, agent_listens;
    char **words;
};

static void print_note(const char *text)
{
    fprintf(stderr, "yoke launch: %s\n", text);
}

static int print_python(const char *chosen)
{
    if (chosen) {
        puts(chosen);
        return EXIT_SUCCESS;
    }
    for (const char *folders = getenv("PATH"); folders && *folders;) {
        int length = (int)strcspn(folders, ":");
        char *path = format_text("%.*s/python3", length, folders);
        bool found = path && access(path, X_OK) == 0;
        if (found)
            puts(path);
        free(path);
        if (found)
            return EXIT_SUCCESS;
        folders += length + (folders[length] == ':');
    }
    error_set("there is no python3 in PATH");
    return report_failure();
}

/* Ranks write to pipes, and cannot ask the terminal themselves. */
static bool share_terminal_size(struct hosts *hosts)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0)
        return true;
    char columns[32], lines[32];
    snprintf(columns, sizeof columns, "COLUMNS=%d", size.ws_col);
    snprintf(lines, sizeof lines, "LINES=%d", size.ws_row);
    return hosts_add_variable(hosts, columns) && hosts_add_variable(hosts, lines);
}

static int launch(const struct launch_flags *flags, struct hosts *hosts)
{
    if (flags->agent || flags->agent_listens)
        return agent_serve(flags->agent_listens) ? EXIT_SUCCESS : report_failure();
    if (flags->print_python)
        return print_python(flags->python);
    if (flags->nccl_port)
        return usage_error("launch", "--nccl-port is for the nccl backend, which is not supported");
    if (!*flags->words)
        return usage_error("launch", "name the program to run, after --");
    if (!share_terminal_size(hosts) || (flags->verbose && !hosts_add_variable(hosts, "MLX_RING_VERBOSE=1")))
        return report_failure();
    int status = choose_hosts("launch", &flags->hosts, (int)flags->repeats, hosts);
    if (status != KEEP_GOING)
        return status;
    for (size_t i = 0; i < flags->variables.count; i++)
        if (!hosts_add_variable(hosts, flags->variables.items[i]))
            return usage_error("launch", "--env: %s", error_message());
    return run_job(&flags->hosts, &(struct job){.hosts = hosts,
                                                .words = flags->words,
                                                .runner = flags->python,
                                                .folder = flags->folder,
                                                .first_port = (int)flags->first_port,
                                                .ports_per_ip = (int)flags->ports_per_ip,
                                                .note = flags->verbose ? print_note : NULL});
}

int command_launch(int argc, char **argv)
{
    struct launch_flags flags = {.repeats = 1, .first_port = 32323, .ports_per_ip = 1};
    const struct flag *host_table = rank_flags_table(&flags.hosts) + 1; /* all but --ranks */
    flags.hosts.any_program = true;
    const struct flag table[] = {
        {"-n, --repeat-hosts", "N", "Start N ranks on each host (default 1). A hostfile ignores it.",
         .integer = &flags.repeats, .least = 1, .most = GROUP_MOST_RANKS},
        {"--env", "NAME=VALUE", "Set a variable for every rank. May be repeated.", .list = &flags.variables},
        {"--cwd", "FOLDER", "Run in this folder (default: the current one, on hosts that have it).",
         .text = &flags.folder},
        {"-p, --starting-port", "PORT",
         "Give out ports from this one up (default 32323). 0 picks free ports.", .integer = &flags.first_port,
         .most = LAST_PORT},
        {"--connections-per-ip", "N", "Give each address N ports (default 1).",
         .integer = &flags.ports_per_ip, .least = 1, .most = 64},
        {"--python", "PATH", "Run PROGRAM with this interpreter.", .text = &flags.python},
        {"--print-python", NULL, "Print that path, or the path of python3, and exit.",
         .on = &flags.print_python},
        {"--verbose", NULL, "Say where each rank starts and how it ends.", .on = &flags.verbose},
        {"--nccl-port", "PORT", "Refused: that backend is not supported.", .text = &flags.nccl_port},
        {AGENT_FLAG, NULL, "Serve a launcher, which runs this on each host.", .on = &flags.agent},
        {AGENT_SOCKET_FLAG, NULL, "The same, as `yoke node` runs it.", .on = &flags.agent_listens},
        {0},
    };
    const struct usage usage = {"launch", "[flags] -- PROGRAM [ARGUMENTS]", description,
                                (const struct flag *const[]){host_table, table, NULL}, &flags.words};
    struct hosts hosts = {0};
    int status = parse_flags(&usage, argc, argv);
    if (status == KEEP_GOING)
        status = launch(&flags, &hosts);
    hosts_free(&hosts);
    free(flags.variables.items);
    free(flags.hosts.mpi_arguments.items);
    return status;
}
