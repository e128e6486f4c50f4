/* A command that spreads itself with start_ranks, as yoke's own do, and acts out a scene. It is linked with
 * the program's files by inclusion, because they are no part of the library. */
// NOLINTBEGIN(bugprone-suspicious-include)
#include "cli/confinement.c"
#include "cli/help.c"
#include "cli/launch.c"
#include "cli/mlx_flags.c"
#include "cli/options.c"
#include "cli/ranks.c"
// NOLINTEND(bugprone-suspicious-include)

#include <signal.h>

static volatile sig_atomic_t interrupts;

static void count_interrupt(int number)
{
    (void)number;
    interrupts++;
}

/* Each line of input is an order: "exit N", "catch" (Ctrl-C), "count" (those caught), or text to echo. */
static int lead(void)
{
    for (char line[256]; fgets(line, sizeof line, stdin);) {
        if (strncmp(line, "exit ", 5) == 0) {
            fputs("rank 0 has its reasons\n", stderr);
            return (int)strtol(line + 5, NULL, 10);
        }
        if (strcmp(line, "catch\n") == 0)
            sigaction(SIGINT, &(struct sigaction){.sa_handler = count_interrupt, .sa_flags = SA_RESTART},
                      NULL);
        if (strcmp(line, "count\n") == 0)
            printf("caught %d\n", interrupts);
        else
            fputs(line, stdout);
        fflush(stdout);
    }
    return EXIT_SUCCESS;
}

static int act(yoke_group *group, const char *variable)
{
    int rank = yoke_group_rank(group);
    const char *value = variable ? getenv(variable) : NULL;
    printf("rank %d of %d on %s, %d here, pid %d, terminal %d, value %s\n", rank, yoke_group_size(group),
           group_host(group, rank), group_local_size(group), (int)getpid(), isatty(STDIN_FILENO),
           value ? value : "none");
    fflush(stdout);
    if (rank == 0)
        return lead();
    if (getchar() == EOF)
        fputs("no input", stderr);
    struct buffer message = {0};
    bool undisturbed = !group_receive(group, 0, &message, 600);
    buffer_free(&message);
    return undisturbed ? EXIT_SUCCESS : 9;
}

int main(int argc, char **argv)
{
    signal(SIGPIPE, SIG_IGN);
    if (argc > 1 && strcmp(argv[1], "launch") == 0)
        return command_launch(argc - 1, argv + 1);
    struct rank_flags flags;
    const char *variable = NULL;
    const struct flag table[] = {{"--show", "NAME", "Print this variable.", .text = &variable}, {0}};
    const struct usage usage = {"act", "", "",
                                (const struct flag *const[]){rank_flags_table(&flags), table, NULL}, NULL};
    int status = parse_flags(&usage, argc - 1, argv + 1);
    if (status == KEEP_GOING)
        status = start_ranks(&flags, argc - 1, argv + 1);
    if (status != KEEP_GOING)
        return status;
    yoke_group *group = yoke_group_join(NULL);
    status = group ? act(group, variable) : report_failure();
    yoke_group_leave(group);
    return status;
}
