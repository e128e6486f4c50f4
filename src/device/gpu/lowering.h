/* Turns a part into nodes, each one kernel or one collective, and gives their values places in memory. It
 * needs no GPU, so it also serves to tell a footprint. */
#pragma once

#include "device/gpu/command_list.h"
#include "device/gpu/kv_cache.h"

/* A buffer that a node names. */
struct gpu_value {
    enum { VALUE_SCRATCH, VALUE_CONSTANT, VALUE_WEIGHT, VALUE_CACHE, VALUE_STEP, VALUE_SAMPLED } kind;
    size_t offset;
    size_t row_bytes, least_bytes; /* it takes the larger of the two, for a step's rows */
    size_t first_node, last_node;  /* that use scratch */
    const yoke_array *array;       /* whose items or weight it holds */
    const void *data;              /* of a constant without an array */
    enum cache_pool pool;
    struct gpu_value *next;
};

static inline size_t value_bytes(const struct gpu_value *value, size_t rows)
{
    return larger(rows * value->row_bytes, value->least_bytes);
}

/* All that a step's launches depend on. The rest is data on the device. */
struct step_shape {
    size_t rows;
    size_t spans;      /* of attention without a window, for the longest sequence; in whole octaves */
    size_t is_prefill; /* a chunk is longer than any that verifies draft tokens */
};

enum { MOST_VARIANTS = 5, NO_LAUNCH = MOST_VARIANTS, MOST_DECODE_CHUNK = 32 };

struct lowering;

struct gpu_node {
    const yoke_array *array;
    /* Completes a launch that starts as a copy of this node's, and returns its variant, or NO_LAUNCH if
     * such a step needs none. NULL for a collective. */
    size_t (*configure)(const struct lowering *l, const struct gpu_node *node, const struct step_shape *shape,
                        struct gpu_launch *launch);
    struct kernel_entry *variants[MOST_VARIANTS];
    struct gpu_value *buffers[MOST_KERNEL_BUFFERS];
    struct gpu_launch launch;
    struct gpu_node *next;
};

/* An array as matrix instructions take it: lines of `width`, padded to whole chunks, as so many BF16 terms.
 */
struct operand {
    size_t width, terms;
    bool is_query; /* it is scaled and then transformed, and a lone term is F16 */
    float scale;
    size_t hadamard;
    struct gpu_value *value; /* NULL until a node writes it */
    struct operand *next;
};

/* What the lowering has for an array that is not a reshape. */
struct lowered {
    struct gpu_value *value; /* its items, or the pages of a KV cache */
    struct gpu_value *state; /* of a recurrent operation */
    struct operand *operands;
    size_t last_plain_use;     /* the index of the last array that needs it other than as an operand */
    struct gpu_value *routing; /* of indices: the sorted picks for this matmul's experts */
    const yoke_array *routed;
};

struct lowering {
    struct device_traits traits;
    const struct subgraph *part;
    size_t rows;                  /* the most in a step */
    struct kernel_table *kernels; /* NULL if only the memory matters */
    struct gpu_tuning tuning;
    struct arena arena;
    bool failed;            /* stays set, with the thread's error */
    struct lowered *arrays; /* by index in the graph */
    struct gpu_value *values, *step, *input, *output;
    struct gpu_node *nodes, **last_node;
    size_t node_count;
    size_t scratch_bytes, constant_bytes, collective_bytes;
    struct footprint footprint;
    struct gpu_value spare_value; /* these two stand in after a failure */
    struct gpu_node spare_node;
};

/* Free it after a failure too. */
bool lower_to_nodes(struct lowering *l, const struct device_traits *traits, const struct subgraph *part,
                    size_t rows, struct kernel_table *kernels);
void lowering_free(struct lowering *l);

/* The rest is for the files that lower one kind of operation each. */

const yoke_array *storage_of(const struct lowering *l, const yoke_array *array); /* looks through reshapes */
struct lowered *lowered_of(const struct lowering *l, const yoke_array *array);

struct gpu_value *add_value(struct lowering *l, struct gpu_value value);
struct gpu_value *value_of(struct lowering *l,
                           const yoke_array *array); /* that is there, or a constant; or NULL */
struct gpu_value *add_result(struct lowering *l, const yoke_array *array);
struct gpu_value *add_cache(struct lowering *l, enum cache_pool pool,
                            size_t bytes); /* in each page or slot */

/* Keeps a copy, whose values then live at least this long. */
struct gpu_node *add_node(struct lowering *l, struct gpu_node node);

/* Frees the defines, which may be NULL. */
struct kernel_entry *add_kernel(struct lowering *l, const char *name, struct buffer *defines,
                                const unsigned char *const *files);

/* Each of these returns the place in the part at which to go on. */
size_t lower_chain(struct lowering *l, size_t place);
size_t lower_matmuls(struct lowering *l, size_t place);

/* A matmul, attention and the indexer take their first input as an operand. These describe that. */
struct operand matmul_operand(const struct lowering *l, const yoke_array *matmul);
struct operand query_operand(const struct lowering *l, const yoke_array *array);

struct operand *operand_of(struct lowering *l, const yoke_array *user); /* NULL after a failure */
struct gpu_value *add_operand(struct lowering *l, const yoke_array *array, struct operand *operand);

/* Adds a node that writes it, unless one has. */
struct gpu_value *lower_operand(struct lowering *l, const yoke_array *user);

void lower_embed(struct lowering *l, const yoke_array *array);
void lower_token_ids(struct lowering *l, const yoke_array *array);
void lower_paged_kv_write(struct lowering *l, const yoke_array *array);
void lower_paged_attention(struct lowering *l, const yoke_array *array);
void lower_indexer(struct lowering *l, const yoke_array *array);
void lower_token_pool(struct lowering *l, const yoke_array *array);
void lower_token_shift(struct lowering *l, const yoke_array *array);
void lower_convolve(struct lowering *l, const yoke_array *array);
void lower_delta_rule(struct lowering *l, const yoke_array *array);

/* For a step_shape, from the longest sequence. */
size_t attention_spans(size_t context);

/* Gives scratch values their offsets. Those that are never alive together share memory. */
bool place_scratch(struct lowering *l);
