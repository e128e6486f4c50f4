/* DeepSeek V3 and Kimi K2: MLA, and experts chosen within the best groups. */
#include <stdio.h>

#include "models/blocks/decoder.h"
#include "models/blocks/mla.h"
#include "models/blocks/moe.h"

struct deepseek_v3 {
    struct decoder decoder;
    struct mla_block attention;
    struct moe_block experts;
    size_t dense_layers, mlp_width, shared_experts;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "max_position_embeddings": 4096, "q_lora_rank": 1536,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8});
// clang-format on

static struct moe_block configure_experts(const struct scope *s)
{
    struct moe_block e = experts_configure(s, "n_routed_experts");
    e.sigmoid = true;
    e.normalise = config_flag(s, "norm_topk_prob", true);
    e.epsilon = 1e-20f;
    e.output_scale = (float)config_positive(s, "routed_scaling_factor", 2.5);
    size_t groups = e.choice.groups = config_size(s, "n_group", 8);
    size_t kept = e.choice.kept_groups = config_size(s, "topk_group", 4);
    config_require(s, e.count % groups == 0 && kept <= groups && e.choice.count <= e.count / groups * kept,
                   "%zu of %zu experts cannot come from topk_group %zu of n_group %zu", e.choice.count,
                   e.count, kept, groups);
    config_word(s, "scoring_func", "sigmoid");
    config_word(s, "topk_method", "noaux_tc");
    config_require(s, config_size(s, "moe_layer_freq", 1) == 1,
                   "a moe_layer_freq other than 1 is not supported");
    return e;
}

static void configure(struct scope *s, void *self)
{
    struct deepseek_v3 *m = self;
    m->decoder = decoder_configure(s);
    m->attention = mla_configure(s, &m->decoder);
    m->experts = configure_experts(s);
    m->dense_layers = config_count(s, "first_k_dense_replace", 3);
    m->mlp_width = config_size(s, "intermediate_size", REQUIRED);
    m->shared_experts = config_count(s, "n_shared_experts", 1);

    char prediction_layer[LONGEST_PATH];
    snprintf(prediction_layer, sizeof prediction_layer, "layers.%zu.*", m->decoder.layers);
    if (config_count(s, "num_nextn_predict_layers", 1))
        checkpoint_skip(s->checkpoint, prediction_layer);
}

static yoke_array *layer(const struct scope *s, const void *self, size_t index, yoke_array *x)
{
    const struct deepseek_v3 *m = self;
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    x = yoke_add(x, mla(s, "self_attn", &m->attention, h));
    h = rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon);
    if (index < m->dense_layers)
        return yoke_add(x, gated_mlp(s, "mlp", h, m->mlp_width, false));
    struct scope mlp = enter(s, "mlp");
    yoke_array *y = mixture(&mlp, &m->experts, h);
    if (m->shared_experts)
        y = yoke_add(y, gated_mlp(&mlp, "shared_experts", h, m->shared_experts * m->experts.width, false));
    return yoke_add(x, y);
}

/* It is stored as one more layer, with copies of the embedding and the head. */
static yoke_array *predict(const struct scope *s, const void *self, yoke_array *state, yoke_array *next)
{
    const struct deepseek_v3 *m = self;
    struct scope last = enter_layer(s, m->decoder.layers);
    next = rms_norm(&last, "enorm", next, m->decoder.epsilon);
    state = rms_norm(&last, "hnorm", state, m->decoder.epsilon);
    yoke_array *x = linear(&last, "eh_proj", yoke_join(next, state), m->decoder.hidden);
    return rms_norm(&last, "shared_head.norm", layer(&last, m, m->dense_layers, x), m->decoder.epsilon);
}

/* Kimi K2 is of this family, and its first configs lack the end of its turns. */
const struct family DEEPSEEK_V3 = {sizeof(struct deepseek_v3),
                                   DEFAULTS,
                                   configure,
                                   decoder_embed,
                                   layer,
                                   decoder_head,
                                   "<|im_end|>",
                                   predict};
