/* What is particular to each architecture. Where a file lacks a key, llama.cpp's default holds. */
#include "base/json_fields.h"
#include "models/gguf/architecture.h"

static bool update(json_t *object, json_t *members)
{
    return json_object_update_new(object, members) == 0 || failure("out of memory");
}

static bool llama(const struct gguf_translation *t)
{
    return !gguf_integer(t, "expert_count") || update(t->config, json_pack("{s:s}", "model_type", "mixtral"));
}

static bool mistral3(const struct gguf_translation *t)
{
    gguf_copy(t, t->rope,
              PAIRS("rope.scaling.yarn_log_multiplier", "mscale_all_dim", "attention.temperature_scale",
                    "llama_4_scaling_beta"));
    return update(t->rope, json_pack("{s:i}", "mscale", 1));
}

static bool qwen3_moe(const struct gguf_translation *t)
{
    return update(t->config, json_pack("{s:b}", "norm_topk_prob", true));
}

static bool qwen3_next(const struct gguf_translation *t)
{
    json_int_t heads = gguf_integer(t, "ssm.time_step_rank");
    gguf_copy(t, t->config,
              PAIRS("ssm.conv_kernel", "linear_conv_kernel_dim", "ssm.state_size", "linear_key_head_dim",
                    "ssm.group_count", "linear_num_key_heads", "ssm.time_step_rank", "linear_num_value_heads",
                    "full_attention_interval", "full_attention_interval"));
    return qwen3_moe(t) &&
           update(t->config, json_pack("{s:I, s:o*}", "linear_value_head_dim",
                                       heads ? gguf_integer(t, "ssm.inner_size") / heads : 0, "layer_types",
                                       gguf_layer_words(t, "attention.recurrent_layers", "linear_attention",
                                                        "full_attention")));
}

/* The converter moves value heads, also in the columns of a matrix. A head may be half a superblock, so that
 * cannot be undone. */
static bool qwen3_5(const struct gguf_translation *t)
{
    return qwen3_next(t) && update(t->config, json_pack("{s:b}", "linear_value_heads_tiled", true));
}

/* The 27B model alone scales its queries by another width than head_dim. */
static bool gemma3(const struct gguf_translation *t)
{
    json_int_t heads = (json_int_t)larger(gguf_integer(t, "attention.head_count"), 1);
    json_t *sliding = json_pack("{s:i}", "rope_theta", 10000);
    gguf_copy(t, sliding, PAIRS("rope.freq_base_swa", "rope_theta"));
    json_int_t period = !gguf_integer(t, "attention.sliding_window")
                            ? 1
                            : gguf_integer(t, "attention.sliding_window_pattern");
    return update(t->config, json_pack("{s:I, s:I, s:{s:O, s:o}}", "query_pre_attn_scalar",
                                       gguf_layers(t) == 62 ? gguf_integer(t, "embedding_length") / heads
                                                            : gguf_integer(t, "attention.key_length"),
                                       "sliding_window_pattern", period ? period : 6, "rope_parameters",
                                       "full_attention", t->rope, "sliding_attention", sliding));
}

/* Pairs that do not turn have a huge divisor. */
static bool gemma4_rope(const struct gguf_translation *t)
{
    const json_t *divisors = json_member(t->rope, "long_factor");
    size_t turning = 0, pairs = larger(json_array_size(divisors), 1);
    while (json_number_value(json_array_get(divisors, turning)) == 1)
        turning++;
    json_clear(t->rope);
    gguf_copy(t, t->rope, PAIRS("rope.freq_base", "rope_theta"));
    return update(t->rope, json_pack("{s:s, s:f}", "rope_type", "proportional", "partial_rotary_factor",
                                     ((double)turning + 0.5) / (double)pairs));
}

/* Its lists have a value for each layer, of which the first slides and the last does not. */
static json_t *of_last_layer(const struct gguf_translation *t, const char *key)
{
    json_t *value = gguf_value(t, key);
    return json_is_array(value) ? json_array_get(value, json_array_size(value) - 1) : value;
}

