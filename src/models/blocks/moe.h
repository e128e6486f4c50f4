/* MoE: a mixture of experts, with its router. These functions take the scope of the mixture, "mlp". */
#pragma once

#include "models/blocks/mlp.h"

struct moe_block {
    size_t count, width;
    struct top_k choice;
    enum {
        SCORE_SOFTMAX,
        SCORE_SIGMOID,
        SCORE_SQRT_SOFTPLUS
    } scoring; /* the last two have a bias for choosing */
    struct activation activation;
    bool normalise; /* the picked scores are divided by their sum, plus `epsilon` */
    float epsilon, logit_scale, output_scale;
    const char *mlx_name; /* of the stacks' module in MLX */
    const char *bias_name;
};

/* Reads the sizes, and gives a softmax over one group for the family to change. The keys are the family's own
 * for the number of experts, and for their width and picks unless those are NULL. */
struct moe_block experts_configure(const struct scope *s, const char *count_key, const char *width_key,
                                   const char *picks_key);

/* Whether a layer has experts, by Qwen's mlp_only_layers and decoder_sparse_step. */
bool is_sparse_step(const struct scope *s, size_t layer);

struct routing {
    yoke_array *places, *weights; /* [tokens, picks] */
};

struct routing route(const struct scope *s, const struct moe_block *e, yoke_array *x);

/* Its two ends: the router's scores, and the weights of the experts that are picked. */
yoke_array *score_experts(const struct scope *s, const struct moe_block *e, yoke_array *x);
struct routing weigh_picks(const struct moe_block *e, yoke_array *scores, yoke_array *places);

/* [tokens, width] to [tokens, picks, width], and back. */
yoke_array *run_experts(const struct scope *s, const struct moe_block *e, struct routing routing,
                        yoke_array *x);
yoke_array *blend(struct routing routing, yoke_array *outputs);

/* Those three in a row. */
yoke_array *mixture(const struct scope *s, const struct moe_block *e, yoke_array *x);

/* Qwen's, in the scope of a layer: the mixture, plus a shared expert behind a gate. */
yoke_array *mixture_with_gated_shared(const struct scope *s, const struct moe_block *e,
                                      const struct mlp_block *shared, yoke_array *x);
