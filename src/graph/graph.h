/* A graph of lazy arrays. Making an array records an operation, and a device computes it later.
 *
 * The graph keeps its first error. From then on every operation returns a placeholder, so code that records
 * operations checks once, at the end. */
#pragma once

#include "base/shape.h"
#include "graph/operation_table.h"
#include "graph/step.h"
#include "weights/ngram_table.h"

enum { MOST_INPUTS = 6, DELTA_RULE_INPUTS = 5, MOST_CHOICE_GROUPS = 256, MOST_SINKHORN_SIZE = 8 };

/* F32 holds every index below MOST_INDEX exactly. The others are limits for sparse attention. */
enum { MOST_INDEX = 1 << 24, MOST_SELECTED = 1 << 16, MOST_BLOCK_ENTRIES = 1024 };

/* Numbers and indices both take four bytes. A KV cache is a handle for attention and the indexer. */
enum item_type { ITEM_F32, ITEM_I32, ITEM_KV_CACHE };

struct kv_cache {
    size_t window;    /* how many tokens a query sees, its own included; 0 for all */
    size_t value_dim; /* without values: they are the first so many items of each key */
    bool transient;   /* it holds only this step's tokens, and takes no pages */
    /* If this is not 0, the cache is sparse: it keeps one entry for every so many tokens, that of the last,
     * and can be read entry by entry. It then has no window, and is not transient. */
    size_t stride;
};

enum attention_mask {
    MASK_CAUSAL,
    MASK_NONE, /* a query also sees the later tokens of its chunk */
};

struct attention {
    float scale;
    enum attention_mask mask;
    size_t first_kv_head, kv_heads; /* of the KV cache's, which tensor parallelism may narrow */
    size_t block;                   /* the consecutive entries that one index names */
    size_t list_heads;              /* the query heads that share a list of indices */
    bool with_lse;                  /* each head's result ends with the log of its softmax's sum */
    bool bidirectional_images;      /* a causal query also sees as far as its row's lookahead */
};

/* Scores the entries of a sparse cache, and picks the `count` best blocks of `block` entries each. A block
 * has the score of its best entry, and ties go to the earlier. */
struct indexer {
    size_t count, block;
    size_t lists;           /* each has its own group of the query heads, whose scores add up */
    size_t local;           /* so many of the latest blocks are always among the picks */
    size_t candidate_block; /* the entries that one of the candidates names, if there are any */
    bool relu;              /* on each head's score */
    bool with_tail;         /* one more index follows, of the entry that the next tokens will complete */
};

/* M-RoPE's pairs take time, row and column in turns. Those beyond so many turns take the time instead. */
struct mrope {
    size_t row_pairs, column_pairs;
};

struct token_pool {
    size_t stride;
    bool overlaps;
};

struct sinkhorn {
    size_t size, iterations;
    float epsilon;
};

/* Pick `count` from the best `kept_groups` of `groups`, which are ranked by the sum of their two best. */
struct top_k {
    size_t count, groups, kept_groups;
};

/* Joins the ranks' ranges of the last axis. A rank whose range is empty has no input. */
struct gather {
    const struct partition *cut;
    size_t rank, ranks;
};

typedef struct yoke_array yoke_array;

struct yoke_array {
    struct graph *graph;
    size_t index; /* in the graph. Inputs come before their users */
    enum operation operation;
    enum item_type type;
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
        struct top_k choice;
        struct kv_cache kv_cache;
        struct attention attention;
        struct indexer indexer;
        struct token_pool token_pool;
        struct mrope mrope; /* of positions */
        struct sinkhorn sinkhorn;
        struct ngram_lookup lookup;
        struct {
            float scale;
            struct kv_cache cache;
        } attention_back;
        size_t index_limit; /* of token ids, and of a cast to indices */
        struct gather gather;
        /* For array.h */
        size_t length; /* of the sequences, if a reshape is between a fixed shape and one of tokens */
        struct yoke_group *group; /* of a sum */
    };
};

