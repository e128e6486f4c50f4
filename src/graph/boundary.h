/* What crosses from one pipeline stage to the next.
 *
 * A layer may use arrays of earlier layers beside the hidden states, such as the indices that one of them
 * chose. All that are live at a cut travel side by side in one row, and get their shapes and types back
 * beyond it. A KV cache that later layers share crosses as its new keys and values. */
#pragma once

#include "graph/graph.h"

struct stage_graph {
    struct graph *graph; /* NULL if only hidden states cross, and `states` are the model's own */
    yoke_array *const *states;
};

/* `states` is [layers + 1], as a model has them. Gives those from `first` to `end`, of which the first is the
 * stage's input unless it `embeds`, and the last its output. Free the graph after a failure too. */
bool boundary_cut(struct stage_graph *stage, yoke_array *const *states, size_t layers, size_t first,
                  size_t end, bool embeds);
