/* What else yoke_plan tries: fewer machines where a model fits, and remedies where it does not. */
#pragma once

#include "api/model.h"

struct plan_query {
    const yoke_load_settings *settings;
    struct plan_options plan_options;
};

/* Some of a cluster's machines, and their plan. */
struct machine_subset {
    size_t ranks[GROUP_MOST_RANKS];
    struct cluster cluster;
    struct plan_estimate estimate;
};

/* Whether it found machines that decode faster at that context without the others. */
bool suggest_fewer_machines(const struct plan_query *query, struct cost_table *cost_table,
                            const struct plan_estimate *all, size_t context, struct machine_subset *best);

/* A list of changes, each of which was planned and fits. */
json_t *suggest_remedies(const struct plan_query *query, struct cost_table *cost_table,
                         const struct plan_estimate *estimate);
