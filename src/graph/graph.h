/* A graph of lazy F32 arrays. Making an array records an operation, and a device computes it later.
 *
 * The graph keeps its first error. From then on every operation returns a placeholder, so code that records
 * operations checks once, at the end. */
#pragma once

#include "base/shape.h"
#include "weights/weight.h"

enum operation {
    OP_FAILED,
    /* Leaves */
    OP_NUMBERS,
    OP_VECTOR,
    OP_ZEROS,
    OP_POSITIONS,
    OP_EMBED,
    /* One item from one item */
    OP_SILU,
    OP_SIGMOID,
    OP_TANH,
    OP_EXP,
    OP_LOG,
    OP_SOFTPLUS,
    OP_SQRT,
    OP_FLOOR,
    OP_COS,
    OP_SIN,
    /* One item from two, broadcast */
    OP_ADD,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_MAXIMUM,
    OP_SWIGLU,
    /* Along the last axes */
    OP_RESHAPE,
    OP_SLICE,
    OP_JOIN,
    OP_SUM,
    OP_SOFTMAX,
    OP_RMS_NORM,
    OP_ROPE,
    OP_CHOOSE,
    OP_TAKE,
    OP_PUT, /* the reverse of that, into zeros */
    OP_MATMUL,
    /* Across tokens, with a state for each sequence */
    OP_ATTENTION,
    OP_CONVOLVE,
    OP_DELTA_RULE,
    /* On arrays of fixed shape, for array.h */
    OP_SWAP,    /* [a, i, b, j, c] to [a, j, b, i, c] */
    OP_PRODUCT, /* [a, m, k] and [a, k, n] to [a, m, n] */
    OP_PICK,    /* [a, i, c] and indices [a or 1, n] to [a, n, c] */
    OP_SPREAD,  /* the reverse of that, into zeros */
    /* Only in gradient.c, which describes them */
    OP_ATTENTION_BACK,
    OP_CONVOLVE_BACK,
    OP_DELTA_RULE_BACK,
    OP_ACCUMULATE,
    OP_TURN,
    /* Across the ranks that share a layer */
    OP_ALL_SUM,
    OP_ALL_GATHER,
};

enum { MOST_INPUTS = 5, MOST_CHOICE_GROUPS = 256 };

struct attention {
    float scale;
    size_t window;      /* how many tokens a query sees, its own included; 0 for all */
    size_t value_width; /* without values: they are the first so many items of each key */
};

/* Pick `count` from the best `kept_groups` of `groups`, which are ranked by the sum of their two best. */
struct choice {
    size_t count, groups, kept_groups;
};

/* Joins the ranks' ranges of the last axis. A rank whose range is empty has no input. */
struct gather {
    const struct cut *cut;
    size_t rank, ranks;
};

typedef struct yoke_array yoke_array;

struct yoke_array {
    struct graph *graph;
    size_t index; /* in the graph. Inputs come before their users */
    enum operation operation;
    struct shape shape;
    yoke_array *inputs[MOST_INPUTS];
    const struct weight *weight;
    /* Where a split has made an operation with a cache: the model's own, and where this one's heads start */
    const yoke_array *whole;
    size_t first_head;
    union {
        const float *numbers;
        const struct vector *vector;
        size_t first; /* of a slice */
        size_t place; /* of the axis summed, from the end */
        float epsilon;
        bool adjacent; /* RoPE's pairs */
        bool transposed;
        struct choice choice;
        struct attention attention;
        struct gather gather;
        /* For array.h */
        size_t length; /* of the sequences, if a reshape is between a fixed shape and one of tokens */
        struct yoke_group *group; /* of a sum */
    };
};

/* Whether a program pauses there, for its host to change the items. */
static inline bool is_exchange(const yoke_array *array)
{
    return array->operation >= OP_TURN;
}

/* How many heads, or channels of a convolution, an operation's cache has. It is 0 if there is no cache. */
static inline size_t cache_heads(const yoke_array *array)
{
    if (array->operation == OP_ATTENTION)
        return array->inputs[1]->shape.sizes[1];
    return array->operation == OP_CONVOLVE || array->operation == OP_DELTA_RULE ? array->shape.sizes[1] : 0;
}

/* Whether each row of the result takes little work, and only that row of the inputs. */
static inline bool is_rowwise(const yoke_array *array)
{
    return array->operation < OP_MATMUL;
}

struct graph {
    struct arena arena;
    yoke_array **arrays;
    size_t count, capacity;
    yoke_array placeholder;
    struct yoke_graph *owner;   /* if it is array.h's */
    char error[ERROR_CAPACITY]; /* empty until something fails */
};

struct graph *graph_create(void);
void graph_free(struct graph *graph); /* takes NULL too */

/* Keeps the thread's error message, unless there is an earlier one. Returns the placeholder. */
yoke_array *graph_fail(struct graph *graph);
#define graph_refuse(graph, ...) (error_set(__VA_ARGS__), graph_fail(graph))

static inline bool graph_failed(const struct graph *graph)
{
    return graph->error[0];
}

/* Fails with the first error, if there was one. */
bool graph_check(const struct graph *graph);

/* Forgets all but the first arrays, and any error. */
void graph_rewind(struct graph *graph, size_t count);

/* Adds a copy of `array`. */
yoke_array *graph_record(struct graph *graph, const yoke_array *array);

/* Continues a hash with what decides an operation's cost and rounding. */
uint64_t array_fingerprint(uint64_t hash, const yoke_array *array);

/* What it takes to compute `output` from `input`, which is NULL to start from the tokens. That includes every
 * exchange between the two, since other ranks may need it, and all that adds to a gradient. */
struct part {
    const yoke_array *input, *output;
    const yoke_array **arrays; /* in order, `input` among them */
    size_t count;
};

bool part_trace(struct part *part, const yoke_array *input, const yoke_array *output);
void part_free(struct part *part);
