/* Qwen's architectures. */
#include "base/json_fields.h"
#include "models/gguf/architecture.h"

static bool qwen3_moe(const struct gguf_translation *t)
{
    return gguf_update(t->config, json_pack("{s:b}", "norm_topk_prob", true));
}

static bool qwen3_next(const struct gguf_translation *t)
{
    json_int_t heads = gguf_integer(t, "ssm.time_step_rank");
    gguf_copy(t, t->config,
              PAIRS("ssm.conv_kernel", "linear_conv_kernel_dim", "ssm.state_size", "linear_key_head_dim",
                    "ssm.group_count", "linear_num_key_heads", "ssm.time_step_rank", "linear_num_value_heads",
                    "full_attention_interval", "full_attention_interval"));
    return qwen3_moe(t) &&
           gguf_update(t->config,
                       json_pack("{s:I, s:o*}", "linear_value_head_dim",
                                 heads ? gguf_integer(t, "ssm.inner_size") / heads : 0, "layer_types",
                                 gguf_layer_words(t, "attention.recurrent_layers", "linear_attention",
                                                  "full_attention")));
}

/* The converter moves value heads, also in the columns of a matrix. A head may be half a superblock, so that
 * cannot be undone. */
static bool qwen3_5(const struct gguf_translation *t)
{
    return qwen3_next(t) && gguf_update(t->config, json_pack("{s:b}", "linear_value_heads_tiled", true)) &&
           gguf_update(t->rope,
                       json_pack("{s:O*}", "mrope_section", gguf_value(t, "rope.dimension_sections")));
}

/* The file has its one n-gram table's constants, and not the seed that they came from. */
static bool qwen4_exp(const struct gguf_translation *t)
{
    const json_t *ratios = gguf_value(t, "attention.compress_ratios");
    json_int_t ratio = 0,
               width = gguf_columns(gguf_tensor(t, "blk.%lld.ple_key.weight", gguf_integer(t, "ple.layers")));
    for (size_t i = 0; i < json_array_size(ratios) && !ratio; i++)
        ratio = json_integer_value(json_array_get(ratios, i));
    gguf_copy(t, t->config,
              PAIRS("hyper_connection.count", "hc_count", "hyper_connection.low_rank", "hc_lowrank",
                    "attention.indexer.head_count", "indexer_n_heads", "attention.indexer.key_length",
                    "indexer_head_dim", "attention.indexer.top_k", "indexer_budget", "ple.ngram_size",
                    "ngram_size", "ple.heads_per_ngram", "heads_per_ngram", "ple.conv_kernel",
                    "ple_conv_kernel_size", "ple.eos_token_id", "eos_token_id", "ple.head_vocab_sizes",
                    "ngram_vocab_size_base"));
    if (json_array_size(gguf_value(t, "ple.layers")) > 1)
        return failure("%s has several n-gram layers, but the format holds only one table",
                       t->metadata->path);
    return qwen3_5(t) &&
           gguf_update(t->config,
                       json_pack("{s:s, s:I, s:o}", "output_gate_type", "sigmoid", "indexer_compress_ratio",
                                 ratio, "layer_types",
                                 gguf_layers_with(t, "ssm_out", "linear_attention", "full_attention"))) &&
           (!gguf_value(t, "ple.layers") ||
            gguf_update(t->config, json_pack("{s:[I], s:I, s:I, s:O*}", "ple_layer_ids",
                                             gguf_integer(t, "ple.layers") + 1, "ple_embed_dim", width,
                                             "make_ngram_vocab_size_divisible_by",
                                             gguf_rows(gguf_tensor(t, "per_layer_token_embd.weight")),
                                             "ngram_multipliers", gguf_value(t, "ple.layer_multipliers"))));
}

