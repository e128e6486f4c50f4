/* A lowered part with its memory, ready to run. It is cut into pieces wherever the host has to step in. */
#pragma once

#include "device/ggml/lowering.h"

/* The device runs the graph, if there is one. Then the host does `node`, if there is one. */
struct piece {
    struct ggml_cgraph *graph;
    tensor *node;
    const yoke_array *exchange; /* or NULL for an operation that the device lacks */
};

struct pass {
    ggml_gallocr_t allocator; /* keeps its memory for the next pass that is built here */
    struct arena arena;
    struct pile piles[3];   /* for the tensors, the whole graph, and the pieces */
    struct outline outline; /* without rows if there is no pass */
    const struct feed *feeds;
    struct piece *pieces;
    size_t feed_count, piece_count;
    tensor *output;
    size_t used; /* when, on its owner's clock */
};

/* Replaces what the pass was. The lowering's members before its arena are given. */
bool pass_build(struct pass *pass, struct lowering *lowering);
void pass_free(struct pass *pass);

/* Runs the piece's graph, and its node unless that is an exchange. */
bool piece_run(const struct piece *piece, struct unit *unit);
