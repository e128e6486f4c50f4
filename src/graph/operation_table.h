/* Every operation, with what the walks over a graph need to know of it.
 *
 * Code that treats operations one by one switches over all of them without a default, so that the compiler
 * names each place that a new operation must be added to. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum operation_flag {
    ROWWISE = 1 << 0,    /* a row of the result takes little work, and only that row of the inputs */
    IN_PLACE = 1 << 1,   /* the result may overwrite the first input */
    HAS_CACHE = 1 << 2,  /* it owns a KV cache or a recurrent state */
    PAUSES = 1 << 3,     /* the host changes its items: a collective, or the start of a backward pass */
    HAS_EFFECT = 1 << 4, /* it runs although nothing uses its result */
    FIXED = 1 << 5,      /* it takes no token axis, and serves array.h */
    ELEMENTWISE = ROWWISE | IN_PLACE,
};

/* Which axes tensor parallelism may divide. axes.c maps each to the inputs. */
enum split_rule {
    SPLIT_NONE,
    SPLIT_ANY,
    SPLIT_BROADCAST, /* any, and an input that is broadcast along it stays whole */
    SPLIT_OUTERMOST,
    SPLIT_OUTER, /* any but the last */
    SPLIT_LAST,  /* the last, of the first input alone */
    SPLIT_MATMUL,
    SPLIT_HEADS,
};

enum cost_rule {
    COST_NONE,
    COST_ITEMS,
    COST_MATMUL,
    COST_ATTENTION,
    COST_INDEXER,
    COST_DELTA_RULE,
    COST_COLLECTIVE
};

