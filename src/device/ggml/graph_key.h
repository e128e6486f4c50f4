/* What of a step shapes its graph, and the inputs that the graph then gets. Steps with one outline share a
 * graph. */
#pragma once

#include "device/ggml/kv_cache.h"
#include "graph/shard.h"

/* A stretch is a run's tokens up to its next snapshot. A bundle is neighbouring stretches of one length,
 * which the recurrent operations take at once. */
struct bundle {
    size_t length, count;
    size_t snapshots; /* 1 if each ends in one, else 0 */
};

struct outline {
    size_t rows, generation;
    struct range lines[REACHES]; /* that attention reads, under a mask */
    size_t bundle_count;
    struct bundle *bundles; /* [the most rows] */
};

enum feed_kind {
    FEED_STATES, /* the part's input */
    FEED_TOKENS,
    FEED_POSITIONS,
    FEED_LINES, /* where keys and values go, for a reach */
    FEED_MASK,  /* for a window, or 0 */
    /* Recurrent lines, for a bundle */
    FEED_FROM,
    FEED_TO,
    FEED_SNAPSHOTS,
};

struct graph_input {
    enum feed_kind kind;
    size_t which;
    tensor *tensor;
};

/* Fills in an outline that has its room for bundles, and makes the cache large enough. */
bool outline_draw(struct outline *outline, struct cache *cache, const struct step *step);

bool outline_equal(const struct outline *a, const struct outline *b);

/* Writes the contents of any feed but FEED_STATES. */
void outline_fill(const struct outline *outline, const struct step *step, const struct graph_input *feed,
                  void *data);
