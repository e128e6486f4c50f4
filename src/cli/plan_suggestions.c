#include "cli/plan_suggestions.h"

#include <stdlib.h>

#include "base/json.h"

enum { EVERY_COUNT_UP_TO = 8 };

static const double NOTICEABLE = 1.05;

/* With another count of ranks, the count of stages and the shares that were asked for mean nothing. */
static struct wishes for_other_ranks(struct wishes wishes)
{
    wishes.stages = 0;
    wishes.shares = NULL;
    return wishes;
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

static double token_seconds(const struct plan_estimate *outlook, size_t context)
{
    struct delay delay = estimate_token(&outlook->scheme, context);
    return delay_seconds(&delay);
}

bool advise_fewer(const struct plan_query *question, struct ledger *ledger, const struct plan_estimate *all,
                  size_t context, struct machine_subset *best)
{
    const struct cluster *cluster = all->scheme.cluster;
    struct wishes wishes = for_other_ranks(question->wishes);
    wishes.load.context = context;
    size_t best_count = 0;
    double least = token_seconds(all, context);
    for (size_t count = 1; count < cluster->count; count += count < EVERY_COUNT_UP_TO ? 1 : count) {
        select_fastest(cluster, count, best);
        if (planner_choose(ledger, &best->cluster, &wishes, &best->outlook) && best->outlook.fits &&
            token_seconds(&best->outlook, context) * NOTICEABLE < least) {
            least = token_seconds(&best->outlook, context);
            best_count = count;
        }
    }
    if (best_count)
        select_fastest(cluster, best_count, best);
    return best_count && planner_choose(ledger, &best->cluster, &wishes, &best->outlook);
}

static bool fits(struct ledger *ledger, const struct cluster *cluster, const struct wishes *wishes)
{
    struct plan_estimate outlook;
    return planner_choose(ledger, cluster, wishes, &outlook) && outlook.fits;
}

static bool fits_with(const yoke_load_settings *settings, const struct cluster *cluster,
                      const struct wishes *wishes)
{
    yoke_load_settings imagined = *settings;
    imagined.device = "cpu";
    yoke_model *other = api_open(&imagined, group_alone());
    struct ledger ledger = {0};
    bool found = other &&
                 ledger_open(&ledger, other->leader.stage.model, other->leader.stage.device, wishes->rows) &&
                 fits(&ledger, cluster, wishes);
    ledger_close(&ledger);
    yoke_close(other);
    return found;
}

/* Each list goes from the least loss of quality to the most, and only the first that fits is told. */
static void try_fewer_bits(const struct plan_query *question, const struct cluster *cluster, json_t *remedies)
{
    static const char *const formats[] = {"mxfp8", "affine6", "nvfp4", "affine3"};
    yoke_load_settings settings = question->flags->settings;
    for (settings.kv_bits = 8; settings.kv_bits >= 4; settings.kv_bits /= 2)
        if (fits_with(&settings, cluster, &question->wishes)) {
            json_array_append_new(remedies, json_sprintf("--kv-bits %zu", settings.kv_bits));
            break;
        }
    settings = question->flags->settings;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        settings.quantize = formats[i];
        if (fits_with(&settings, cluster, &question->wishes)) {
            json_array_append_new(remedies, json_sprintf("--quantize %s", formats[i]));
            break;
        }
    }
}

static void try_more_machines(const struct plan_query *question, struct ledger *ledger,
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
        found = planner_pipeline_fits(ledger, cluster, &question->wishes);
    }
    size_t more = cluster->count - given->count;
    if (found)
        json_array_append_new(
            remedies, json_sprintf("%zu more machine%s like rank %zu", more, more > 1 ? "s" : "", largest));
    free(cluster);
}

json_t *advise_remedies(const struct plan_query *question, struct ledger *ledger, const struct plan_estimate *outlook)
{
    const struct cluster *cluster = outlook->scheme.cluster;
    struct wishes open = {.load = question->wishes.load, .rows = question->wishes.rows};
    json_t *remedies = json_new_array();
    if (fits(ledger, cluster, &open))
        json_array_append_new(remedies,
                              json_of_text("--split auto, without --stages, --shares or --experts"));
    if (outlook->longest)
        json_array_append_new(remedies, json_sprintf("--context %zu", outlook->longest));
    try_fewer_bits(question, cluster, remedies);
    try_more_machines(question, ledger, cluster, remedies);
    return remedies;
}
