#include "models/blocks/compressed_attention.h"

#include <math.h>

static struct rope configure_rope(const struct scope *s, struct decoder *decoder, size_t width,
                                  bool compressed)
{
    struct rope_variant variant = {compressed ? "compress" : "main",
                                   compressed ? "compress_rope_theta" : "rope_theta", .unscaled = !compressed,
                                   .is_rotary_width = true, .unit_magnitude = true};
    struct rope r = rope_configure_variant(s, decoder, width, 0, &variant);
    r.adjacent = r.trailing = true;
    return r;
}

struct compressed_attention compressed_attention_configure(const struct scope *s, struct decoder *decoder)
{
    struct compressed_attention a = {.heads = config_size(s, "num_attention_heads", REQUIRED),
                                     .epsilon = decoder->epsilon};
    a.head_dim = config_size(s, "head_dim", 512);
    a.query_rank = config_size(s, "q_lora_rank", REQUIRED);
    a.window = config_size(s, "sliding_window", 128);
    a.groups = config_size(s, "o_groups", 8);
    a.group_rank = config_size(s, "o_lora_rank", 1024);
    a.index_heads = config_size(s, "index_n_heads", REQUIRED);
    a.index_dim = config_size(s, "index_head_dim", 128);
    a.index_count = config_size(s, "index_topk", 512);
    double share = fmin(config_real(s, "partial_rotary_factor", 0), 2);
    size_t rope_dim =
        share ? (size_t)(share * (double)a.head_dim) : config_size(s, "qk_rope_head_dim", a.head_dim / 8);
    config_require(s, rope_dim <= smaller(a.head_dim, a.index_dim),
                   "RoPE's %zu items do not fit head_dim and index_head_dim", rope_dim);
    config_require(s, a.heads * a.head_dim % a.groups == 0, "the heads do not divide into o_groups (%zu)",
                   a.groups);
    config_require(s, config_size(s, "num_key_value_heads", 1) == 1, "num_key_value_heads must be 1");
    a.plain_rope = configure_rope(s, decoder, rope_dim, false);
    a.compressed_rope = configure_rope(s, decoder, rope_dim, true);
    config_require(s, a.compressed_rope.magnitude == 1, "an attention_factor other than 1 is not supported");
    return a;
}

yoke_array *compress(const struct scope *s, const struct compressed_attention *a, struct token_pool pool,
                     bool biased, size_t width, yoke_array *x)
{
    struct scope in = enter(s, "compressor");
    width *= 1 + pool.overlaps;
    yoke_array *entry = linear_exact(&in, "wkv", x, width);
    if (pool.stride > 1 || biased) {
        yoke_array *logits = linear_exact(&in, "wgate", x, width);
        entry = yoke_token_pool(entry, logits,
                                biased ? parameter(&in, "ape", SHAPE(pool.stride, width), 0) : NULL, pool);
    }
    return split_heads(rms_norm(&in, "norm", entry, a->epsilon), 1);
}

yoke_array *write_entries(const struct compressed_attention *a, size_t stride, size_t value_dim,
                          yoke_array *entry)
{
    struct rope delayed = rope_delayed(&a->compressed_rope, stride - 1);
    return yoke_kv_write(rope(&delayed, entry), NULL,
                         (struct kv_cache){.value_dim = value_dim, .stride = stride});
}

struct compressed_inputs project_compressed(const struct scope *s, const struct compressed_attention *a,
                                            bool has_entries, yoke_array *x)
{
    const struct rope *r = has_entries ? &a->compressed_rope : &a->plain_rope;
    yoke_array *kv = linear(s, "wkv", x, a->head_dim);
    struct compressed_inputs inputs = {
        x, .query_latent = rms_norm(s, "q_norm", linear(s, "wq_a", x, a->query_rank), a->epsilon)};
    inputs.q = rope(r, split_heads(linear(s, "wq_b", inputs.query_latent, a->heads * a->head_dim), a->heads));
    inputs.kv = rope(r, split_heads(rms_norm(s, "kv_norm", kv, a->epsilon), 1));
    return inputs;
}

struct index_queries project_index_queries(const struct scope *s, const struct compressed_attention *a,
                                           const struct compressed_inputs *inputs)
{
    yoke_array *weights = linear_exact(s, "weights_proj", inputs->x, a->index_heads);
    yoke_array *q = linear(s, "wq_b", inputs->query_latent, a->index_heads * a->index_dim);
    return (struct index_queries){rope(&a->compressed_rope, split_heads(q, a->index_heads)), weights};
}

/* Two attentions with their LSEs, as one over the keys of both. */
static yoke_array *merge_attention(yoke_array *a, yoke_array *b)
{
    size_t width = width_of(a) - 1;
    yoke_array *own = yoke_slice(a, width, 1), *lead = yoke_add(own, yoke_scale(yoke_slice(b, width, 1), -1));
    yoke_array *first = yoke_apply(OP_SIGMOID, lead), *second = yoke_apply(OP_SIGMOID, yoke_scale(lead, -1));
    yoke_array *y = yoke_multiply(yoke_slice(a, 0, width), first);
    return yoke_add(y, yoke_multiply(yoke_slice(b, 0, width), second));
}

yoke_array *attend_compressed(const struct scope *s, const struct compressed_attention *a,
                              const struct compressed_inputs *inputs)
{
    struct attention settings = {1 / sqrtf((float)a->head_dim), .with_lse = inputs->entries};
    yoke_array *sinks = parameter(s, "attn_sink", SHAPE(a->heads), 0);
    yoke_array *window =
        yoke_kv_write(inputs->kv, NULL, (struct kv_cache){a->window, .value_dim = a->head_dim});
    yoke_array *y = yoke_attend(inputs->q, window, sinks, NULL, settings);
    if (inputs->entries)
        y = merge_attention(y, yoke_attend(inputs->q, inputs->entries, NULL, inputs->indices, settings));
    struct rope back =
        rope_inverse(inputs->entries ? &a->compressed_rope : &a->plain_rope); /* values have RoPE too */
    y = split_heads(yoke_flatten(rope(&back, y)), a->groups);
    y = apply_weight(s, (struct weight){.name = "wo_a", .stack = a->groups, .rows = a->group_rank}, y, NULL);
    return linear(s, "wo_b", yoke_flatten(y), width_of(inputs->x));
}
