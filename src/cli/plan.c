#include "api/plan.h"

#include "base/json.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "cli/plan_text.h"

struct plan_command {
    const struct model_flags *flags;
    yoke_plan_settings settings;
    size_t memory_limits[GROUP_MOST_RANKS];
    bool json;
};

static bool read_memory_limits(struct plan_command *self)
{
    size_t count = smaller(memory_limit_count(self->flags), GROUP_MOST_RANKS);
    self->settings.memory_limits = self->memory_limits;
    self->settings.memory_limit_count = count;
    for (size_t rank = 0; rank < count; rank++)
        if (!memory_limit_of(self->flags, rank, count, &self->memory_limits[rank]))
            return false;
    return true;
}

static bool plan(yoke_model *model, void *context)
{
    static const char *const flags[][2] = {
        {"machines", "--machines"}, {"memory_limits", "--memory-limit"}, {NULL}};
    struct plan_command *self = context;
    char misfit[ERROR_CAPACITY];
    json_t *result =
        read_memory_limits(self) ? api_plan(model, &self->flags->settings, &self->settings, misfit) : NULL;
    if (!result)
        return fail_naming_flag(flags);
    if (!self->json)
        print_plan(result);
    bool ok = !self->json || print_json(json_incref(result));
    json_decref(result);
    return ok && (!*misfit || failure("%s", misfit));
}

int command_plan(int argc, char **argv)
{
    struct model_flags model;
    struct plan_command self = {.flags = &model};
    const struct flag own[] = {
        {"--machines", "LIST",
         "Named ones, such as 2xm5-ultra-512,dgx-spark, or a JSON file (default: time the ranks)",
         .text = &self.settings.machines},
        {"--link", "tb5|tb4|10gbe|1gbe", "What joins them (default: the best that they have)",
         .text = &self.settings.link},
        {"--json", NULL, "Print one object with the plan, also if it does not fit", .on = &self.json},
        {0},
    };
    const struct flag *tables[] = {own, model_flags_table(&model), speculation_flags_table(&model, true),
                                   model.ranks.table, NULL};
    const struct usage usage = {
        "plan", "--model MODEL [--machines LIST | --hosts A,B] [flags]",
        "Says whether a model fits, how the ranks would split it, and how fast it "
        "should run. It downloads no\nweights. Machines have names such as m4-pro-64, "
        "m5-ultra, rtx-4090, h100, dgx-spark and strix-halo.\n",
        tables, NULL};
    int status = parse_model_flags(&usage, &model, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (self.settings.machines && (model.ranks.ranks || model.ranks.hosts || model.ranks.hostfile))
        return usage_error(usage.command, "--machines contradicts --ranks, --hosts and --hostfile");
    if (self.settings.link && !self.settings.machines)
        return usage_error(usage.command, "--link needs --machines; real links are measured");
    api_plan_prepare(&model.settings, &self.settings);
    model.imagined = self.settings.machines;
    return run_model(&model, argc, argv, plan, &self);
}
