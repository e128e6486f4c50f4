/* Chooses a plan: of those that fit the machines' memory, the fastest. */
#pragma once

#include "plan/estimate.h"

/* What a person asked for, as in yoke_load_settings, and what the command will need. */
struct plan_options {
    const char *split, *experts, *shares;
    size_t stages;
    struct load load;   /* that must fit; with a context of 0, any will do */
    size_t rows;        /* in a step, at most */
    bool replan;        /* whether earlier plans are left aside */
    bool batched;       /* whether many sequences will decode at once */
    bool keeps_model;   /* whether a vision tower and a speculator must stay, even if they do not fit */
    bool may_leave_out; /* whether a machine that only slows the job is looked for */
};

/* Checks the words, and gives the count of stages that they ask for, or 0 if they leave it open. */
bool plan_options_stages(const struct plan_options *plan_options, size_t ranks, size_t *stages);

/* The best plan with some count of stages. If none fits, the one that comes nearest. */
struct plan_estimate {
    struct plan_candidate candidate;
    bool fits;
    size_t longest; /* the context that such a plan can hold, if it is made for that */
    double seconds; /* for a typical request, by which plans are compared */
    double missing; /* bytes, on all ranks together */
};

bool planner_try(struct cost_table *cost_table, const struct cluster *cluster,
                 const struct plan_options *plan_options, size_t stages, struct plan_estimate *estimate);

/* Among the counts that the options allow. */
bool planner_choose(struct cost_table *cost_table, const struct cluster *cluster,
                    const struct plan_options *plan_options, struct plan_estimate *estimate);

/* Makes the estimate of a given plan. It does not fit unless the options allow it, and it holds their load
 * and about as much context as the `best` plan that could be made. */
bool planner_judge(struct cost_table *cost_table, const struct plan_options *plan_options,
                   const struct plan_estimate *best, const struct plan *plan, struct plan_estimate *estimate);

/* The rank without which a timed cluster is clearly faster, or which gets no layers, and whose memory is not
 * needed either. Gives 0 if there is none. */
size_t planner_find_needless(struct cost_table *cost_table, const struct plan_options *plan_options,
                             const struct plan_estimate *estimate);

/* A quick answer, for when only the memory matters. */
bool planner_pipeline_fits(struct cost_table *cost_table, const struct cluster *cluster,
                           const struct plan_options *plan_options);

struct memory_use plan_memory_use(const struct plan_estimate *estimate, size_t rank, struct load load);

/* Fails, saying by how much, unless it fits. */
bool plan_check_fit(const struct plan_estimate *estimate, const struct plan_options *plan_options);
