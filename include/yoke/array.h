/* Lazy arrays of floats with gradients, in the graph that yoke's models are written in. They run on the CPU.
 *
 * Making an array only records an operation. Its values are computed when they are asked for, from the
 * present values of the variables. So record a computation once, and then set variables and ask again as
 * often as needed. Arrays live as long as their graph, which one thread at a time may use.
 *
 * An operation that fails gives NULL and leaves the graph as it was. One that is given NULL fails too, and
 * keeps the first message in yoke_error, so a whole expression needs one check. Axes count from 0, or back
 * from -1. An array has at most 8 axes and 2^28 items, and is not empty. */
#ifndef YOKE_ARRAY_H
#define YOKE_ARRAY_H

#include "yoke/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct yoke_graph yoke_graph;
typedef struct yoke_array yoke_array;
typedef struct yoke_matrix yoke_matrix;
typedef struct yoke_optimizer yoke_optimizer;

/* In C, stands for the two arguments that give a shape. */
#define YOKE_SHAPE(...) (const size_t[]){__VA_ARGS__}, sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t)

YOKE_API yoke_graph *yoke_graph_create(size_t threads); /* 0 for all cores */
YOKE_API void yoke_graph_free(yoke_graph *graph);       /* takes NULL too */

/* Variables. The first copies `values`, which may be NULL for zeros. Random ones depend on the seed alone,
 * and are in [0, 1), or have a mean of 0 and that deviation. */
YOKE_API yoke_array *yoke_array_variable(yoke_graph *graph, const float *values, const size_t *sizes,
                                         size_t axes);
YOKE_API yoke_array *yoke_array_scalar(yoke_graph *graph, float value);
YOKE_API yoke_array *yoke_array_uniform(yoke_graph *graph, uint64_t seed, const size_t *sizes, size_t axes);
YOKE_API yoke_array *yoke_array_normal(yoke_graph *graph, uint64_t seed, float deviation, const size_t *sizes,
                                       size_t axes);
YOKE_API bool yoke_array_set(yoke_array *variable, const float *values);

/* Evaluates it. The values have the last axis innermost, and stay until a variable of the graph changes. */
YOKE_API const float *yoke_array_values(yoke_array *array);

/* These give 0 for NULL, and for an axis that is not there. */
YOKE_API size_t yoke_array_axes(const yoke_array *array);
YOKE_API size_t yoke_array_size(const yoke_array *array, int axis);
YOKE_API size_t yoke_array_items(const yoke_array *array);

/* Item by item. Two arrays broadcast as in NumPy. */
typedef enum yoke_function {
    YOKE_SILU,
    YOKE_SIGMOID,
    YOKE_TANH,
    YOKE_EXP,
    YOKE_LOG,
    YOKE_SOFTPLUS,
    YOKE_SQRT,
    YOKE_FLOOR,
    YOKE_COS,
    YOKE_SIN,
} yoke_function;

YOKE_API yoke_array *yoke_array_apply(yoke_array *x, yoke_function function);
YOKE_API yoke_array *yoke_array_scale(yoke_array *x, float factor);
YOKE_API yoke_array *yoke_array_add(yoke_array *a, yoke_array *b);
YOKE_API yoke_array *yoke_array_subtract(yoke_array *a, yoke_array *b);
YOKE_API yoke_array *yoke_array_multiply(yoke_array *a, yoke_array *b);
YOKE_API yoke_array *yoke_array_divide(yoke_array *a, yoke_array *b);
YOKE_API yoke_array *yoke_array_maximum(yoke_array *a, yoke_array *b); /* in a tie, `a` gets the gradient */

/* Reductions drop the axis, or with YOKE_ALL_AXES, all. Of equal maxima, the first counts. */
enum { YOKE_ALL_AXES = 1 << 14 };

YOKE_API yoke_array *yoke_array_sum(yoke_array *x, int axis);
YOKE_API yoke_array *yoke_array_mean(yoke_array *x, int axis);
YOKE_API yoke_array *yoke_array_max(yoke_array *x, int axis);
YOKE_API yoke_array *yoke_array_argmax(yoke_array *x, int axis);

YOKE_API yoke_array *yoke_array_reshape(yoke_array *x, const size_t *sizes, size_t axes);
YOKE_API yoke_array *yoke_array_swap_axes(yoke_array *x, int axis, int other);
YOKE_API yoke_array *yoke_array_slice(yoke_array *x, int axis, size_t first, size_t count);
YOKE_API yoke_array *yoke_array_concatenate(yoke_array *a, yoke_array *b, int axis);

/* The axes of `indices` take the place of that one. Indices are whole numbers from 0, along an axis of at
 * most 2^24, and evaluation fails for any other. */
