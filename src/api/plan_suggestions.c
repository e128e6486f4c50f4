#include "api/plan_suggestions.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "device/backend.h"

enum { EVERY_COUNT_UP_TO = 8 };

static const double NOTICEABLE = 1.05;

/* With another count of ranks, the count of stages and the shares that were asked for mean nothing. */
static struct plan_options for_other_ranks(struct plan_options plan_options)
{
    plan_options.stages = 0;
    plan_options.shares = NULL;
    return plan_options;
}

/* Takes those with the most bandwidth, in their order. Two are joined by the worst link between them. */
static void select_fastest(const struct cluster *all, size_t count, struct machine_subset *some)
{
    struct cluster *cluster = &some->cluster;
    *cluster = (struct cluster){.timed = all->timed};
    for (size_t rank = 0; rank < all->count; rank++) {
        double own = all->machines[rank].speeds.bandwidth;
        size_t faster = 0;
        for (size_t other = 0; other < all->count; other++)
            faster += other < rank ? all->machines[other].speeds.bandwidth >= own
                                   : all->machines[other].speeds.bandwidth > own;
        if (faster < count) {
            some->ranks[cluster->count] = rank;
            cluster->machines[cluster->count++] = all->machines[rank];
        }
    }
    for (size_t i = 0; i < count; i++) {
        size_t last = i + 1 < count ? some->ranks[i + 1] : some->ranks[i],
               first = some->ranks[i + 1 < count ? i : 0];
        cluster->links[i] = cluster_link_among(all, first, last - first + 1);
    }
}

static double token_seconds(const struct plan_estimate *estimate, size_t context)
{
    struct delay delay = estimate_token(&estimate->candidate, context);
    return delay_seconds(&delay);
}

bool suggest_fewer_machines(const struct plan_query *query, struct cost_table *cost_table,
                            const struct plan_estimate *all, size_t context, struct machine_subset *best)
{
    const struct cluster *cluster = all->candidate.cluster;
    struct plan_options plan_options = for_other_ranks(query->plan_options);
    plan_options.load.context = context;
    size_t best_count = 0;
    double least = token_seconds(all, context);
    for (size_t count = 1; count < cluster->count; count += count < EVERY_COUNT_UP_TO ? 1 : count) {
        select_fastest(cluster, count, best);
        if (planner_choose(cost_table, &best->cluster, &plan_options, &best->estimate) &&
            best->estimate.fits && token_seconds(&best->estimate, context) * NOTICEABLE < least) {
            least = token_seconds(&best->estimate, context);
            best_count = count;
        }
    }
    if (best_count)
        select_fastest(cluster, best_count, best);
    return best_count && planner_choose(cost_table, &best->cluster, &plan_options, &best->estimate);
}

static bool fits(struct cost_table *cost_table, const struct cluster *cluster,
                 const struct plan_options *plan_options)
{
    struct plan_estimate estimate;
    return planner_choose(cost_table, cluster, plan_options, &estimate) && estimate.fits;
}

static bool fits_with(const yoke_load_settings *settings, const struct cluster *cluster,
                      const struct plan_options *plan_options)
{
    yoke_load_settings imagined = *settings;
    imagined.device = "cpu";
    imagined.text_only = true; /* as a plan becomes that does not fit otherwise */
    yoke_model *other = api_open(&imagined, group_alone());
    struct cost_table cost_table = {0};
    bool found = other &&
                 cost_table_open(&cost_table, other->leader.worker.model, other->leader.worker.device,
                                 plan_options->rows) &&
                 fits(&cost_table, cluster, plan_options);
    cost_table_close(&cost_table);
    yoke_close(other);
    return found;
}