static inline const struct operation_info *operation_of(const yoke_array *array)
{
    return &OPERATION_TABLE[array->operation];
}

static inline bool has_flag(const yoke_array *array, enum operation_flag flag)
{
    return operation_of(array)->flags & flag;
}

static inline bool is_exchange(const yoke_array *array)
{
    return has_flag(array, PAUSES);
}

static inline bool is_rowwise(const yoke_array *array)
{
    return has_flag(array, ROWWISE);
}

static inline size_t input_width(const yoke_array *array, size_t input)
{
    return shape_back(&array->inputs[input]->shape, 1);
}

/* How many heads, or channels of a convolution, an operation keeps from step to step. It may be 0. */
static inline size_t cache_heads(const yoke_array *array)
{
    bool transient = array->operation == OP_KV_WRITE && array->kv_cache.transient;
    return has_flag(array, HAS_CACHE) && !transient ? array->shape.sizes[1] : 0;
}

/* The operation of the model's own graph that a cache belongs to. */
static inline const yoke_array *cache_owner(const yoke_array *array)
{
    return array->whole ? array->whole : array;
}

static inline enum position_axis mrope_axis(const struct mrope *mrope, size_t pair)
{
    size_t axis = pair % POSITION_AXES;
    return pair / POSITION_AXES < (axis == AXIS_ROW ? mrope->row_pairs : mrope->column_pairs) ? axis
                                                                                              : AXIS_TIME;
}

static inline bool is_mrope(const yoke_array *positions)
{
    return positions->mrope.row_pairs || positions->mrope.column_pairs;
}

/* The inputs of OP_ATTENTION. The last two may be NULL. */
enum { ATTENTION_QUERIES, ATTENTION_CACHE, ATTENTION_SINKS, ATTENTION_INDICES };

/* The inputs of OP_INDEXER, after the same first two. Both may be NULL. */
enum { INDEXER_WEIGHTS = ATTENTION_CACHE + 1, INDEXER_CANDIDATES };

static inline bool reads_kv_cache(const yoke_array *array)
{
    return array->operation == OP_ATTENTION || array->operation == OP_INDEXER;
}

/* The tokens for each record of an operation's cache. */
static inline size_t cache_stride_of(const yoke_array *array)
{
    return array->operation == OP_KV_WRITE ? larger(array->kv_cache.stride, 1) : 1;
}

/* How many entries of a KV cache the tokens from `position` on complete. */
static inline size_t entries_of(const yoke_array *cache, size_t position, size_t count)
{
    return (position + count) / cache_stride_of(cache) - position / cache_stride_of(cache);
}

/* For each channel of a pooling: a running softmax's largest logit, total and sum, for each half. */
static inline size_t pool_state_floats(const yoke_array *array)
{
    return array->token_pool.overlaps ? 6 : 3;
}

static inline const struct kv_cache *kv_cache_of(const yoke_array *attention)
{
    return &attention->inputs[ATTENTION_CACHE]->kv_cache;
}

/* Every index in an array of ITEM_I32 is below this. Devices need not check indices, since only a cast
 * takes them from outside, and that clamps its results. */
static inline size_t index_limit_of(const yoke_array *indices)
{
    while (indices->operation == OP_RESHAPE)
        indices = indices->inputs[0];
    if (indices->operation == OP_INDEXER)
        return MOST_INDEX;
    return indices->operation == OP_TOP_K ? input_width(indices, 0) : indices->index_limit;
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
struct subgraph {
    const yoke_array *input, *output;
    const yoke_array **arrays; /* in order, `input` among them */
    size_t count;
};

bool subgraph_trace(struct subgraph *part, const yoke_array *input, const yoke_array *output);

/* The same without what comes before the input, such as an earlier layer whose indices this one shares. It
 * serves to count, and cannot run. */
bool subgraph_trace_own(struct subgraph *part, const yoke_array *input, const yoke_array *output);
void subgraph_free(struct subgraph *part);
