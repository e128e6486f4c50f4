/* DeepSeek V4: compressed attention on several residual streams. The first layers route tokens by their ids.
 */
#include "base/json.h"
#include "models/blocks/compressed_attention.h"
#include "models/blocks/decoder.h"
#include "models/blocks/deepseek_moe.h"
#include "models/blocks/hyper_connections.h"

/* Entries of few tokens overlap, and an indexer picks among them. Those of many are all read. */
enum compression { UNCOMPRESSED, SPARSE, HEAVY };

struct deepseek_v4 {
    struct decoder decoder;
    struct hyper_connections streams;
    struct compressed_attention attention;
    size_t strides[3]; /* by compression */
    struct moe_block experts;
    yoke_array *token_ids;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43, "num_attention_heads": 64,
    "max_position_embeddings": 1048576, "q_lora_rank": 1024, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "num_experts_per_tok": 6, "index_n_heads": 64, "compress_rope_theta": 160000});
// clang-format on

// clang-format off
static const char *const RENAMES[] = {
    "^embed.", "embed_tokens.",
    "^head.", "lm_head.",
    "hc_head_", "hc_head.",
    "hc_head.hc_", "hc_head.",
    "hc_attn_", "attn_hc.",
    "hc_ffn_", "ffn_hc.",
    ".attn.norm.", ".attn.kv_norm.",
    ".gate.bias", ".gate.e_score_correction_bias",
    NUMBERED_SHARED_EXPERT,
    NULL};
// clang-format on

static void configure(struct scope *s, void *self)
{
    struct deepseek_v4 *m = self;
    struct scope rates = config_within(s, json_member(s->config, "compress_rates"));
    m->decoder = decoder_configure(s);
    m->streams = hyper_connections_configure(s, &m->decoder);
    m->attention = compressed_attention_configure(s, &m->decoder);
    m->strides[SPARSE] =
        config_size(s, "compress_rate_csa", config_size(&rates, "compressed_sparse_attention", 4));
    m->strides[HEAVY] =
        config_size(s, "compress_rate_hca", config_size(&rates, "heavily_compressed_attention", 128));
    m->experts = deepseek_v4_experts(s);
    skip(s, "mtp.*");
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct deepseek_v4 *m = self;
    m->token_ids = yoke_token_ids(s->graph, m->decoder.vocabulary);
    return repeat_streams(decoder_embed(s, &m->decoder), m->streams.sinkhorn.size);
}

static enum compression compression_of(const struct scope *s, size_t index)
{
    if (index == s->layers)
        return UNCOMPRESSED;
    size_t ratio = config_layer_count(s, "compress_ratios", index, index >= 2 && index % 2 ? 4 : 128);
    config_require(s, ratio == 0 || ratio == 4 || ratio == 128,
                   "compress_ratios has %zu, but takes 0, 4 and 128", ratio);
    return config_layer_word(s, "layer_types", index,
                             "sliding_attention|compressed_sparse_attention|heavily_compressed_attention",
                             ratio == 0   ? UNCOMPRESSED
                             : ratio == 4 ? SPARSE
                                          : HEAVY);
}

static yoke_array *select_entries(const struct scope *s, const struct deepseek_v4 *m,
                                  const struct compressed_inputs *inputs)
{
    const struct compressed_attention *a = &m->attention;
    struct scope in = enter(s, "indexer");
    size_t stride = m->strides[SPARSE];
    yoke_array *keys = write_entries(
        a, stride, 0, compress(&in, a, (struct token_pool){stride, true}, true, a->index_dim, inputs->x));
    struct index_queries queries = project_index_queries(&in, a, inputs);
    return yoke_indexer(queries.q, keys, queries.weights, NULL,
                        (struct indexer){a->index_count, .relu = true});
}

static yoke_array *self_attention(const struct scope *s, const struct deepseek_v4 *m,
                                  enum compression compression, yoke_array *x)
{
    const struct compressed_attention *a = &m->attention;
    struct scope in = enter(s, "attn");
    struct compressed_inputs inputs = project_compressed(&in, a, compression, x);
    inputs.q = yoke_rms_norm(inputs.q, NULL, a->epsilon); /* which commutes with RoPE */
    if (compression) {
        struct token_pool pool = {m->strides[compression], compression == SPARSE};
        inputs.entries =
            write_entries(a, pool.stride, a->head_dim, compress(&in, a, pool, true, a->head_dim, x));
    }
    if (compression == SPARSE)
        inputs.indices = select_entries(&in, m, &inputs);
    return attend_compressed(&in, a, &inputs);
}

static struct routing route_by_token(const struct scope *s, const struct deepseek_v4 *m, yoke_array *x)
{
    const struct moe_block *e = &m->experts;
    skip(s, "gate.e_score_correction_bias"); /* which some checkpoints have here too */
    yoke_array *table =
        find_vector(s, "gate.tid2eid",
                    (struct vector){"gate.tid2eid", SHAPE(m->decoder.vocabulary, e->choice.count),
                                    .index_limit = e->count});
    yoke_array *scores = score_experts(s, e, x);
    return weigh_picks(e, scores,
                       yoke_cast(yoke_flatten(yoke_take_rows(table, m->token_ids)), ITEM_I32, e->count));
}

static yoke_array *feed_forward(const struct scope *s, const struct deepseek_v4 *m, size_t index,
                                yoke_array *x)
{
    const struct moe_block *e = &m->experts;
    struct scope ffn = enter(s, "ffn");
    bool by_token = index < s->layers && config_layer_word(s, "mlp_layer_types", index, "moe|hash_moe",
                                                           index < config_count(s, "num_hash_layers", 3));
    struct routing routing = by_token ? route_by_token(&ffn, m, x) : route(&ffn, e, x);
    return with_shared_expert(&ffn, e, routing, x);
}

static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    const struct deepseek_v4 *m = self;
    struct stream_weights weights = weigh_streams(s, "attn_hc.", &m->streams, x);
    yoke_array *h = rms_norm(s, "attn_norm", read_streams(x, weights.pre), m->decoder.epsilon);
    x = write_streams(x, &weights, self_attention(s, m, compression_of(s, index), h));
    weights = weigh_streams(s, "ffn_hc.", &m->streams, x);
    h = rms_norm(s, "ffn_norm", read_streams(x, weights.pre), m->decoder.epsilon);
    return write_streams(x, &weights, feed_forward(s, m, index, h));
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    const struct deepseek_v4 *m = self;
    return decoder_head(s, &m->decoder, read_streams(x, weigh_head_streams(s, "hc_head.", &m->streams, x)));
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    const struct deepseek_v4 *m = self;
    struct scope mtp = enter(s, "mtp.0");
    next = rms_norm(&mtp, "enorm", next, m->decoder.epsilon);
    state = rms_norm(&mtp, "hnorm", split_heads(state, m->streams.sinkhorn.size), m->decoder.epsilon);
    return layer(&mtp, self, s->layers, project_mtp_streams(&mtp, "e_proj", next, "h_proj", state));
}

static yoke_array *predict_head(const struct scope *s, const void *self, yoke_array *x)
{
    const struct deepseek_v4 *m = self;
    struct scope mtp = enter(s, "mtp.0");
    return rms_norm(&mtp, "norm", read_streams(x, weigh_head_streams(&mtp, "hc_head.", &m->streams, x)),
                    m->decoder.epsilon);
}

const struct family DEEPSEEK_V4 = {sizeof(struct deepseek_v4), DEFAULTS,     configure, embed, layer, head,
                                   .predict = predict,         predict_head, RENAMES};
