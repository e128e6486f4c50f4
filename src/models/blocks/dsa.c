#include "models/blocks/dsa.h"

#include "base/json.h"

static const float KEY_EPSILON = 1e-6f;

struct dsa_block dsa_configure(const struct scope *s, struct decoder *decoder)
{
    struct dsa_block d = {.mla = mla_configure(s, decoder)};
    d.heads = config_size(s, "index_n_heads", REQUIRED);
    d.head_dim = config_size(s, "index_head_dim", 128);
    d.budget = config_size(s, "index_topk", 2048);
    config_require(s, d.mla.query_rank, "the indexer needs a q_lora_rank");
    config_require(s, d.mla.rope_dim <= d.head_dim, "index_head_dim is below qk_rope_head_dim");
    return d;
}

bool dsa_has_indexer(const struct scope *s, size_t layer)
{
    const char *key = config_has(s, "indexer_types") ? "indexer_types" : "index_topk_pattern";
    const char *letters = json_text(s->config, key);
    if (letters) {
        bool valid = layer < strlen(letters) && (letters[layer] == 'F' || letters[layer] == 'S');
        config_require(s, valid, "%s must have an F or an S for layer %zu", key, layer);
        return !valid || letters[layer] == 'F';
    }
    size_t offset = config_count(s, "index_skip_topk_offset", 2),
           period = larger(config_count(s, "index_topk_freq", 1), 1);
    return config_layer_word(s, key, layer, "full|shared",
                             (larger(layer + 1, offset) - offset) % period != 0) == 0;
}

/* The reference also scales the scores by positive constants, which change no pick. */
static struct selection select_tokens(const struct scope *s, const struct dsa_block *d,
                                      const struct mla_inputs *inputs)
{
    yoke_array *x = inputs->x, *k = linear(s, "wk", x, d->head_dim);
    yoke_array *weights = linear_exact(s, "weights_proj", x, d->heads);
    yoke_array *logits = d->pool ? linear_exact(s, "index_kpool_compress_gate", x, d->head_dim) : NULL;
    yoke_array *q = split_heads(linear(s, "wq_b", inputs->query_latent, d->heads * d->head_dim), d->heads);
    size_t stride = larger(d->pool, 1);
    k = layer_norm(s, "k_norm", k, KEY_EPSILON);
    if (d->pool)
        k = yoke_token_pool(k, logits,
                            parameter(s, "index_kpool_compress_ape", SHAPE(stride, d->head_dim), 0),
                            (struct token_pool){.stride = stride});
    k = split_heads(k, 1);
    if (d->mla.rope_dim) {
        struct rope own = d->mla.rope;
        own.adjacent = d->adjacent;
        q = rope(&own, q);
        k = rope(&own, k);
    }
    struct indexer settings = {d->budget / stride, .relu = true, .with_tail = d->with_tail};
    return (struct selection){yoke_indexer(q, index_keys(k, stride), weights, NULL, settings), stride};
}

yoke_array *dsa(const struct scope *s, const char *name, struct dsa_block *d, bool has_indexer, yoke_array *x)
{
    struct scope in = enter(s, name), indexer = enter(&in, "indexer");
    struct mla_inputs inputs = mla_project(&in, &d->mla, x);
    if (has_indexer)
        d->latest = select_tokens(&indexer, d, &inputs);
    else
        skip(&indexer, "*");
    config_require(s, d->latest.indices, "%s shares the picks of an indexer, but no earlier layer has one",
                   s->path);
    return mla_attend(&in, &d->mla, &inputs, d->latest);
}