/* The last column counts the first inputs that a gradient passes to. operations.h has the shapes. */
/* clang-format off */
#define OPERATIONS(X) \
    X(FAILED,           "failed",           ROWWISE,                        SPLIT_NONE,      COST_NONE,       0) \
    X(CONSTANT,         "constant",         ROWWISE,                        SPLIT_NONE,      COST_NONE,       0) \
    X(VECTOR,           "vector",           ROWWISE,                        SPLIT_NONE,      COST_NONE,       0) \
    X(ZEROS,            "zeros",            ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      0) \
    X(POSITIONS,        "positions",        ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      0) \
    X(TOKENS,           "tokens",           ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      0) \
    X(EMBED,            "embed",            ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      0) \
    X(INPUT_EMBEDS,     "input_embeds",     ELEMENTWISE,                    SPLIT_NONE,      COST_ITEMS,      1) \
    X(SILU,             "silu",             ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(SIGMOID,          "sigmoid",          ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(TANH,             "tanh",             ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(EXP,              "exp",              ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(LOG,              "log",              ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(SOFTPLUS,         "softplus",         ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(SQRT,             "sqrt",             ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(FLOOR,            "floor",            ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      0) \
    X(COS,              "cos",              ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(SIN,              "sin",              ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      1) \
    X(ADD,              "add",              ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      2) \
    X(MULTIPLY,         "multiply",         ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      2) \
    X(DIVIDE,           "divide",           ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      2) \
    X(MAXIMUM,          "maximum",          ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      2) \
    X(SWIGLU,           "swiglu",           ELEMENTWISE,                    SPLIT_BROADCAST, COST_ITEMS,      2) \
    X(CAST,             "cast",             ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      0) \
    X(RESHAPE,          "reshape",          ROWWISE,                        SPLIT_OUTERMOST, COST_NONE,       1) \
    X(SLICE,            "slice",            ROWWISE,                        SPLIT_ANY,       COST_ITEMS,      1) \
    X(CONCAT,           "concat",           ROWWISE,                        SPLIT_OUTER,     COST_ITEMS,      2) \
    X(SUM,              "sum",              ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      1) \
    X(SOFTMAX,          "softmax",          ROWWISE | IN_PLACE,             SPLIT_OUTER,     COST_ITEMS,      1) \
    X(RMS_NORM,         "rms_norm",         ROWWISE | IN_PLACE,             SPLIT_OUTER,     COST_ITEMS,      2) \
    X(ROPE,             "rope",             ROWWISE | IN_PLACE,             SPLIT_OUTER,     COST_ITEMS,      3) \
    X(TOP_K,            "top_k",            ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      0) \
    X(GATHER,           "gather",           ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      1) \
    X(GATHER_ROWS,      "gather_rows",      ROWWISE,                        SPLIT_LAST,      COST_ITEMS,      0) \
    X(SINKHORN,         "sinkhorn",         ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      1) \
    X(SCATTER,          "scatter",          ROWWISE,                        SPLIT_NONE,      COST_ITEMS,      1) \
    X(MATMUL,           "matmul",           0,                              SPLIT_MATMUL,    COST_MATMUL,     1) \
    X(KV_WRITE,         "kv_write",         HAS_CACHE,                      SPLIT_HEADS,     COST_NONE,       2) \
    X(ATTENTION,        "attention",        0,                              SPLIT_HEADS,     COST_ATTENTION,  2) \
    X(INDEXER,          "indexer",          0,                              SPLIT_NONE,      COST_INDEXER,    0) \
    X(TOKEN_POOL,       "token_pool",       HAS_CACHE,                      SPLIT_NONE,      COST_ITEMS,      2) \
    X(TOKEN_SHIFT,      "token_shift",      0,                              SPLIT_NONE,      COST_ITEMS,      1) \
    X(CAUSAL_CONV1D,    "causal_conv1d",    HAS_CACHE,                      SPLIT_ANY,       COST_ITEMS,      2) \
    X(DELTA_RULE,       "delta_rule",       HAS_CACHE,                      SPLIT_HEADS,     COST_DELTA_RULE, 5) \
    X(NGRAM_LOOKUP,     "ngram_lookup",     0,                              SPLIT_NONE,      COST_ITEMS,      0) \
    X(TRANSPOSE,        "transpose",        FIXED,                          SPLIT_NONE,      COST_NONE,       1) \
    X(BMM,              "bmm",              FIXED,                          SPLIT_NONE,      COST_NONE,       2) \
    X(INDEX_SELECT,     "index_select",     FIXED,                          SPLIT_NONE,      COST_NONE,       1) \
    X(INDEX_ADD,        "index_add",        FIXED,                          SPLIT_NONE,      COST_NONE,       1) \
    X(ATTENTION_BACKWARD, "attention_backward", 0,                              SPLIT_NONE,      COST_NONE,       5) \
    X(CONV1D_BACKWARD,  "conv1d_backward",  0,                              SPLIT_NONE,      COST_NONE,       2) \
    X(DELTA_RULE_BACKWARD, "delta_rule_backward", 0,                              SPLIT_NONE,      COST_NONE,       5) \
    X(ACCUMULATE,       "accumulate",       HAS_EFFECT,                     SPLIT_NONE,      COST_NONE,       0) \
    X(GRAD_INPUT,       "grad_input",       PAUSES | HAS_EFFECT | IN_PLACE, SPLIT_NONE,      COST_COLLECTIVE, 1) \
    X(ALL_REDUCE,       "all_reduce",       PAUSES | HAS_EFFECT | IN_PLACE, SPLIT_NONE,      COST_COLLECTIVE, 1) \
    X(ALL_GATHER,       "all_gather",       PAUSES | HAS_EFFECT,            SPLIT_NONE,      COST_COLLECTIVE, 1)

/* Families of operations, as in `case ANY_UNARY:`. */
#define ANY_CONSTANT OP_CONSTANT: case OP_VECTOR
#define ANY_UNARY OP_SILU: case OP_SIGMOID: case OP_TANH: case OP_EXP: case OP_LOG: case OP_SOFTPLUS: \
    case OP_SQRT: case OP_FLOOR: case OP_COS: case OP_SIN
#define ANY_BINARY OP_ADD: case OP_MULTIPLY: case OP_DIVIDE: case OP_MAXIMUM: case OP_SWIGLU
#define ANY_FIXED OP_TRANSPOSE: case OP_BMM: case OP_INDEX_SELECT: case OP_INDEX_ADD
#define ANY_BACKWARD OP_ATTENTION_BACKWARD: case OP_CONV1D_BACKWARD: case OP_DELTA_RULE_BACKWARD: case OP_ACCUMULATE: \
    case OP_GRAD_INPUT
#define ANY_COLLECTIVE OP_ALL_REDUCE: case OP_ALL_GATHER
#define ANY_ROWWISE OP_FAILED: case ANY_CONSTANT: case OP_ZEROS: case OP_POSITIONS: case OP_TOKENS: \
    case OP_EMBED: case OP_INPUT_EMBEDS: case OP_GATHER_ROWS: case OP_SINKHORN: \
    case ANY_UNARY: case ANY_BINARY: case OP_CAST: case OP_RESHAPE: case OP_SLICE: case OP_CONCAT: case OP_SUM: \
    case OP_SOFTMAX: case OP_RMS_NORM: case OP_ROPE: case OP_TOP_K: case OP_GATHER: case OP_SCATTER
#define ANY_NOT_ROWWISE OP_MATMUL: case OP_KV_WRITE: case OP_ATTENTION: case OP_CAUSAL_CONV1D: case OP_DELTA_RULE: \
    case OP_INDEXER: case OP_TOKEN_POOL: case OP_TOKEN_SHIFT: case OP_NGRAM_LOOKUP: \
    case ANY_FIXED: case ANY_BACKWARD: case ANY_COLLECTIVE
/* clang-format on */

#define OPERATION_ID(id, ...) OP_##id,
enum operation { OPERATIONS(OPERATION_ID) };

struct operation_info {
    const char *name;
    unsigned flags;
    enum split_rule split;
    enum cost_rule cost;
    size_t differentiable_inputs;
};

extern const struct operation_info OPERATION_TABLE[];
