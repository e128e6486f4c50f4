/* What of a step shapes its graph, and the inputs that the graph then gets. Steps with one graph key share a
 * graph. */
#pragma once

#include "device/ggml/kv_cache.h"
#include "graph/shard.h"

/* A range is a chunk's tokens up to its next snapshot. A sequence group is neighbouring ranges of one length,
 * which the recurrent operations take at once. */
struct seq_group {
    size_t length, count;
    size_t snapshots; /* 1 if each ends in one, else 0 */
};

struct graph_key {
    size_t rows, generation;
    struct range lines[CACHE_GROUPS]; /* that attention reads, under a mask */
    size_t seq_group_count;
    struct seq_group *seq_groups; /* [the most rows] */
};

enum graph_input_kind {
    GRAPH_INPUT_STATES, /* the part's input */
    GRAPH_INPUT_TOKENS,
    GRAPH_INPUT_POSITIONS,
    GRAPH_INPUT_LINES, /* where keys and values go, for a reach */
    GRAPH_INPUT_MASK,  /* for a window, or 0 */
    /* Recurrent lines, for a sequence group */
    GRAPH_INPUT_FROM,
    GRAPH_INPUT_TO,
    GRAPH_INPUT_SNAPSHOTS,
};

struct graph_input {
    enum graph_input_kind kind;
    size_t which;
    tensor *tensor;
};

/* Fills in a graph key that has its room for sequence groups, and makes the cache large enough. */
bool graph_key_draw(struct graph_key *graph_key, struct cache *cache, const struct step *step);

bool graph_key_equal(const struct graph_key *a, const struct graph_key *b);

/* Writes the contents of any feed but GRAPH_INPUT_STATES. */
void graph_key_fill(const struct graph_key *graph_key, const struct step *step,
                    const struct graph_input *graph_input, void *data);
