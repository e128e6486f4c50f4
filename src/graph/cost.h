/* What parts of a graph cost, from shapes and formats alone. */
#pragma once

#include "graph/graph.h"
#include "graph/step.h"

struct cost {
    size_t weight_bytes;    /* held */
    size_t table_bytes;     /* of n-gram tables, which stay on disk */
    size_t read_bytes;      /* of weights, for one token */
    size_t exchanged_bytes; /* for one token; a sum crosses the cables twice, a gather once */
    size_t exchanges;
    size_t operations; /* that need more than their own row, and so are a job each */
    size_t items;      /* that the others compute for one token */
    size_t window;     /* the widest, of the layers that have one */
    bool chooses;      /* whether a layer has experts */
    bool sees_all;     /* whether a layer attends to every earlier token */
    bool whole_runs;   /* whether a layer needs all of a chunk's tokens in one step */
    bool recurrent;    /* whether a layer has a state that cannot be rolled back */

    /* For work_add */
    size_t common_bytes, expert_bytes; /* of the matrices that every token uses, and of all the others */
    double expert_chance;              /* that a token picks a given expert */
    double quantized_products, float_products; /* multiply-adds for one token, by the weights' kind of code */
    double state_products;                     /* those of the float ones that meet a recurrent state */
    double attention_products[CACHE_GROUPS];   /* and for each token that it sees */
    double selected_products;                  /* the same, for attention that sees only `selected` tokens */
    size_t selected;
    double cached_items, selected_items; /* in full caches for each token, and those that need an index */
};

/* Of some parts together, in the order that they run. */
struct cost subgraphs_cost(const struct subgraph *parts, size_t count);

void cost_add(struct cost *cost, const struct cost *more);

/* The least that steps must read and compute. */
struct work {
    double read_bytes; /* of weights and cache */
    double quantized_products, float_products;
    double cache_products; /* those of the float ones that meet a cache rather than weights */
};

/* Adds a step to `work`. Its tokens are taken to pick experts evenly and independently. The cache takes
 * `page_bytes` for each page, and `slot_bytes` for each sequence. */
void work_add(struct work *work, const struct cost *cost, const struct step *step,
              const size_t page_bytes[CACHE_GROUPS], size_t slot_bytes);
