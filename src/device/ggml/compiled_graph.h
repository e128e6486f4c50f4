/* A lowered part with its memory, ready to run. It is cut into pieces wherever the host has to step in. */
#pragma once

#include "device/ggml/lowering.h"

/* The device runs the graph, if there is one. Then the host does `node`, if there is one. */
struct graph_segment {
    struct ggml_cgraph *graph;
    tensor *node;
    const yoke_array *exchange; /* or NULL for an operation that the device lacks */
};

struct compiled_graph {
    ggml_gallocr_t allocator; /* keeps its memory for the next pass that is built here */
    struct arena arena;
    struct tensor_context tensor_contexts[3]; /* for the tensors, the whole graph, and the pieces */
    struct graph_key graph_key;               /* without rows if there is no pass */
    const struct graph_input *graph_inputs;
    struct graph_segment *pieces;
    size_t graph_input_count, piece_count;
    tensor *output;
    size_t used; /* when, on its owner's clock */
};

/* Replaces what the pass was. The lowering's members before its arena are given. */
bool compiled_graph_build(struct compiled_graph *pass, struct graph_lowering *lowering);
void compiled_graph_free(struct compiled_graph *pass);

/* Runs the piece's graph, and its node unless that is a collective. */
bool piece_run(const struct graph_segment *piece, struct backend_device *unit);
