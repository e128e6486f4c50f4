#include "models/blocks/decoder.h"

#include "base/json.h"

enum { MOST_LAYERS = 1024 };

struct decoder decoder_sizes(const struct scope *s)
{
    struct decoder decoder = {0};
    decoder.layers = config_size(s, "num_hidden_layers", REQUIRED);
    decoder.hidden = config_size(s, "hidden_size", REQUIRED);
    decoder.vocabulary = config_size(s, "vocab_size", REQUIRED);
    decoder.context = config_size(s, "max_position_embeddings", REQUIRED);
    decoder.epsilon = (float)config_positive(s, "rms_norm_eps", 1e-6);
    config_require(s, config_flag(s, "is_causal", true), "is_causal false is not supported");
    config_require(s, decoder.layers <= MOST_LAYERS, "num_hidden_layers is %zu, but the limit is %d",
                   decoder.layers, MOST_LAYERS);
    return decoder;
}

struct decoder decoder_configure(const struct scope *s)
{
    struct decoder decoder = decoder_sizes(s);
    config_word(s, "hidden_act", "silu|swish");
    config_require(s, !json_object_size(json_member(s->config, "per_layer_config")),
                   "per_layer_config is not supported");
    return decoder;
}

yoke_array *decoder_embed(const struct scope *s, void *decoder)
{
    struct decoder *m = decoder;
    m->embedding =
        find_weight(s, (struct weight){.name = "embed_tokens", .rows = m->vocabulary, .columns = m->hidden});
    return m->embedding ? yoke_embed(s->graph, m->embedding) : graph_fail(s->graph);
}

yoke_array *decoder_head(const struct scope *s, const void *decoder, yoke_array *x)
{
    const struct decoder *m = decoder;
    return lm_head(s, m, rms_norm(s, "norm", x, m->epsilon));
}

yoke_array *lm_head(const struct scope *s, const struct decoder *m, yoke_array *x)
{
    /* As in transformers, a stored head that differs from the embedding wins over the config. */
    if (!config_flag(s, "tie_word_embeddings", false) ||
        (has(s, "lm_head") && !checkpoint_copies(s->checkpoint, "lm_head", "embed_tokens")))
        return linear(s, "lm_head", x, m->vocabulary);
    skip(s, "lm_head.*");
    return yoke_matmul(x, m->embedding);
}

yoke_array *soft_cap(yoke_array *logits, float multiplier, float cap)
{
    return cap ? yoke_scale(yoke_apply(OP_TANH, yoke_scale(logits, multiplier / cap)), cap) : logits;
}

struct transformer transformer_configure(const struct scope *s, double partial_rotary)
{
    struct transformer m = {.decoder = decoder_configure(s)};
    m.attention = attention_configure(s, &m.decoder);
    m.attention.rope = rope_configure(s, &m.decoder, m.attention.width, partial_rotary);
    m.mlp.width = config_size(s, "intermediate_size", REQUIRED);
    return m;
}

yoke_array *transformer_attend(const struct scope *s, const struct transformer *m, size_t index,
                               yoke_array *x)
{
    size_t window = layer_window(s, index, m->window, m->window && index >= m->first_sliding);
    yoke_array *h = rms_norm(s, "input_layernorm", x, m->decoder.epsilon);
    return yoke_add(x, attention(s, "self_attn", &m->attention, window, h));
}

yoke_array *transformer_layer(const struct scope *s, void *transformer, size_t index, yoke_array *x)
{
    const struct transformer *m = transformer;
    x = transformer_attend(s, m, index, x);
    yoke_array *h = rms_norm(s, "post_attention_layernorm", x, m->decoder.epsilon);
    return yoke_add(x, gated_mlp(s, "mlp", &m->mlp, h));
}
