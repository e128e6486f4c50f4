/* Turns a part into ggml's tensors, for one graph key. Comments give ggml's sizes in round brackets,
 * innermost first, so [tokens, heads, width] is (width, heads, tokens). Every array's tensor is contiguous.
 */
#pragma once

#include "device/ggml/constants.h"
#include "device/ggml/graph_key.h"

/* What must be computed, in order. An exchange has a node that is never run, with its input as second source.
 */
struct root {
    tensor *node;
    const yoke_array *exchange; /* or NULL */
};

/* Places in a stack or table of which this rank has a range. */
struct narrowed {
    const tensor *given;
    size_t first;
    tensor *places; /* (count), each within the range */
    tensor *kept;   /* (1, count): 1 where the given place was, else 0 */
};

struct graph_lowering {
    struct backend_device *unit;
    const struct subgraph *part;
    const struct constants *constants;
    const struct cache *cache;
    const struct graph_key *graph_key;
    struct arena *arena;
    struct ggml_context *context;
    tensor **tensors, **values; /* by an array's index in the graph; the second for KV caches */
    struct root *roots;
    struct graph_input *graph_inputs;
    size_t root_count, graph_input_count;
    struct narrowed narrowed; /* the latest */
};

/* Opens the context. The members up to the arena are given, and the last root is the part's output. */
bool lower_subgraph(struct graph_lowering *l, struct tensor_context *tensor_context);

/* For the files that lower some operations. */
tensor *lower(struct graph_lowering *l, const yoke_array *array);
tensor *lower_embedding(struct graph_lowering *l, const yoke_array *array);
tensor *lower_matmul(struct graph_lowering *l, const yoke_array *array);
tensor *lower_choice(struct graph_lowering *l, const yoke_array *array);
tensor *lower_kv_write(struct graph_lowering *l, const yoke_array *array);
tensor *lower_attention(struct graph_lowering *l, const yoke_array *array);
tensor *lower_recurrent(struct graph_lowering *l, const yoke_array *array);

void add_root(struct graph_lowering *l, tensor *node);
tensor *graph_input_of(struct graph_lowering *l, enum graph_input_kind kind, size_t which, size_t width,
                       size_t height);

/* A size of 0 stands for what is left. */
tensor *reshaped(struct graph_lowering *l, tensor *x, size_t a, size_t b, size_t c, size_t d);

/* A range of an axis. The first is a view, and the second contiguous. */
tensor *viewed(struct graph_lowering *l, tensor *x, size_t axis, size_t first, size_t count);
tensor *narrowed(struct graph_lowering *l, tensor *x, size_t axis, size_t first, size_t count);

/* With zeros, along the first axis. */
tensor *padded(struct graph_lowering *l, tensor *x, size_t width);

tensor *swapped(struct graph_lowering *l, tensor *x, size_t axis); /* that and the next, as a view */
tensor *scaled(struct graph_lowering *l, tensor *x, float factor);
