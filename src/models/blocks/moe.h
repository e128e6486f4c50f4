/* MoE: a mixture of experts, with its router. These functions take the scope of the mixture, "mlp". */
#pragma once

#include "models/config.h"

struct moe_block {
    size_t count, width;
    struct top_k choice;
    bool sigmoid;   /* scores are sigmoids with a bias for choosing, and not a softmax */
    bool normalise; /* the picked scores are divided by their sum, plus `epsilon` */
    float epsilon, logit_scale, output_scale;
    const char *mlx_name; /* of the stacks' module in MLX */
};

/* Reads the sizes, and gives a softmax over one group for the family to change. `key` is the family's
 * own name for the number of experts. */
struct moe_block experts_configure(const struct scope *s, const char *key);

/* A matrix that steers, and is too sensitive to quantise. */
yoke_array *router(const struct scope *s, const char *name, yoke_array *x, size_t width);

struct routing {
    yoke_array *places, *weights; /* [tokens, picks] */
};

struct routing route(const struct scope *s, const struct moe_block *e, yoke_array *x);

/* [tokens, width] to [tokens, picks, width], and back. */
yoke_array *run_experts(const struct scope *s, const struct moe_block *e, struct routing routing,
                        yoke_array *x);
yoke_array *blend(struct routing routing, yoke_array *outputs);

/* Those three in a row. */
yoke_array *mixture(const struct scope *s, const struct moe_block *e, yoke_array *x);