YOKE_API yoke_array *yoke_array_take(yoke_array *x, yoke_array *indices, int axis);

/* [..., m, k] and [..., k, n] give [..., m, n]. The leading axes broadcast. */
YOKE_API yoke_array *yoke_array_matmul(yoke_array *a, yoke_array *b);

/* Quantises the present values of [rows, columns] for good: to nvfp4, mxfp4, mxfp8, or affine2 to affine8.
 * The second takes [..., columns] to [..., rows], with its input rounded to 8 bits or BF16 as in a model. */
YOKE_API const yoke_matrix *yoke_array_quantize(yoke_array *weights, const char *format);
YOKE_API yoke_array *yoke_array_linear(yoke_array *x, const yoke_matrix *matrix);

/* Along the last axis. The weight is [width], or NULL. */
YOKE_API yoke_array *yoke_array_softmax(yoke_array *x);
YOKE_API yoke_array *yoke_array_rms_norm(yoke_array *x, yoke_array *gain, float epsilon);
YOKE_API yoke_array *yoke_array_swiglu(yoke_array *gate, yoke_array *up); /* silu(gate) * up */

/* Logits [..., classes] and indices [...] give the losses [...]. */
YOKE_API yoke_array *yoke_array_cross_entropy(yoke_array *logits, yoke_array *targets);

/* The next three take arrays [sequences, tokens, heads, width].
 *
 * RoPE turns item i and item i + width / 2 by the token's position times base^(-2i / width). */
YOKE_API yoke_array *yoke_array_rope(yoke_array *x, float base);

/* Causal. Keys and values may have fewer heads. A token sees `window` tokens with itself, or all if that is
 * 0. */
YOKE_API yoke_array *yoke_array_attention(yoke_array *q, yoke_array *k, yoke_array *v, float scale,
                                          size_t window);

/* For each value head: S = S * decay; S += k (beta * (v - S'k))'; result = S'q. Queries and keys may have
 * fewer heads, and `decay` and `beta` are [sequences, tokens, value heads]. */
YOKE_API yoke_array *yoke_array_delta_rule(yoke_array *q, yoke_array *k, yoke_array *v, yoke_array *decay,
                                           yoke_array *beta);

/* Causal, and each channel apart: x [sequences, tokens, channels], filter [channels, taps], oldest tap first.
 */
YOKE_API yoke_array *yoke_array_convolve(yoke_array *x, yoke_array *filter);

/* Collectives. All of the group's ranks must set variables and ask for values alike, and the group must
 * outlast the evaluation. Gradients are those of the sum of all ranks' results. The second adds a first axis
 * of ranks. */
YOKE_API yoke_array *yoke_array_all_sum(yoke_array *x, yoke_group *group);
YOKE_API yoke_array *yoke_array_all_gather(yoke_array *x, yoke_group *group);

/* Records the gradients of the sum of the items of `result` with respect to `count` arrays. */
YOKE_API bool yoke_array_gradients(yoke_array *result, yoke_array *const *arrays, size_t count,
                                   yoke_array **gradients);

typedef struct yoke_optimizer_settings {
    size_t size;          /* set by yoke_optimizer_defaults */
    const char *method;   /* "sgd", "adamw", or "adam", the default */
    double learning_rate; /* 1e-3 */
    double weight_decay;  /* 0.01, for "adamw" */
    double largest_norm;  /* of all the gradients together; 0, the default, for no limit */
    /* The rate rises for `warmup` steps. Then it stays "constant", or falls to zero at `steps`: "linear" or
     * "cosine". */
    const char *schedule;
    size_t warmup, steps;
} yoke_optimizer_settings;

YOKE_API void yoke_optimizer_defaults(yoke_optimizer_settings *settings,
                                      size_t size); /* size is sizeof *settings */

/* It belongs to the variables' graph. Each gradient has its variable's shape. */
YOKE_API yoke_optimizer *yoke_optimizer_create(const yoke_optimizer_settings *settings,
                                               yoke_array *const *variables, yoke_array *const *gradients,
                                               size_t count);

/* Evaluates the gradients, and changes the variables. If a gradient is NaN or Inf, it fails and changes none.
 */
YOKE_API bool yoke_optimizer_step(yoke_optimizer *optimizer);

/* Safetensors files. The first writes F32, atomically. The second makes a variable of F32, F16 or BF16. */
YOKE_API bool yoke_array_save(const char *path, const char *const *names, yoke_array *const *arrays,
                              size_t count);
YOKE_API yoke_array *yoke_array_load(yoke_graph *graph, const char *path, const char *name);

#ifdef __cplusplus
}
#endif

#endif
