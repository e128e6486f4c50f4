/* DeepSeek V4.1: a few layers write compressed entries and a few more pick among them, for themselves and the
 * layers after them. A sublayer reads the residual streams by the weights of the one before, and two layers
 * have an engram. */
#include "models/blocks/compressed_attention.h"
#include "models/blocks/decoder.h"
#include "models/blocks/deepseek_moe.h"
#include "models/blocks/engram.h"
#include "models/blocks/hyper_connections.h"

struct deepseek_v41 {
    struct decoder decoder;
    struct hyper_connections streams;
    struct compressed_attention attention;
    struct moe_block experts;
    yoke_array *token_ids;
    /* The latest of each, or NULL. */
    yoke_array *pre, *entries, *index_keys, *candidates, *indices;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 129280, "hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 64,
    "max_position_embeddings": 1048576, "rms_norm_eps": 1e-20, "q_lora_rank": 1280, "qk_rope_head_dim": 64,
    "moe_intermediate_size": 2304, "n_routed_experts": 384, "num_experts_per_tok": 6, "index_n_heads": 32,
    "compress_rope_theta": 160000, "kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8,
    14, 20, 24, 28, 32, 36], "engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682],
    "engram_vocab_size": 16000000});
// clang-format on

static const char *const RENAMES[] = {"^embed.",  "embed_tokens.",        "^head.",
                                      "lm_head.", NUMBERED_SHARED_EXPERT, NULL};

static void configure(struct scope *s, void *self)
{
    static const char *const unneeded[] = {"mtp.*", "vision.*", "aligner.*", "image_*", "*.gate.bias_vl"};
    struct deepseek_v41 *m = self;
    m->decoder = decoder_configure(s);
    m->streams = hyper_connections_configure(s, &m->decoder);
    m->attention = compressed_attention_configure(s, &m->decoder);
    m->experts = deepseek_v4_experts(s);
    m->experts.bias_name = "gate.bias";
    m->experts.normalise = config_flag(s, "norm_topk_prob", true) && m->experts.choice.count > 1;
    for (size_t i = 0; i < COUNT_OF(unneeded); i++)
        skip(s, unneeded[i]);
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct deepseek_v41 *m = self;
    m->token_ids = yoke_token_ids(s->graph, m->decoder.vocabulary);
    return repeat_streams(decoder_embed(s, &m->decoder), m->streams.sinkhorn.size);
}

/* One layer also picks blocks of entries, as the only candidates for later layers. A negative id names none.
 */
static void select_entries(const struct scope *s, struct deepseek_v41 *m, size_t index,
                           const struct compressed_inputs *inputs)
{
    struct index_queries queries = project_index_queries(s, &m->attention, inputs);
    size_t block = config_size(s, "candidate_block_size", 8);
    struct indexer settings = {m->attention.index_count, .candidate_block = block, .relu = true};
    m->indices = yoke_indexer(queries.q, m->index_keys, queries.weights, m->candidates, settings);
    if (config_signed(s, "candidate_source_layer_id", 20) == (double)index)
        m->candidates = yoke_indexer(
            queries.q, m->index_keys, queries.weights, NULL,
            (struct indexer){config_size(s, "candidate_topk_blocks", 2048), block, .local = 1, .relu = true});
}

static yoke_array *self_attention(const struct scope *s, struct deepseek_v41 *m, size_t index, yoke_array *x)
{
    const struct compressed_attention *a = &m->attention;
    struct scope in = enter(s, "attn"), indexer = enter(&in, "indexer");
    size_t stride = config_layer_count(s, "compress_ratios", index, index < 2 ? 0 : index < 20 ? 2 : 1);
    struct compressed_inputs inputs = project_compressed(&in, a, stride, x);
    if (stride == 0)
        return attend_compressed(&in, a, &inputs);
    if (config_place(s, "kv_source_layer_ids", index)) {
        yoke_array *entry = compress(&in, a, (struct token_pool){.stride = stride}, false, a->head_dim, x);
        yoke_array *key = linear_exact(&indexer, "wk", yoke_flatten(entry), a->index_dim);
        m->index_keys =
            write_entries(a, stride, 0, split_heads(rms_norm(&indexer, "k_norm", key, a->epsilon), 1));
        m->entries = write_entries(a, stride, a->head_dim, entry);
        m->indices = NULL;
    }
    if (m->entries && config_place(s, "index_source_layer_ids", index))
        select_entries(&indexer, m, index, &inputs);
    config_require(s, m->indices && m->entries && m->entries->kv_cache.stride == stride,
                   "layer %zu has no source of entries and picks with its compress ratio", index);
    inputs.entries = m->entries;
    inputs.indices = m->indices;
    return attend_compressed(&in, a, &inputs);
}

/* The first sublayer reads the first stream. */
static yoke_array *read_input(const struct scope *s, const char *norm, struct deepseek_v41 *m,
                              const struct stream_weights *weights, yoke_array *x)
{
    x = m->pre ? read_streams(x, m->pre) : yoke_slice(x, 0, m->decoder.hidden);
    m->pre = weights->pre;
    return rms_norm(s, norm, x, m->decoder.epsilon);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    struct deepseek_v41 *m = self;
    struct scope ffn = enter(s, "ffn");
    x = engram(s, &m->decoder, index, m->token_ids, x);
    struct stream_weights weights = weigh_streams(s, "hc_attn_", &m->streams, x);
    x = write_streams(x, &weights, self_attention(s, m, index, read_input(s, "attn_norm", m, &weights, x)));
    weights = weigh_streams(s, "hc_ffn_", &m->streams, x);
    yoke_array *h = read_input(s, "ffn_norm", m, &weights, x);
    x = write_streams(x, &weights, with_shared_expert(&ffn, &m->experts, route(&ffn, &m->experts, h), h));
    return index + 1 < s->layers ? x : read_streams(x, m->pre);
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    const struct decoder *m = self;
    x = rms_norm(s, "norm", x, m->epsilon);
    return apply_weight(s, (struct weight){"lm_head", .rows = m->vocabulary, .mlx_name = "head"}, x, NULL);
}

const struct family DEEPSEEK_V41 = {
    sizeof(struct deepseek_v41), DEFAULTS, configure, embed, layer, head, .renames = RENAMES,
    engram_add_token_map};
