#include "models/blocks/deepseek_moe.h"

static struct moe_block configure_experts(const struct scope *s)
{
    struct moe_block e = experts_configure(s, "n_routed_experts", NULL, NULL);
    e.scoring = SCORE_SIGMOID;
    e.normalise = config_flag(s, "norm_topk_prob", true);
    e.epsilon = 1e-20f;
    e.output_scale = (float)config_positive(s, "routed_scaling_factor", 2.5);
    size_t groups = e.choice.groups = config_size(s, "n_group", 1);
    size_t kept = e.choice.kept_groups = config_size(s, "topk_group", 1);
    config_require(s, e.count % groups == 0 && kept <= groups && e.choice.count <= e.count / groups * kept,
                   "%zu of %zu experts cannot come from topk_group %zu of n_group %zu", e.choice.count,
                   e.count, kept, groups);
    config_word(s, "scoring_func", "sigmoid");
    config_word(s, "topk_method", "noaux_tc");
    config_require(s, config_size(s, "moe_layer_freq", 1) == 1,
                   "a moe_layer_freq other than 1 is not supported");
    return e;
}

struct deepseek_moe deepseek_moe_configure(const struct scope *s, const struct decoder *decoder, float limit)
{
    struct deepseek_moe m = {.experts = configure_experts(s)};
    m.dense_layers = config_count(s, "first_k_dense_replace", 3);
    m.dense.width = config_size(s, "intermediate_size", REQUIRED);
    m.shared.width = config_count(s, "n_shared_experts", 1) * m.experts.width;
    m.experts.activation.limit = m.dense.activation.limit = m.shared.activation.limit = limit;
    struct scope mtp = enter_layer(s, decoder->layers);
    if (config_count(s, "num_nextn_predict_layers", 1))
        skip(&mtp, "*");
    return m;
}

yoke_array *deepseek_moe(const struct scope *s, const struct deepseek_moe *m, size_t index, yoke_array *x)
{
    if (index < s->layers &&
        config_layer_word(s, "mlp_layer_types", index, "sparse|dense", index < m->dense_layers))
        return gated_mlp(s, "mlp", &m->dense, x);
    struct scope mlp = enter(s, "mlp");
    yoke_array *y = mixture(&mlp, &m->experts, x);
    return m->shared.width ? yoke_add(y, gated_mlp(&mlp, "shared_experts", &m->shared, x)) : y;
}

/* The layer also holds copies of the embedding and the head. */
yoke_array *deepseek_mtp(const struct scope *s, void *self, layer_function *layer, yoke_array *state,
                         yoke_array *next)
{
    const struct decoder *decoder = self;
    struct scope last = enter_layer(s, decoder->layers);
    next = rms_norm(&last, "enorm", next, decoder->epsilon);
    state = rms_norm(&last, "hnorm", state, decoder->epsilon);
    yoke_array *x = linear(&last, "eh_proj", yoke_join(next, state), decoder->hidden);
    return rms_norm(&last, "shared_head.norm", layer(&last, self, decoder->layers, x), decoder->epsilon);
}

struct moe_block deepseek_v4_experts(const struct scope *s)
{
    struct moe_block e = experts_configure(s, "n_routed_experts", NULL, NULL);
    e.scoring = config_word(s, "scoring_func", "sqrtsoftplus|sigmoid") ? SCORE_SIGMOID : SCORE_SQRT_SOFTPLUS;
    e.normalise = true;
    e.epsilon = 1e-20f;
    e.output_scale = (float)config_positive(s, "routed_scaling_factor", 1.5);
    e.activation.limit = (float)config_positive(s, "swiglu_limit", 10);
    return e;
}

yoke_array *with_shared_expert(const struct scope *s, const struct moe_block *e, struct routing routing,
                               yoke_array *x)
{
    yoke_array *y = blend(routing, run_experts(s, e, routing, x));
    return yoke_add(
        y, gated_mlp(s, "shared_experts", &(struct mlp_block){e->width, .activation = e->activation}, x));
}