static bool gemma4(const struct gguf_translation *t)
{
    const struct tensor *table = gguf_tensor(t, "per_layer_token_embd.weight");
    bool shares_projection = false;
    for (size_t layer = 0; layer < smaller(gguf_layers(t), t->tensors->count); layer++)
        shares_projection |=
            gguf_tensor(t, "blk.%zu.attn_k.weight", layer) && !gguf_tensor(t, "blk.%zu.attn_v.weight", layer);
    gguf_copy(t, t->config,
              PAIRS("attention.key_length_swa", "head_dim", "attention.shared_kv_layers",
                    "num_kv_shared_layers", "expert_used_count", "top_k_experts"));
    return gemma4_rope(t) && gemma3(t) &&
           update(t->config,
                  json_pack("{s:I, s:I, s:b, s:b, s:b, s:{s:{s:O*, s:O*}}}", "hidden_size_per_layer_input",
                            gguf_integer(t, "embedding_length_per_layer_input"), "vocab_size_per_layer_input",
                            (json_int_t)(table ? shape_back(&table->shape, 2) : 1), "attention_k_eq_v",
                            shares_projection, "enable_moe_block", gguf_integer(t, "expert_count") > 0,
                            "use_double_wide_mlp",
                            json_integer_value(of_last_layer(t, "feed_forward_length")) !=
                                gguf_integer(t, "feed_forward_length"),
                            "per_layer_config", "full", "head_dim", gguf_value(t, "attention.key_length"),
                            "num_key_value_heads", of_last_layer(t, "attention.head_count_kv")));
}

/* Older files do not say that its YaRN is not truncated. */
static bool gpt_oss(const struct gguf_translation *t)
{
    return json_member(t->rope, "truncate") || update(t->rope, json_pack("{s:b}", "truncate", false));
}

static bool deepseek_experts(const struct gguf_translation *t)
{
    enum { SIGMOID = 2 };
    bool ok =
        update(t->config, json_pack("{s:I, s:I, s:b, s:i, s:i, s:f, s:s}", "first_k_dense_replace",
                                    gguf_integer(t, "leading_dense_block_count"), "n_shared_experts",
                                    gguf_integer(t, "expert_shared_count"), "norm_topk_prob",
                                    json_is_true(gguf_value(t, "expert_weights_norm")), "n_group", 1,
                                    "topk_group", 1, "routed_scaling_factor", 1.0, "scoring_func",
                                    gguf_integer(t, "expert_gating_func") == SIGMOID ||
                                            gguf_tensor(t, "blk.%lld.exp_probs_b.bias", gguf_layers(t) - 1)
                                        ? "sigmoid"
                                        : "softmax"));
    gguf_copy(t, t->config,
              PAIRS("expert_group_count", "n_group", "expert_group_used_count", "topk_group",
                    "expert_weights_scale", "routed_scaling_factor"));
    return ok;
}

static bool glm4_moe(const struct gguf_translation *t)
{
    return deepseek_experts(t) &&
           update(t->config, json_pack("{s:b}", "use_qk_norm", !!gguf_tensor(t, "blk.0.attn_q_norm.weight")));
}

/* Newer files describe the latent as one KV head, and have the real widths under other keys. */
static bool deepseek(const struct gguf_translation *t)
{
    bool newer = gguf_integer(t, "attention.key_length_mla");
    json_int_t rope = gguf_integer(t, "rope.dimension_count"),
               rank = gguf_integer(t, "attention.q_lora_rank");
    json_int_t key = gguf_integer(t, newer ? "attention.key_length_mla" : "attention.key_length");
    double all_dim = 10 * json_number_value(gguf_value(t, "rope.scaling.yarn_log_multiplier"));
    json_object_del(t->rope, "partial_rotary_factor");
    gguf_copy(t, t->config,
              PAIRS("attention.kv_lora_rank", "kv_lora_rank",
                    newer ? "attention.value_length_mla" : "attention.value_length", "v_head_dim",
                    "attention.indexer.head_count", "index_n_heads", "attention.indexer.key_length",
                    "index_head_dim", "attention.indexer.top_k", "index_topk"));
    return deepseek_experts(t) &&
           update(t->rope, json_pack("{s:f, s:f}", "mscale", all_dim, "mscale_all_dim", all_dim)) &&
           update(t->config,
                  json_pack("{s:I, s:I, s:o, s:o*}", "qk_rope_head_dim", rope, "qk_nope_head_dim", key - rope,
                            "q_lora_rank", rank ? json_integer(rank) : json_null(), "indexer_types",
                            gguf_layer_words(t, "attention.indexer.types", "full", "shared")));
}

