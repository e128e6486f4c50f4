/* DeepSeek's architectures, and GLM's, which follow them. */
#include "base/json_fields.h"
#include "models/gguf/architecture.h"

#define INDEXER_KEYS                                                                                         \
    "attention.indexer.head_count", "index_n_heads", "attention.indexer.key_length", "index_head_dim",       \
        "attention.indexer.top_k", "index_topk"
#define STREAM_KEYS                                                                                          \
    "hyper_connection.count", "hc_mult", "hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters",        \
        "hyper_connection.epsilon", "hc_eps", "swiglu_clamp_exp", "swiglu_limit"

enum { SIGMOID = 2 }; /* of expert_gating_func */

static bool deepseek_experts(const struct gguf_translation *t)
{
    bool ok = gguf_update(t->config,
                          json_pack("{s:I, s:I, s:b, s:i, s:i, s:f, s:s}", "first_k_dense_replace",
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
           gguf_update(t->config,
                       json_pack("{s:b}", "use_qk_norm", !!gguf_tensor(t, "blk.0.attn_q_norm.weight")));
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
                    INDEXER_KEYS));
    return deepseek_experts(t) &&
           gguf_update(t->rope, json_pack("{s:f, s:f}", "mscale", all_dim, "mscale_all_dim", all_dim)) &&
           gguf_update(t->config,
                       json_pack("{s:I, s:I, s:o, s:o*}", "qk_rope_head_dim", rope, "qk_nope_head_dim",
                                 key - rope, "q_lora_rank", rank ? json_integer(rank) : json_null(),
                                 "indexer_types",
                                 gguf_layer_words(t, "attention.indexer.types", "full", "shared")));
}

static bool glm5_next(const struct gguf_translation *t)
{
    json_t *bound = gguf_value(t, "kda.gate_lower_bound");
    json_object_del(t->config, "num_key_value_heads"); /* which marks the KDA layers with 0 */
    gguf_copy(t, t->config,
              PAIRS(STREAM_KEYS, "attention.head_count", "linear_num_heads", "kda.head_dim",
                    "linear_head_dim", "ssm.conv_kernel", "linear_conv_kernel_dim", "attention.indexer.kpool",
                    "index_kpool", "attention.indexer.kpool_select_tail", "index_kpool_always_select_tail"));
    return deepseek(t) &&
           gguf_update(t->config,
                       json_pack("{s:O?, s:o}", "linear_lower_bound", bound, "layer_types",
                                 gguf_layers_with(t, "ssm_beta", "linear_attention", "full_attention")));
}

static bool deepseek_v4(const struct gguf_translation *t)
{
    json_object_del(t->rope, "partial_rotary_factor");
    gguf_copy(t, t->config,
              PAIRS(INDEXER_KEYS, STREAM_KEYS, "rope.dimension_count", "qk_rope_head_dim",
                    "attention.q_lora_rank", "q_lora_rank", "attention.output_group_count", "o_groups",
                    "attention.output_lora_rank", "o_lora_rank", "attention.compress_rope_freq_base",
                    "compress_rope_theta", "hash_layer_count", "num_hash_layers", "expert_weights_norm",
                    "norm_topk_prob"));
    return gguf_update(
        t->config, json_pack("{s:O*, s:s}", "compress_ratios", gguf_value(t, "attention.compress_ratios"),
                             "scoring_func",
                             gguf_integer(t, "expert_gating_func") == SIGMOID ? "sigmoid" : "sqrtsoftplus"));
}

/* A table has the rows of its heads, and no more. */
static json_t *engram_rows(const struct gguf_translation *t, size_t tables)
{
    const json_t *sizes = gguf_value(t, "ple.head_vocab_sizes");
    json_t *rows = json_new_array();
    for (size_t table = 0; table < tables; table++) {
        size_t heads = json_array_size(sizes) / tables;
        json_int_t sum = 0;
        for (size_t head = 0; head < heads; head++)
            sum += (uint32_t)json_integer_value(json_array_get(sizes, table * heads + head));
        json_array_append_new(rows, json_integer(sum));
    }
    return rows;
}

static bool deepseek_v41(const struct gguf_translation *t)
{
    json_t *layers = gguf_value(t, "ple.layers");
    bool ok = deepseek_v4(t) &&
              gguf_update(t->config,
                          json_pack("{s:O*, s:O*, s:o, s:o, s:i, s:i}", "kv_source_layer_ids",
                                    gguf_value(t, "attention.kv_source_layers"), "index_source_layer_ids",
                                    gguf_value(t, "attention.indexer.source_layers"), "engram_layer_ids",
                                    layers ? json_incref(layers) : json_new_array(), "engram_num_embeddings",
                                    engram_rows(t, json_array_size(layers)), "engram_compressed_vocab_size",
                                    0, "candidate_source_layer_id", -1));
    gguf_copy(t, t->config,
              PAIRS("attention.indexer.candidate_source_layer", "candidate_source_layer_id",
                    "attention.indexer.candidate_top_k_blocks", "candidate_topk_blocks",
                    "attention.indexer.candidate_block_size", "candidate_block_size", "ple.ngram_size",
                    "engram_max_ngram_size", "ple.heads_per_ngram", "engram_n_heads",
                    "embedding_length_per_layer_input", "engram_head_dim", "ple.head_vocab_sizes",
                    "engram_vocab_size", "engram.pad_token_id", "engram_pad_token_id"));
    return ok;
}

