#include "worker/plan_history.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/random.h"
#include "hub/cache_list.h"

enum { MOST_PLANS = 8 };

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return hash_bytes(hash, text ? text : "", text ? strlen(text) + 1 : 1);
}

/* NULL if there is no choice to remember. */
static char *find_folder(const struct worker *worker)
{
    const struct store *store = worker->model->checkpoint.store;
    return store && yoke_group_size(worker->job) > 1 ? cache_list_plans_folder(store->name) : NULL;
}

static char *find_name(const struct worker *worker)
{
    uint64_t hash = 0;
    for (int rank = 0; rank < yoke_group_size(worker->job); rank++)
        hash = hash_text(hash, group_host(worker->job, rank));
    return format_text("%016" PRIx64 ".json", hash);
}

/* The latest first, or NULL. */
static json_t *read_entries(const struct worker *worker)
{
    char *folder = find_folder(worker), *name = find_name(worker);
    json_t *file = folder && name ? json_read_object(folder, name, false) : NULL;
    json_t *entries = json_incref(json_member(file, "plans"));
    json_decref(file);
    free(folder);
    free(name);
    return entries;
}

/* A GPU's free memory differs from start to start. */
uint64_t plan_history_key(const struct worker *worker, const struct cluster *cluster,
                          const struct plan_options *plan_options)
{
    uint64_t hash = random_bits(random_bits(model_fingerprint(worker->model), plan_options->stages),
                                worker->settings->threads);
    hash = hash_text(hash_text(hash_text(hash, plan_options->split), plan_options->experts),
                     plan_options->shares);
    for (const struct machine_info *machine = cluster->machines; machine < cluster->machines + cluster->count;
         machine++)
        hash = random_bits(random_bits(hash, machine->kind),
                           device_kind_info(machine->kind)->is_gpu ? 0 : (uint64_t)machine->memory);
    return plan_options->may_leave_out ? random_bits(hash, 1) : hash;
}

static bool has_key(const json_t *entry, uint64_t key)
{
    return json_integer_value(json_member(entry, "key")) == (json_int_t)key;
}

bool plan_history_recall(const struct worker *worker, struct cost_table *cost_table,
                         const struct plan_options *plan_options, struct plan_estimate *estimate,
                         size_t *needless_rank)
{
    const struct cluster *cluster = estimate->candidate.cluster;
    uint64_t key = plan_history_key(worker, cluster, plan_options);
    json_t *entries = plan_options->replan ? NULL : read_entries(worker);
    size_t count = json_array_size(entries);
    bool found = false;
    for (size_t turn = 0; !found && turn < 2 * count; turn++) {
        const json_t *entry = json_array_get(entries, turn < count ? turn : turn - count);
        struct plan plan;
        struct plan_estimate earlier;
        found = (turn < count ? has_key(entry, key) : json_is_true(json_member(entry, "sliced"))) &&
                plan_from_json(&plan, json_member(entry, "plan"), worker->model, cluster->count) &&
                planner_judge(cost_table, plan_options, estimate, &plan, &earlier) && earlier.fits;
        if (found)
            *estimate = earlier;
        size_t needless = json_integer_value(json_member(entry, "needless_rank"));
        if (found && turn < count && needless < cluster->count)
            *needless_rank = needless;
    }
    json_decref(entries);
    return found;
}

void plan_history_add(const struct worker *worker, const struct plan *plan, bool sliced)
{
    char *folder = find_folder(worker), *name = find_name(worker);
    json_t *earlier = read_entries(worker);
    json_t *entries =
        json_pack("[{s:I, s:b, s:o, s:o*}]", "key", (json_int_t)worker->plan_key, "sliced", sliced, "plan",
                  plan_to_json(plan), "needless_rank",
                  worker->needless_rank ? json_integer((json_int_t)worker->needless_rank) : NULL);
    for (size_t i = 0; i < json_array_size(earlier) && json_array_size(entries) < MOST_PLANS; i++)
        if (!json_equal(json_array_get(earlier, i), json_array_get(entries, 0)))
            json_array_append(entries, json_array_get(earlier, i));
    json_t *file = json_pack("{s:o}", "plans", entries);
    if (folder && name && !json_equal(json_member(file, "plans"), earlier) && folder_create(folder))
        json_write(folder, name, file);
    json_decref(file);
    json_decref(earlier);
    free(folder);
    free(name);
}