/* The queries' scale is in a norm that the converter makes up, and the router has the output's multiplier in
 * it. */
static bool muse(const struct gguf_translation *t)
{
    const struct tensor *norm = gguf_tensor(t, "blk.0.attn_q_norm.weight");
    json_t *scales = norm ? gguf_numbers(t, norm) : NULL, *thetas = json_new_array();
    const json_t *types = json_member(t->config, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++)
        json_array_append_new(
            thetas, json_integer(strcmp(json_string_value(json_array_get(types, i)), "full_attention") != 0));
    gguf_copy(t, t->config,
              PAIRS("logit_scale", "output_multiplier", "post_norm_epsilon", "post_norm_eps",
                    "expert_latent_length", "moe_hidden_size", "moe_latent_size", "moe_hidden_size"));
    bool ok =
        (scales || !norm) &&
        update(t->config, json_pack("{s:O*, s:O*, s:i}", "qk_scale_factor", json_array_get(scales, 0),
                                    "layer_rope_theta", types ? thetas : NULL, "router_logit_scale", 1));
    json_decref(scales);
    json_decref(thetas);
    return ok;
}

// clang-format off
#define SANDWICH_NORMS "ffn_norm", "pre_feedforward_layernorm", "post_ffw_norm", "post_feedforward_layernorm"
#define MUSE_ATTENTION "attn_gate", "self_attn.gate_proj", "attn_q_norm", "", "attn_k_norm", ""

static const char *const PHI3_NAMES[] = {"attn_qkv", "self_attn.qkv_proj", "ffn_up", "mlp.gate_up_proj", NULL};
static const char *const QWEN_NAMES[] = {
    "attn_qkv", "linear_attn.in_proj_qkv", "attn_gate", "linear_attn.in_proj_z", "ssm_in", "linear_attn.in_proj_qkvz",
    "ssm_alpha", "linear_attn.in_proj_a", "ssm_beta", "linear_attn.in_proj_b", "ssm_ba", "linear_attn.in_proj_ba",
    "ssm_a", "linear_attn.A_log", "ssm_dt.bias", "linear_attn.dt_bias", "ssm_conv1d", "linear_attn.conv1d",
    "ssm_norm", "linear_attn.norm", "ssm_out", "linear_attn.out_proj", "ffn_gate_inp_shexp", "mlp.shared_expert_gate",
    "ffn_gate_shexp", "mlp.shared_expert.gate_proj", "ffn_up_shexp", "mlp.shared_expert.up_proj",
    "ffn_down_shexp", "mlp.shared_expert.down_proj", "nextn.eh_proj", "^mtp.fc",
    "nextn.enorm", "^mtp.pre_fc_norm_embedding", "nextn.hnorm", "^mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm", "^mtp.norm", NULL};
