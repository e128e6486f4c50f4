/* Qwen3.8-Flash-Next: Qwen 3.5 with gated residual streams, an indexer on mean-pooled keys, and n-gram
 * embeddings. */
#include "models/blocks/decoder.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/hyper_connections.h"
#include "models/blocks/moe.h"
#include "models/blocks/ngram.h"

struct qwen4_exp {
    struct decoder decoder;
    size_t streams;
    struct attention_block attention;
    struct delta_net_block delta_net;
    struct moe_block experts;
    struct mlp_block shared;
    yoke_array *token_ids;
};

// clang-format off
static const char DEFAULTS[] = JSON_TEXT({
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
    "max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512,
    "num_experts_per_tok": 10, "ngram_vocab_size_base": 20000000, "seed": 1234});
// clang-format on

static const char *const RENAMES[] = {".shard_", ".shards.", NULL};

static void configure(struct scope *s, void *self)
{
    struct qwen4_exp *m = self;
    s->norm_offset = 1;
    m->decoder = decoder_configure(s);
    m->streams = config_size(s, "hc_count", 4);
    config_require(s, m->streams <= MOST_SINKHORN_SIZE, "the limit for hc_count is %d", MOST_SINKHORN_SIZE);
    m->attention = attention_configure(s, &m->decoder);
    m->attention.rope = rope_configure(s, &m->decoder, m->attention.width, 1);
    m->attention.head_norms = m->attention.gated = true;
    m->delta_net = delta_net_configure(s, m->decoder.epsilon);
    m->experts = experts_configure(s, "num_experts", NULL, NULL);
    m->experts.normalise = config_flag(s, "norm_topk_prob", true);
    m->shared.width = config_size(s, "shared_expert_intermediate_size", REQUIRED);
    skip(s, "mtp.*");
}

static yoke_array *embed(const struct scope *s, void *self)
{
    struct qwen4_exp *m = self;
    m->token_ids = yoke_token_ids(s->graph, m->decoder.vocabulary);
    return repeat_streams(decoder_embed(s, &m->decoder), m->streams);
}

/* Each stream is normalised apart. */
static yoke_array *streams_norm(const struct scope *s, const char *name, const struct qwen4_exp *m,
                                yoke_array *x)
{
    yoke_array *gains = norm_weight(s, name, width_of(x));
    return yoke_multiply(yoke_flatten(yoke_rms_norm(split_heads(x, m->streams), NULL, m->decoder.epsilon)),
                         gains);
}

/* Gives a sublayer's input, and unless `post` is NULL, each stream's weight for its result. */
static yoke_array *read_gated(const struct scope *s, const char *name, const struct qwen4_exp *m,
                              yoke_array *x, yoke_array **post)
{
    struct scope in = enter(s, name);
    float share = 1 / (float)m->streams;
    x = streams_norm(&in, "hc_norm", m, x);
    if (post)
        *post =
            yoke_scale(yoke_apply(OP_SIGMOID,
                                  yoke_scale(linear_exact(&in, "block_inject_weight", x, m->streams), share)),
                       2);
    yoke_array *gates =
        yoke_scale(linear(&in, "input_mix_weight_down", x, config_size(s, "hc_lowrank", 320)), share);
    gates =
        yoke_apply(OP_SIGMOID, linear(&in, "input_mix_weight_up", yoke_apply(OP_SILU, gates), width_of(x)));
    return mean_of_streams(yoke_multiply(gates, x), m->streams);
}

static struct selection select_groups(const struct scope *s, const struct qwen4_exp *m, yoke_array *x)
{
    struct scope in = enter(s, "self_attn.indexer");
    size_t heads = config_size(s, "indexer_n_heads", REQUIRED),
           width = config_size(s, "indexer_head_dim", REQUIRED);
    size_t stride = config_size(s, "indexer_compress_ratio", REQUIRED),
           budget = config_size(s, "indexer_budget", REQUIRED);
    const struct linear_part parts[] = {{"index_q_proj", heads * width}, {"index_k_proj", width}};
    yoke_array *qk[COUNT_OF(parts)];
    linears(&in, has(&in, "index_q_proj") ? NULL : "index_qk_proj", parts, COUNT_OF(parts), false, x, qk);
    yoke_array *q = rms_norm(&in, "q_layernorm", split_heads(qk[0], heads), m->decoder.epsilon);
    yoke_array *k = yoke_token_pool(qk[1], NULL, NULL, (struct token_pool){.stride = stride});
    struct rope first_token = rope_delayed(&m->attention.rope, stride - 1);
    k = rope(&first_token, rms_norm(&in, "k_layernorm", split_heads(k, 1), m->decoder.epsilon));
    q = rope(&m->attention.rope, q);
    struct indexer settings = {budget / stride, .relu = true, .with_tail = true};
    return (struct selection){yoke_indexer(q, index_keys(k, stride), NULL, NULL, settings), stride};
}

