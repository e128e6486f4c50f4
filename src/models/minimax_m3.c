/* MiniMax M3: each KV head attends to the blocks of tokens that its own index head scores highest. */
#include "base/json.h"
#include "models/blocks/decoder.h"
#include "models/blocks/moe.h"

struct minimax_m3 {
    struct decoder decoder;
    struct attention_block attention;
    struct indexer indexer;
    size_t index_dim;
    struct moe_block experts;
    struct mlp_block dense, shared;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 200064, "hidden_size": 6144, "intermediate_size": 3072, "num_hidden_layers": 60,
    "num_attention_heads": 64, "max_position_embeddings": 524288, "num_key_value_heads": 4, "head_dim": 128,
    "rope_theta": 5000000, "num_local_experts": 128, "num_experts_per_tok": 4,
    "dense_intermediate_size": 12288, "shared_intermediate_size": 3072});
// clang-format on

// clang-format off
static const char *const RENAMES[] = {
    ".mlp.gate.e_score", ".block_sparse_moe.e_score",
    ".mlp.gate.", ".block_sparse_moe.gate.",
    ".mlp.experts.", ".block_sparse_moe.experts.",
    ".mlp.shared_experts.", ".block_sparse_moe.shared_experts.",
    ".indexer.", ".index_",
    NULL};
// clang-format on

/* Published configs have the indexer's sizes here, under other names. */
static struct scope sparse_config(const struct scope *s)
{
    return config_within(s, json_member(s->config, "sparse_attention_config"));
}

static void configure(struct scope *s, void *self)
{
    struct minimax_m3 *m = self;
    struct scope sparse = sparse_config(s);
    s->norm_offset = 1;
    m->decoder = decoder_sizes(s);
    m->attention = attention_configure(s, &m->decoder);
    m->attention.rope = rope_configure(s, &m->decoder, m->attention.width, 1);
    m->attention.head_norms = true;
    m->index_dim = config_size(&sparse, "sparse_index_dim", config_size(s, "index_head_dim", 128));
    config_require(s, m->index_dim >= 2 * width_of(m->attention.rope.cosines),
                   "index_head_dim is below what RoPE rotates");
    m->indexer.lists = config_size(&sparse, "sparse_num_index_heads", config_size(s, "index_n_heads", 4));
    m->indexer.block = config_size(&sparse, "sparse_block_size", config_size(s, "index_block_size", 128));
    m->indexer.count = config_size(&sparse, "sparse_topk_blocks", config_size(s, "index_topk_blocks", 16));
    m->indexer.local = config_count(&sparse, "sparse_local_block", config_count(s, "index_local_blocks", 1));
    m->experts = experts_configure(s, "num_local_experts", "intermediate_size", NULL);
    m->experts.scoring = SCORE_SIGMOID;
    m->experts.bias_name = "e_score_correction_bias";
    m->experts.normalise = true;
    m->experts.output_scale = (float)config_positive(s, "routed_scaling_factor", 2);
    m->experts.activation = m->dense.activation = m->shared.activation = swiglu_oai_configure(s);
    m->dense.width = config_size(s, "dense_intermediate_size", REQUIRED);
    m->shared.width = config_size(s, "shared_intermediate_size", REQUIRED);
}

static struct selection select_blocks(const struct scope *s, const struct minimax_m3 *m, yoke_array *x)
{
    struct scope in = enter(s, "self_attn");
    yoke_array *q = linear(&in, "index_q_proj", x, m->indexer.lists * m->index_dim);
    yoke_array *k = linear(&in, "index_k_proj", x, m->index_dim);
    q = rope(&m->attention.rope,
             rms_norm(&in, "index_q_norm", split_heads(q, m->indexer.lists), m->decoder.epsilon));
    k = rope(&m->attention.rope, rms_norm(&in, "index_k_norm", split_heads(k, 1), m->decoder.epsilon));
    return (struct selection){yoke_indexer(q, index_keys(k, 1), NULL, NULL, m->indexer), m->indexer.block};
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct minimax_m3 *m = self;
    struct scope sparse = sparse_config(s), moe = enter(s, "block_sparse_moe");
    bool selects =
        config_layer_word(s, "layer_types", index, "full_attention|indexed_attention|minimax_m3_sparse",
                          config_layer_count(&sparse, "sparse_attention_freq", index, 0));
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    x = yoke_add(x, sparse_attention(s, "self_attn", &m->attention,
                                     selects ? select_blocks(s, m, h) : (struct selection){0}, h));
    h = rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon);
    if (config_layer_word(s, "mlp_layer_types", index, "sparse|dense",
                          !config_layer_count(s, "moe_layer_freq", index, 1)))
        return yoke_add(x, gated_mlp(s, "mlp", &m->dense, h));
    yoke_array *y = mixture(&moe, &m->experts, h);
    return yoke_add(x, yoke_add(y, gated_mlp(&moe, "shared_experts", &m->shared, h)));
}

const struct family MINIMAX_M3 = {
    sizeof(struct minimax_m3), DEFAULTS, configure, decoder_embed, layer, decoder_head, .renames = RENAMES};