/* Each list goes from the least loss of quality to the most, and only the first that fits is told. */
static void try_fewer_bits(const struct plan_query *query, const struct cluster *cluster, json_t *remedies)
{
    static const char *const formats[] = {"affine8", "affine6", "affine5", "nvfp4",
                                          "affine4", "mxfp4",   "affine3"};
    yoke_load_settings settings = *query->settings;
    for (settings.kv_bits = 8; settings.kv_bits >= 4; settings.kv_bits /= 2)
        if (fits_with(&settings, cluster, &query->plan_options)) {
            json_array_append_new(remedies, json_sprintf("--kv-bits %zu", settings.kv_bits));
            break;
        }
    settings = *query->settings;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        settings.quantize = formats[i];
        if (fits_with(&settings, cluster, &query->plan_options)) {
            json_array_append_new(remedies, json_sprintf("--quantize %s", formats[i]));
            break;
        }
    }
}

/* macOS keeps a thirty-second of the memory then, and at least 4 GiB. */
static size_t highest_wired_limit(const struct machine_info *machine)
{
    size_t installed = (size_t)machine->installed_memory;
    return installed - smaller(larger(installed / 32, (size_t)4 << 30), installed);
}

static void try_wired_limits(const struct plan_query *query, struct cost_table *cost_table,
                             const struct cluster *given, json_t *remedies)
{
    struct cluster *cluster = allocate(1, sizeof *cluster);
    if (!cluster)
        return;
    *cluster = *given;
    struct buffer commands = {0};
    for (struct machine_info *machine = cluster->machines; machine < cluster->machines + cluster->count;
         machine++) {
        size_t limit = highest_wired_limit(machine);
        char command[96];
        if ((double)gpu_usable_memory(limit, limit, 1) <= machine->memory)
            continue;
        machine->memory = (double)gpu_usable_memory(limit, limit, 1);
        snprintf(command, sizeof command, "`sudo sysctl iogpu.wired_limit_mb=%zu` on each Mac of %.0f GB",
                 limit >> 20, machine->installed_memory / 0x1p30);
        if (!commands.size || !strstr(commands.data, command))
            buffer_print(&commands, "%s%s", commands.size ? ", and " : "", command);
    }
    if (commands.size && fits(cost_table, cluster, &query->plan_options))
        json_array_append_new(remedies, json_of_text(commands.data));
    buffer_free(&commands);
    free(cluster);
}

static void try_more_machines(const struct plan_query *query, struct cost_table *cost_table,
                              const struct cluster *given, json_t *remedies)
{
    struct cluster *cluster = allocate(1, sizeof *cluster);
    if (!cluster)
        return;
    *cluster = *given;
    size_t largest = 0;
    for (size_t rank = 0; rank < given->count; rank++)
        largest = given->machines[rank].memory > given->machines[largest].memory ? rank : largest;
    bool found = false;
    while (!found && cluster->count < GROUP_MOST_RANKS) {
        cluster->links[cluster->count] = given->links[largest];
        cluster->machines[cluster->count++] = given->machines[largest];
        found = planner_pipeline_fits(cost_table, cluster, &query->plan_options);
    }
    size_t more = cluster->count - given->count;
    if (found)
        json_array_append_new(
            remedies, json_sprintf("%zu more machine%s like rank %zu", more, more > 1 ? "s" : "", largest));
    free(cluster);
}

json_t *suggest_remedies(const struct plan_query *query, struct cost_table *cost_table,
                         const struct plan_estimate *estimate)
{
    const struct cluster *cluster = estimate->candidate.cluster;
    struct plan_options open = {.load = query->plan_options.load, .rows = query->plan_options.rows};
    json_t *remedies = json_new_array();
    if (fits(cost_table, cluster, &open))
        json_array_append_new(remedies,
                              json_of_text("--split auto, without --stages, --shares or --experts"));
    if (estimate->longest)
        json_array_append_new(remedies, json_sprintf("--context %zu", estimate->longest));
    try_wired_limits(query, cost_table, cluster, remedies);
    try_fewer_bits(query, cluster, remedies);
    try_more_machines(query, cost_table, cluster, remedies);
    return remedies;
}