// clang-format off
#define DELTA_NET_NAMES                                                                                      \
    "attn_qkv", "linear_attn.in_proj_qkv", "attn_gate", "linear_attn.in_proj_z", "ssm_in", "linear_attn.in_proj_qkvz", \
    "ssm_alpha", "linear_attn.in_proj_a", "ssm_beta", "linear_attn.in_proj_b", "ssm_ba", "linear_attn.in_proj_ba", \
    "ssm_a", "linear_attn.A_log", "ssm_dt.bias", "linear_attn.dt_bias", "ssm_conv1d", "linear_attn.conv1d", \
    "ssm_norm", "linear_attn.norm", "ssm_out", "linear_attn.out_proj"
#define SHARED_EXPERT_NAMES                                                                                  \
    "ffn_gate_inp_shexp", "mlp.shared_expert_gate", "ffn_gate_shexp", "mlp.shared_expert.gate_proj",         \
    "ffn_up_shexp", "mlp.shared_expert.up_proj", "ffn_down_shexp", "mlp.shared_expert.down_proj"
#define MTP_NORMS "nextn.enorm", "^mtp.pre_fc_norm_embedding", "nextn.hnorm", "^mtp.pre_fc_norm_hidden"
#define GATED_STREAMS(theirs, ours)                                                                          \
    theirs "_norm", ours ".hc_norm", theirs "_down", ours ".input_mix_weight_down",                          \
    theirs "_up", ours ".input_mix_weight_up", theirs "_inject", ours ".block_inject_weight"

static const char *const QWEN_NAMES[] = {
    DELTA_NET_NAMES, SHARED_EXPERT_NAMES, MTP_NORMS, "nextn.eh_proj", "^mtp.fc",
    "nextn.shared_head_norm", "^mtp.norm", NULL};
static const char *const QWEN4_NAMES[] = {
    DELTA_NET_NAMES, SHARED_EXPERT_NAMES, MTP_NORMS, "nextn.eh_proj", "^mtp.eh_proj",
    GATED_STREAMS("hc_attn", "attn_hyper_connection"), GATED_STREAMS("hc_ffn", "mlp_hyper_connection"),
    GATED_STREAMS("output_hc", "hyper_connection_mixer"), GATED_STREAMS("nextn.hc_head", "^mtp.hyper_connection_mixer"),
    "indexer.q_proj", "self_attn.indexer.index_q_proj", "indexer.k_proj", "self_attn.indexer.index_k_proj",
    "indexer.q_norm", "self_attn.indexer.q_layernorm", "indexer.k_norm", "self_attn.indexer.k_layernorm",
    "ple_table", "ple.ple_embedding.ngram_embedding", "ple_key", "ple.key_proj", "ple_value", "ple.value_proj",
    "ple_norm_key", "ple.norm_key", "ple_norm_query", "ple.norm_query", "ple_norm_conv", "ple.norm_conv",
    "ple_conv1d", "ple.conv1d", NULL};
// clang-format on

const struct gguf_architecture QWEN_ARCHITECTURES[] = {
    {"qwen2", .model_type = "qwen2"},
    {"qwen3", .model_type = "qwen3"},
    {"qwen3moe", "qwen3_moe", .configure = qwen3_moe},
    {"qwen3next", "qwen3_next", qwen3_next, QWEN_NAMES, .mtp_layer = "mtp.layers.0.",
     .unshifted_norm = "ssm_norm"},
    {"qwen35", "qwen3_5_text", qwen3_5, QWEN_NAMES, .mtp_layer = "mtp.layers.0.",
     .unshifted_norm = "ssm_norm"},
    {"qwen35moe", "qwen3_5_moe_text", qwen3_5, QWEN_NAMES, .mtp_layer = "mtp.layers.0.",
     .unshifted_norm = "ssm_norm"},
    {"qwen4exp", "qwen4_exp_text", qwen4_exp, QWEN4_NAMES, .mtp_layer = "mtp.layers.0.",
     .unshifted_norm = "ssm_norm"},
    {0},
};