static uint64_t splitmix64(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* `index` counts the layers that have a table. Checkpoints also store the hash's constants. */
static yoke_array *embed_ngrams(const struct scope *s, const struct qwen4_exp *m, size_t index)
{
    struct scope in = enter(s, "ple_embedding");
    size_t width = config_size(s, "ple_embed_dim", m->decoder.hidden);
    struct ngram_table *table = ngram_table_make(s, &m->decoder, config_size(s, "ngram_size", 3),
                                                 config_size(s, "heads_per_ngram", 8),
                                                 config_large(s, "ngram_vocab_size_base", 0), index);
    if (!table)
        return graph_fail(s->graph);
    config_require(s, width % table->heads == 0, "ple_embed_dim is not a multiple of the %zu n-gram heads",
                   table->heads);
    uint64_t seed = config_large(s, "seed", 0) + 10007 * index, half = INT64_MAX / m->decoder.vocabulary / 2;
    for (size_t i = 0; i < table->length; i++)
        table->multipliers[i] = 2 * (splitmix64(seed + 0x9e3779b97f4a7c15 * (i + 2)) % half) + 1;
    ngram_read_multipliers(s, table);
    table->padding = config_large(s, "eos_token_id", 0);
    table->restarts = true;
    skip(&in, "layer_multipliers");
    skip(&in, "ngram_heads_*");
    size_t rows =
        round_up(table->head_starts[table->heads], config_size(s, "make_ngram_vocab_size_divisible_by", 128));
    return ngram_embed(&in, "ngram_embedding", table, rows, width / table->heads, m->token_ids);
}

/* Puts zeros between a filter's taps. */
static yoke_array *dilated(yoke_array *filter, size_t dilation)
{
    size_t channels = filter->shape.sizes[0], taps = width_of(filter);
    yoke_array *spread = yoke_reshape(filter, SHAPE(channels, taps, 1)), *zeros = yoke_scale(spread, 0);
    for (size_t i = 1; i < smaller(dilation, LONGEST_NGRAM); i++)
        spread = yoke_join(spread, zeros);
    return yoke_slice(yoke_reshape(spread, SHAPE(channels, taps * dilation)), 0, (taps - 1) * dilation + 1);
}

static yoke_array *per_layer_embedding(const struct scope *s, const struct qwen4_exp *m, size_t index,
                                       yoke_array *x)
{
    struct scope in = enter(s, "ple");
    yoke_array *embedding = embed_ngrams(&in, m, index);
    yoke_array *keys = linear(&in, "key_proj", embedding, width_of(x)),
               *value = linear(&in, "value_proj", embedding, m->decoder.hidden);
    keys = split_heads(streams_norm(&in, "norm_key", m, keys), m->streams);
    yoke_array *y = spread_to_streams(
        value, ngram_gates(keys, split_heads(streams_norm(&in, "norm_query", m, x), m->streams)));
    yoke_array *filter =
        parameter(&in, "conv1d.weight", SHAPE(width_of(x), config_size(s, "ple_conv_kernel_size", 4)), 0);
    filter = dilated(filter, config_size(s, "ngram_size", 3));
    return yoke_add(y, short_conv(streams_norm(&in, "norm_conv", m, y), filter, 0));
}

static yoke_array *block(const struct scope *s, const struct qwen4_exp *m, bool attends, yoke_array *x)
{
    yoke_array *post, *h = read_gated(s, "attn_hyper_connection", m, x, &post);
    h = attends ? sparse_attention(s, "self_attn", &m->attention, select_groups(s, m, h), h)
                : delta_net(s, "linear_attn", &m->delta_net, h);
    x = yoke_add(x, spread_to_streams(h, post));
    h = mixture_with_gated_shared(s, &m->experts, &m->shared,
                                  read_gated(s, "mlp_hyper_connection", m, x, &post));
    return yoke_add(x, spread_to_streams(h, post));
}

/* ple_layer_ids counts from 1. */
static yoke_array *layer(const struct scope *s, void *self, size_t index, yoke_array *x)
{
    size_t earlier = 0;
    for (size_t id = 1; id <= index; id++)
        earlier += config_place(s, "ple_layer_ids", id) > 0;
    if (config_place(s, "ple_layer_ids", index + 1))
        x = yoke_add(x, per_layer_embedding(s, self, earlier, x));
    bool attends = config_layer_word(
        s, "layer_types", index, "linear_attention|indexed_attention|full_attention|qwen_sparse_attention",
        (index + 1) % config_size(s, "full_attention_interval", 4) == 0);
    return block(s, self, attends, x);
}

static yoke_array *head(const struct scope *s, const void *self, yoke_array *x)
{
    return lm_head(s, self, read_gated(s, "hyper_connection_mixer", self, x, NULL));
}

static yoke_array *predict(const struct scope *s, void *self, yoke_array *state, yoke_array *next)
{
    const struct qwen4_exp *m = self;
    struct scope mtp = enter(s, "mtp"), first = enter(&mtp, "layers.0");
    next = rms_norm(&mtp, "pre_fc_norm_embedding", next, m->decoder.epsilon);
    state = split_heads(rms_norm(&mtp, "pre_fc_norm_hidden", state, m->decoder.epsilon), m->streams);
    return block(&first, m, true, project_mtp_streams(&mtp, "fc_embedding", next, "fc_hidden", state));
}

static yoke_array *predict_head(const struct scope *s, const void *self, yoke_array *x)
{
    return read_gated(s, "mtp.hyper_connection_mixer", self, x, NULL);
}

const struct family QWEN4_EXP = {
    sizeof(struct qwen4_exp), DEFAULTS, configure, embed, layer, head, {"<|im_end|>"}, predict, predict_head,
    .renames = RENAMES};