// clang-format off
#define STREAM_NAMES(theirs, ours)                                                                           \
    theirs "_fn.weight", ours "_fn", theirs "_base.weight", ours "_base", theirs "_scale.weight", ours "_scale"
#define COMPRESSOR_NAMES(theirs, ours)                                                                       \
    theirs "_kv", ours ".wkv", theirs "_gate", ours ".wgate", theirs "_ape.weight", ours ".ape",             \
    theirs "_norm", ours ".norm"

static const char *const GLM5_NAMES[] = {
    STREAM_NAMES("hc_attn", "hc_attn"), STREAM_NAMES("hc_ffn", "hc_ffn"),
    "ssm_conv1d_q", "self_attn.q_conv1d", "ssm_conv1d_k", "self_attn.k_conv1d", "ssm_conv1d_v", "self_attn.v_conv1d",
    "ssm_f_a", "self_attn.f_a_proj", "ssm_f_b", "self_attn.f_b_proj", "ssm_g_a", "self_attn.g_a_proj",
    "ssm_g_b", "self_attn.g_b_proj", "ssm_beta", "self_attn.b_proj", "ssm_a", "self_attn.A_log",
    "ssm_dt.bias", "self_attn.dt_bias", "ssm_norm", "self_attn.o_norm",
    "indexer_compressor_gate", "self_attn.indexer.index_kpool_compress_gate",
    "indexer_compressor_ape.weight", "self_attn.indexer.index_kpool_compress_ape", NULL};
static const char *const V4_NAMES[] = {
    STREAM_NAMES("hc_attn", "hc_attn"), STREAM_NAMES("hc_ffn", "hc_ffn"), STREAM_NAMES("output_hc", "hc_head"),
    STREAM_NAMES(MTP_PREFIX "output_hc", "mtp.0.hc_head"),
    COMPRESSOR_NAMES("attn_compressor", "attn.compressor"), COMPRESSOR_NAMES("indexer_compressor", "attn.indexer.compressor"),
    "attn_norm", "attn_norm", "ffn_norm", "ffn_norm", "attn_sinks.weight", "attn.attn_sink",
    "attn_q_a", "attn.wq_a", "attn_q_b", "attn.wq_b", "attn_q_a_norm", "attn.q_norm", "attn_kv", "attn.wkv",
    "attn_kv_a_norm", "attn.kv_norm", "attn_output_a", "attn.wo_a", "attn_output_b", "attn.wo_b",
    "indexer.proj", "attn.indexer.weights_proj", "indexer.attn_q_b", "attn.indexer.wq_b",
    "indexer.attn_k", "attn.indexer.wk", "indexer.k_norm", "attn.indexer.k_norm",
    "ffn_gate_inp", "ffn.gate", "exp_probs_b", "ffn.gate", "exp_probs_b_vl", "", "ffn_gate_tid2eid.weight", "ffn.gate.tid2eid",
    "ffn_gate_exps", "ffn.experts.gate_proj", "ffn_up_exps", "ffn.experts.up_proj", "ffn_down_exps", "ffn.experts.down_proj",
    "ffn_gate_shexp", "ffn.shared_experts.gate_proj", "ffn_up_shexp", "ffn.shared_experts.up_proj",
    "ffn_down_shexp", "ffn.shared_experts.down_proj", "nextn.shared_head_norm", "norm",
    "ple_table", "engram.embed", "engram_kv", "engram.wkv", "engram_gate.weight", "engram.qk_weight", NULL};
// clang-format on

const struct gguf_architecture DEEPSEEK_ARCHITECTURES[] = {
    {"glm4moe", "glm4_moe", .configure = glm4_moe},
    {"deepseek2", "deepseek_v3", .configure = deepseek},
    {"deepseek32", "deepseek_v32", .configure = deepseek},
    {"glm-dsa", "glm_moe_dsa", .configure = deepseek},
    {"glm5-next", "glm5_next_text", glm5_next, .names = GLM5_NAMES},
    {"deepseek4", "deepseek_v4", deepseek_v4, V4_NAMES, .mtp_layer = "mtp.0."},
    {"deepseek41", "deepseek_v41", deepseek_v41, .names = V4_NAMES},
    {0},
};
