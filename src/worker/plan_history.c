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
static char *find_folder(const struct worker *stage)
{
    const struct store *store = stage->model->checkpoint.store;
    return store && yoke_group_size(stage->job) > 1 ? inventory_plans_folder(store->name) : NULL;
}

static char *find_name(const struct worker *stage)
{
    uint64_t hash = 0;
    for (int rank = 0; rank < yoke_group_size(stage->job); rank++)
        hash = hash_text(hash, group_host(stage->job, rank));
    return format_text("%016" PRIx64 ".json", hash);
}

/* The latest first, or NULL. */
static json_t *read_entries(const struct worker *stage)
{
    char *folder = find_folder(stage), *name = find_name(stage);
    json_t *file = folder && name ? json_read_object(folder, name, false) : NULL;
    json_t *entries = json_incref(json_member(file, "plans"));
    json_decref(file);
    free(folder);
    free(name);
    return entries;
}

/* A GPU's free memory differs from start to start. */
uint64_t plan_history_key(const struct worker *stage, const struct cluster *cluster,
                          const struct wishes *wishes)
{
    uint64_t hash =
        random_bits(random_bits(model_fingerprint(stage->model), wishes->stages), stage->settings->threads);
    hash = hash_text(hash_text(hash_text(hash, wishes->split), wishes->experts), wishes->shares);
    for (const struct machine_facts *machine = cluster->machines;
         machine < cluster->machines + cluster->count; machine++)
        hash = random_bits(random_bits(hash, machine->kind),
                           device_kind_info(machine->kind)->is_gpu ? 0 : (uint64_t)machine->memory);
    return hash;
}

static bool has_key(const json_t *entry, uint64_t key)
{
    return json_integer_value(json_member(entry, "key")) == (json_int_t)key;
}

bool plan_history_recall(const struct worker *stage, struct ledger *ledger, const struct wishes *wishes,
                         struct plan_estimate *outlook)
{
    const struct cluster *cluster = outlook->scheme.cluster;
    uint64_t key = plan_history_key(stage, cluster, wishes);
    json_t *entries = wishes->replan ? NULL : read_entries(stage);
    size_t count = json_array_size(entries);
    bool found = false;
    for (size_t turn = 0; !found && turn < 2 * count; turn++) {
        const json_t *entry = json_array_get(entries, turn < count ? turn : turn - count);
        struct plan plan;
        struct plan_estimate earlier;
        found = (turn < count ? has_key(entry, key) : json_is_true(json_member(entry, "sliced"))) &&
                plan_from_json(&plan, json_member(entry, "plan"), stage->model, cluster->count) &&
                planner_judge(ledger, wishes, outlook, &plan, &earlier) && earlier.fits;
        if (found)
            *outlook = earlier;
    }
    json_decref(entries);
    return found;
}

void plan_history_add(const struct worker *stage, bool sliced)
{
    char *folder = find_folder(stage), *name = find_name(stage);
    json_t *earlier = read_entries(stage);
    json_t *entries = json_pack("[{s:I, s:b, s:o}]", "key", (json_int_t)stage->plan_key, "sliced", sliced,
                                "plan", plan_to_json(&stage->plan));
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
