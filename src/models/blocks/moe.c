#include "models/blocks/moe.h"

#include <stdio.h>

enum { MOST_EXPERTS = 1 << 16 };

struct moe_block experts_configure(const struct scope *s, const char *count_key, const char *width_key,
                                   const char *picks_key)
{
    const char *key = count_key;
    picks_key = picks_key ? picks_key : "num_experts_per_tok";
    static const char *const aliases[] = {"n_routed_experts", "num_local_experts", "num_experts"};
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (config_has(s, aliases[i])) {
            key = aliases[i];
            break;
        }
    struct moe_block e = {.logit_scale = 1,
                          .output_scale = 1,
                          .mlx_name = "switch_mlp",
                          .bias_name = "gate.e_score_correction_bias"};
    e.count = config_size(s, key, REQUIRED);
    e.width = config_size(s, width_key ? width_key : "moe_intermediate_size", REQUIRED);
    e.choice = (struct top_k){config_size(s, picks_key, REQUIRED), 1, 1};
    config_require(s, e.count <= MOST_EXPERTS, "%s is %zu, but the limit is %d", key, e.count, MOST_EXPERTS);
    config_require(s, e.choice.count <= e.count, "%s (%zu) is more than %s (%zu)", picks_key, e.choice.count,
                   key, e.count);
    return e;
}

bool is_sparse_step(const struct scope *s, size_t layer)
{
    return !config_place(s, "mlp_only_layers", layer) &&
           (layer + 1) % config_size(s, "decoder_sparse_step", 1) == 0;
}

yoke_array *score_experts(const struct scope *s, const struct moe_block *e, yoke_array *x)
{
    yoke_array *logits = yoke_scale(linear_exact(s, "gate", x, e->count), e->logit_scale);
    if (e->scoring == SCORE_SQRT_SOFTPLUS)
        return yoke_apply(OP_SQRT, yoke_apply(OP_SOFTPLUS, logits));
    return e->scoring == SCORE_SIGMOID ? yoke_apply(OP_SIGMOID, logits) : yoke_softmax(logits);
}

struct routing weigh_picks(const struct moe_block *e, yoke_array *scores, yoke_array *places)
{
    yoke_array *weights = yoke_take(scores, places);
    if (e->normalise)
        weights = yoke_divide(weights, yoke_shift(yoke_sum(weights, 1), e->epsilon));
    return (struct routing){places, yoke_scale(weights, e->output_scale)};
}

struct routing route(const struct scope *s, const struct moe_block *e, yoke_array *x)
{
    yoke_array *scores = score_experts(s, e, x), *merits = scores;
    if (e->scoring != SCORE_SOFTMAX)
        merits = yoke_add(scores, parameter(s, e->bias_name, SHAPE(e->count), 0));
    return weigh_picks(e, scores, yoke_choose(merits, e->choice));
}

enum projection { GATE, UP, DOWN };

/* Publishers store a stack for each projection, one with the gate's rows and then the up's, or each expert
 * apart. */
static yoke_array *project(const struct scope *s, const struct moe_block *e, enum projection projection,
                           yoke_array *x, yoke_array *places, size_t width)
{
    static const char *const names[] = {"gate_proj", "up_proj", "down_proj"}, *const numbered[] = {"w1", "w3",
                                                                                                   "w2"};
    char mlx[LONGEST_PATH], stacked[LONGEST_PATH], apart[LONGEST_PATH];
    snprintf(mlx, sizeof mlx, "%s.%s", e->mlx_name, names[projection]);
    snprintf(stacked, sizeof stacked, "experts.%s", names[projection]);
    snprintf(apart, sizeof apart, "experts.*.%s", (has(s, "experts.0.w1") ? numbered : names)[projection]);
    struct weight wanted = {.name = has(s, mlx)       ? mlx
                                    : has(s, stacked) ? stacked
                                                      : apart,
                            .stack = e->count,
                            .rows = width,
                            .mlx_name = mlx};
    if (projection != DOWN && has(s, "experts.gate_up_proj")) {
        wanted.name = "experts.gate_up_proj";
        wanted.stored_rows = 2 * width;
        wanted.first_row = projection == UP ? width : 0;
    }
    return apply_weight(s, wanted, x, places);
}

yoke_array *run_experts(const struct scope *s, const struct moe_block *e, struct routing routing,
                        yoke_array *x)
{
    yoke_array *gate = project(s, e, GATE, x, routing.places, e->width);
    yoke_array *up = project(s, e, UP, x, routing.places, e->width);
    return project(s, e, DOWN, activate(&e->activation, gate, up), routing.places, width_of(x));
}

yoke_array *blend(struct routing routing, yoke_array *outputs)
{
    yoke_array *weights = yoke_reshape(routing.weights, SHAPE(DIM_TOKENS, width_of(routing.weights), 1));
    return yoke_flatten(yoke_sum(yoke_multiply(outputs, weights), 2));
}

yoke_array *mixture(const struct scope *s, const struct moe_block *e, yoke_array *x)
{
    struct routing routing = route(s, e, x);
    return blend(routing, run_experts(s, e, routing, x));
}

yoke_array *mixture_with_gated_shared(const struct scope *s, const struct moe_block *e,
                                      const struct mlp_block *shared, yoke_array *x)
{
    struct scope mlp = enter(s, "mlp");
    yoke_array *gate = yoke_apply(OP_SIGMOID, linear_exact(&mlp, "shared_expert_gate", x, 1));
    yoke_array *y = yoke_multiply(gated_mlp(&mlp, "shared_expert", shared, x), gate);
    return yoke_add(mixture(&mlp, e, x), y);
}
