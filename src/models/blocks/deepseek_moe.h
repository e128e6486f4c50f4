/* What DeepSeek V3 brought, and GLM took over: dense layers first, then shared experts beside those that are
 * chosen within the best groups, and an MTP layer that is stored as one more layer. */
#pragma once

#include "models/blocks/moe.h"
#include "models/family.h"

struct deepseek_moe {
    struct moe_block experts;
    struct mlp_block dense, shared; /* the second's width may be 0 */
    size_t dense_layers;
};

/* `limit` is that of struct activation. */
struct deepseek_moe deepseek_moe_configure(const struct scope *s, const struct decoder *decoder, float limit);

/* For the MTP layer too, whose index is the number of layers. */
yoke_array *deepseek_moe(const struct scope *s, const struct deepseek_moe *m, size_t index, yoke_array *x);

typedef yoke_array *layer_function(const struct scope *s, void *self, size_t index, yoke_array *x);

/* A family's `predict`, around its layer. */
yoke_array *deepseek_mtp(const struct scope *s, void *self, layer_function *layer, yoke_array *state,
                         yoke_array *next);

/* From V4 on, there are no dense layers and no groups, and one shared expert is like the others. The second
 * takes the mixture's scope. */
struct moe_block deepseek_v4_experts(const struct scope *s);
yoke_array *with_shared_expert(const struct scope *s, const struct moe_block *e, struct routing routing,
                               yoke_array *x);

/* For a family's `renames`. */
#define NUMBERED_SHARED_EXPERT                                                                               \
    "shared_experts.w1.", "shared_experts.gate_proj.", "shared_experts.w2.", "shared_experts.down_proj.",    \
        "shared_experts.w3.", "shared_experts.up_proj."
