/* The memory and the time that a plan will take. docs/reference/planning.md gives the method. */
#pragma once

#include "plan/cost_table.h"
#include "plan/machines.h"

/* A plan with its stages' costs, on some machines. */
struct plan_candidate {
    const struct cluster *cluster;
    struct plan plan;
    const struct stage_costs *stage_costs[GROUP_MOST_RANKS]; /* by stage */
};

struct load {
    size_t sequences, context; /* tokens in each */
};

/* A rank's bytes. */
struct memory_use {
    size_t weights, cache;
    size_t scratch; /* with the program itself */
    size_t added;   /* by which a GPU's types are wider than the weights' own */
    size_t unused;  /* what it must have room for, but plain decoding does not touch */
};

static inline size_t memory_use_peak(const struct memory_use *held)
{
    return held->weights + held->added + held->cache + held->scratch;
}

/* If the rank had these `layers`, which for the first stage start with the embedding. */
struct memory_use estimate_memory_use(const struct plan_candidate *candidate, size_t rank,
                                      const struct layer_cost *layers, struct load load);

/* How often the rank waits for its GPU in a step: before each collective, after its layers, and after the
 * head.
 */
size_t estimate_synchronisations(const struct plan_candidate *candidate, size_t rank);

enum cause {
    CAUSE_BANDWIDTH,
    CAUSE_ARITHMETIC,
    CAUSE_OPERATIONS,
    CAUSE_LATENCY,
    CAUSE_LINK_SPEED,
    CAUSE_SYNCHRONISATIONS,
    CAUSES
};

/* Seconds, by what they are spent on. */
struct delay {
    double of[CAUSES];
};

double delay_seconds(const struct delay *delay);
enum cause delay_cause(const struct delay *delay); /* the largest */

/* For one sequence: a token behind so many, and a prompt up to its first token. */
struct delay estimate_token(const struct plan_candidate *candidate, size_t context);
struct delay estimate_prompt(const struct plan_candidate *candidate, size_t tokens);
