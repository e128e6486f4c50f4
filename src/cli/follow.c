#include <stdlib.h>

#include "cli/commands.h"
#include "cli/model_flags.h"
#include "comm/job_env.h"
#include "launch/embedded_leader.h"
#include "launch/hosts.h"

int command_follow(int argc, char **argv)
{
    struct model_flags model;
    const struct flag own[] = {
        {"--serving", NULL, "Rank 0 has an engine, so leave memory to other programs", .on = &model.serving},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), model.ranks.table, NULL};
    const struct usage usage = {
        "follow", "--model MODEL [flags]",
        "The library runs this for a program that asks for ranks or hosts. That program is rank 0.\n", tables,
        NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status == KEEP_GOING && !group_launched()) {
        struct hosts hosts = {0};
        status = choose_hosts_led_here(usage.command, "a program that is rank 0", &model.ranks, &hosts);
        hosts_free(&hosts);
    }
    if (status == KEEP_GOING)
        status = start_ranks(&model.ranks, argc, argv);
    if (status != KEEP_GOING)
        return status;
    const char *rank = getenv(RANK_VARIABLE);
    if (rank && strcmp(rank, "0") != 0)
        return run_model(&model, argc, argv, NULL, NULL);
    return embedded_leader_hand_over() ? EXIT_SUCCESS : report_failure();
}
