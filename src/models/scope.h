/* What a family's code works with: the config, and the checkpoint's tensors under a path. Nothing here fails
 * visibly. The graph keeps the first error, and harmless values come back. */
#pragma once

#include "graph/operations.h"
#include "weights/adapter.h"

enum { LONGEST_PATH = 128 };

struct scope {
    struct graph *graph;
    struct checkpoint *checkpoint;
    struct adapter *adapter; /* may be NULL */
    size_t layers;           /* of the model, once it is configured */
    struct placing joined;   /* if mlx-lm makes the next matrix part of a larger one in this scope */
    const json_t *config;    /* the text model's */
    const json_t *outer;     /* all of config.json */
    const json_t *defaults;  /* the family's, for keys that the config lacks */
    const char **warning;    /* for a config that is valid but known to be wrong */
    float norm_offset;       /* 1 where norms store their weight less one */
    bool takes_images;       /* the config has a vision tower that we know */
    char path[LONGEST_PATH]; /* "layers.3.mlp." */
};

struct scope enter(const struct scope *s, const char *name);
struct scope enter_layer(const struct scope *s, size_t index);

/* The checkpoint's tensor, or a matrix's codes; and whether there is one. Random weights have none. */
const struct tensor *peek(const struct scope *s, const char *name);
bool has(const struct scope *s, const char *name);

/* Of a matrix that it has; at least 1. */
size_t stored_rows(const struct scope *s, const char *name);

/* Leaves out, knowingly, the tensors that match a shell pattern. */
void skip(const struct scope *s, const char *pattern);

/* `wanted` has names within the scope. NULL after a failure. */
struct weight *find_weight(const struct scope *s, struct weight wanted);

/* The same for a vector, whose tensor is `stored`. */
yoke_array *find_vector(const struct scope *s, const char *stored, struct vector wanted);

/* Random weights are near `typical`. */
yoke_array *parameter(const struct scope *s, const char *name, struct shape shape, float typical);

/* The product with a weight, and with what the adapter adds to it. `places` chooses from a stack, or is NULL.
 */
yoke_array *apply_weight(const struct scope *s, struct weight wanted, yoke_array *x, yoke_array *places);
yoke_array *linear(const struct scope *s, const char *name, yoke_array *x, size_t width);
yoke_array *linear_biased(const struct scope *s, const char *name, yoke_array *x, size_t width, bool bias);

/* Several products of one input. Unless `fused` is NULL, that one matrix has the rows of all. */
struct linear_part {
    const char *name;
    size_t width;
};

void linears(const struct scope *s, const char *fused, const struct linear_part *parts, size_t count,
             bool bias, yoke_array *x, yoke_array **results);

/* For a matrix that steers, such as a router, and is too sensitive to quantise. */
yoke_array *linear_exact(const struct scope *s, const char *name, yoke_array *x, size_t width);

yoke_array *norm_weight(const struct scope *s, const char *name, size_t width);
yoke_array *rms_norm(const struct scope *s, const char *name, yoke_array *x, float epsilon);
yoke_array *layer_norm(const struct scope *s, const char *name, yoke_array *x, float epsilon);

/* [tokens, heads * width] to [tokens, heads, width]. */
yoke_array *split_heads(yoke_array *x, size_t heads);

static inline size_t width_of(const yoke_array *x)
{
    return shape_back(&x->shape, 1);
}
