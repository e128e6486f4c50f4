/* The backward pass: reverse-mode gradients, as a walk that records them with the graph's own operations. */
#pragma once

#include "graph/graph.h"

struct differentiation {
    bool of_input;      /* besides that of each weight and vector with a parameter */
    bool probabilities; /* the pause shows the softmax of the output, but still takes the output's gradient */
    /* If there are any, only these arrays are kept for the backward pass, and what lies between two is
     * computed again. They are in order, and the last is the output. */
    yoke_array *const *landmarks;
    size_t landmark_count;
};

/* Records in an empty graph a part that computes `forward`, and then pauses with the output as a collective.
 * The host writes the output's gradient over that. The rest adds to the parameters' gradients, and ends with
 * that of the input, if it is wanted. Each chunk of a step must be a whole sequence. */
bool gradient_trace(struct graph *graph, const struct subgraph *forward,
                    const struct differentiation *settings, struct subgraph *part);

/* For arrays of fixed shape: records in their own graph the gradients of the sum of a result's items. */
bool gradient_record(yoke_array *result, yoke_array *const *arrays, size_t count, yoke_array **gradients);
