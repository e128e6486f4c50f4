/* Llama, Gemma, Muse and the other architectures without a file of their own, and the search among all. Where
 * a file lacks a key, llama.cpp's default holds. */
#include "base/json_fields.h"
#include "models/gguf/architecture.h"

static bool llama(const struct gguf_translation *t)
{
    return !gguf_integer(t, "expert_count") ||
           gguf_update(t->config, json_pack("{s:s}", "model_type", "mixtral"));
}

static bool mistral3(const struct gguf_translation *t)
{
    gguf_copy(t, t->rope,
              PAIRS("rope.scaling.yarn_log_multiplier", "mscale_all_dim", "attention.temperature_scale",
                    "llama_4_scaling_beta"));
    return gguf_update(t->rope, json_pack("{s:i}", "mscale", 1));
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
    return gguf_update(t->config, json_pack("{s:I, s:I, s:{s:O, s:o}}", "query_pre_attn_scalar",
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
    return gguf_update(t->rope, json_pack("{s:s, s:f}", "rope_type", "proportional", "partial_rotary_factor",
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
           gguf_update(
               t->config,
               json_pack("{s:I, s:I, s:b, s:b, s:b, s:{s:{s:O*, s:O*}}}", "hidden_size_per_layer_input",
                         gguf_integer(t, "embedding_length_per_layer_input"), "vocab_size_per_layer_input",
                         gguf_rows(table), "attention_k_eq_v", shares_projection, "enable_moe_block",
                         gguf_integer(t, "expert_count") > 0, "use_double_wide_mlp",
                         json_integer_value(of_last_layer(t, "feed_forward_length")) !=
                             gguf_integer(t, "feed_forward_length"),
                         "per_layer_config", "full", "head_dim", gguf_value(t, "attention.key_length"),
                         "num_key_value_heads", of_last_layer(t, "attention.head_count_kv")));
}

/* Older files do not say that its YaRN is not truncated. */
static bool gpt_oss(const struct gguf_translation *t)
{
    return json_member(t->rope, "truncate") || gguf_update(t->rope, json_pack("{s:b}", "truncate", false));
}

static bool minimax_m3(const struct gguf_translation *t)
{
    json_int_t width = gguf_integer(t, "expert_feed_forward_length");
    gguf_copy(t, t->config,
              PAIRS("attention.indexer.head_count", "index_n_heads", "attention.indexer.key_length",
                    "index_head_dim", "attention.indexer.top_k", "index_topk_blocks",
                    "attention.indexer.block_size", "index_block_size", "attention.indexer.local_blocks",
                    "index_local_blocks"));
    return gguf_update(
        t->config,
        json_pack("{s:I, s:I, s:I, s:o, s:o}", "intermediate_size", width, "dense_intermediate_size",
                  gguf_rows(gguf_tensor(t, "blk.0.ffn_up.weight")), "shared_intermediate_size",
                  gguf_rows(gguf_tensor(t, "blk.%lld.ffn_up_shexp.weight", gguf_layers(t) - 1)),
                  "layer_types", gguf_layers_with(t, "indexer.q_proj", "indexed_attention", "full_attention"),
                  "mlp_layer_types", gguf_layers_with(t, "ffn_up", "dense", "sparse")));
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
        gguf_update(t->config, json_pack("{s:O*, s:O*, s:i}", "qk_scale_factor", json_array_get(scales, 0),
                                         "layer_rope_theta", types ? thetas : NULL, "router_logit_scale", 1));
    json_decref(scales);
    json_decref(thetas);
    return ok;
}

// clang-format off
#define SANDWICH_NORMS "ffn_norm", "pre_feedforward_layernorm", "post_ffw_norm", "post_feedforward_layernorm"
#define MUSE_ATTENTION "attn_gate", "self_attn.gate_proj", "attn_q_norm", "", "attn_k_norm", ""

static const char *const PHI3_NAMES[] = {"attn_qkv", "self_attn.qkv_proj", "ffn_up", "mlp.gate_up_proj", NULL};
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
static const char *const MINIMAX_M3_NAMES[] = {
    "indexer.q_proj", "self_attn.index_q_proj", "indexer.k_proj", "self_attn.index_k_proj",
    "indexer.q_norm", "self_attn.index_q_norm", "indexer.k_norm", "self_attn.index_k_norm", NULL};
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
    {"gemma3", "gemma3_text", gemma3, GEMMA3_NAMES, .unshifted_norm = ""},
    {"gemma4", "gemma4_text", gemma4, .names = GEMMA4_NAMES},
    {"gpt-oss", "gpt_oss", gpt_oss, .names = GPT_OSS_NAMES},
    {"minimax-m2", "minimax_m2", .names = MINIMAX_NAMES},
    {"minimax-m3", "minimax_m3_vl_text", minimax_m3, MINIMAX_M3_NAMES, .unshifted_norm = ""},
    {"muse-spark", "muse_spark_text", muse, SPARK_NAMES, .interleaves = true},
    {"muse-glimmer", "muse_glimmer_text", muse, GLIMMER_NAMES, true, .unshifted_norm = "output_norm"},
    {0},
};

const struct gguf_architecture *gguf_architecture_named(const char *path, const char *name)
{
    const struct gguf_architecture *const lists[] = {ARCHITECTURES, QWEN_ARCHITECTURES,
                                                     DEEPSEEK_ARCHITECTURES};
    for (size_t i = 0; name && i < COUNT_OF(lists); i++)
        for (const struct gguf_architecture *known = lists[i]; known->name; known++)
            if (strcmp(name, known->name) == 0)
                return known;
    error_set("%s: the architecture %.80s is not supported in GGUF; these are:", path,
              name ? name : "(none)");
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct gguf_architecture *known = lists[i]; known->name; known++)
            error_set("%s %s", error_message(), known->name);
    return NULL;
}