static const char *const GEMMA3_NAMES[] = {SANDWICH_NORMS, NULL};
static const char *const GEMMA4_NAMES[] = {
    SANDWICH_NORMS, "ffn_gate_inp.scale", "router.scale", "ffn_gate_inp", "router.proj",
    "ffn_down_exps.scale", "router.per_expert_scale", "ffn_down_exps", "experts.down_proj",
    "ffn_gate_exps", "experts.gate_proj", "ffn_up_exps", "experts.up_proj",
    "ffn_gate_up_exps", "experts.gate_up_proj", "pre_ffw_norm_2", "pre_feedforward_layernorm_2",
    "post_ffw_norm_1", "post_feedforward_layernorm_1", "post_ffw_norm_2", "post_feedforward_layernorm_2",
    "layer_output_scale.weight", "layer_scalar", "inp_gate", "per_layer_input_gate", "proj", "per_layer_projection",
    "post_norm", "post_per_layer_input_norm", "per_layer_token_embd", "embed_tokens_per_layer",
    "per_layer_model_proj", "per_layer_model_projection", "per_layer_proj_norm", "per_layer_projection_norm", NULL};
static const char *const GPT_OSS_NAMES[] = {"ffn_gate_inp", "mlp.router", "attn_sinks.weight", "self_attn.sinks", NULL};
static const char *const MINIMAX_NAMES[] = {"exp_probs_b.bias", "mlp.e_score_correction_bias", NULL};
static const char *const GLIMMER_NAMES[] = {SANDWICH_NORMS, MUSE_ATTENTION, NULL};
static const char *const SPARK_NAMES[] = {
    SANDWICH_NORMS, MUSE_ATTENTION, "attn_resid_alpha.weight", "add_attn_alpha", "attn_resid_beta.weight", "add_attn_beta",
    "ffn_resid_alpha.weight", "add_ffn_alpha", "ffn_resid_beta.weight", "add_ffn_beta",
    "ffn_latent_down", "mlp.pre_expert_proj", "ffn_latent_up", "mlp.post_expert_proj",
    "ffn_pre_exp_norm", "mlp.pre_expert_norm", "ffn_post_exp_norm", "mlp.experts.post_expert_norm", NULL};
// clang-format on

static const struct gguf_architecture ARCHITECTURES[] = {
    {"llama", "llama", llama, .interleaves = true},
    {"mistral3", "ministral3", mistral3, .interleaves = true},
    {"phi3", "phi3", .names = PHI3_NAMES},
    {"qwen2", .model_type = "qwen2"},
    {"qwen3", .model_type = "qwen3"},
    {"qwen3moe", "qwen3_moe", .configure = qwen3_moe},
    {"qwen3next", "qwen3_next", qwen3_next, QWEN_NAMES, .unshifted_norm = "ssm_norm"},
    {"qwen35", "qwen3_5_text", qwen3_5, QWEN_NAMES, .unshifted_norm = "ssm_norm"},
    {"qwen35moe", "qwen3_5_moe_text", qwen3_5, QWEN_NAMES, .unshifted_norm = "ssm_norm"},
    {"gemma3", "gemma3_text", gemma3, GEMMA3_NAMES, .unshifted_norm = ""},
    {"gemma4", "gemma4_text", gemma4, .names = GEMMA4_NAMES},
    {"gpt-oss", "gpt_oss", gpt_oss, .names = GPT_OSS_NAMES},
    {"minimax-m2", "minimax_m2", .names = MINIMAX_NAMES},
    {"glm4moe", "glm4_moe", .configure = glm4_moe},
    {"deepseek2", "deepseek_v3", .configure = deepseek},
    {"deepseek32", "deepseek_v32", .configure = deepseek},
    {"glm-dsa", "glm_moe_dsa", .configure = deepseek},
    {"muse-spark", "muse_spark_text", muse, SPARK_NAMES, .interleaves = true},
    {"muse-glimmer", "muse_glimmer_text", muse, GLIMMER_NAMES, true, "output_norm"},
};

const struct gguf_architecture *gguf_architecture_named(const char *path, const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(ARCHITECTURES); i++)
        if (strcmp(name, ARCHITECTURES[i].name) == 0)
            return &ARCHITECTURES[i];
    error_set("%s: the architecture %.80s is not supported in GGUF; these are:", path,
              name ? name : "(none)");
    for (size_t i = 0; i < COUNT_OF(ARCHITECTURES); i++)
        error_set("%s %s", error_message(), ARCHITECTURES[i].name);
    return NULL;
}
