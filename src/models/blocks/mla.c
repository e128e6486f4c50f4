#include "models/blocks/mla.h"

#include <math.h>

/* The models were trained with this in their latent norms, whatever their configs say. */
static const float LATENT_EPSILON = 1e-6f;

struct mla_block mla_configure(const struct scope *s, struct decoder *decoder)
{
    struct mla_block a = {.heads = config_size(s, "num_attention_heads", REQUIRED)};
    a.query_rank = config_optional(s, "q_lora_rank");
    a.kv_lora_rank = config_size(s, "kv_lora_rank", 512);
    a.nope_dim = config_size(s, "qk_nope_head_dim", 128);
    a.rope_dim = config_size(s, "qk_rope_head_dim", 64);
    a.value_dim = config_size(s, "v_head_dim", 128);
    a.bias = config_flag(s, "attention_bias", false);
    a.rope = rope_configure(s, decoder, a.rope_dim, 0);
    a.rope.adjacent = config_flag(s, "rope_interleave", true);
    return a;
}

/* kv_b_proj has, for each head, the rows that make its key and then those that make its value. MLX stores
 * the two apart, and the first transposed. */
static struct weight part_of_kv_b(const struct mla_block *a, size_t first_row, size_t rows)
{
    return (struct weight){.name = "kv_b_proj",
                           .stack = a->heads,
                           .rows = rows,
                           .columns = a->kv_lora_rank,
                           .stored_rows = a->nope_dim + a->value_dim,
                           .first_row = first_row};
}

static yoke_array *into_latent(const struct scope *s, const struct mla_block *a, yoke_array *q)
{
    if (has(s, "embed_q"))
        return apply_weight(s, (struct weight){.name = "embed_q", .stack = a->heads, .rows = a->kv_lora_rank},
                            q, NULL);
    const struct weight *keys = find_weight(s, part_of_kv_b(a, 0, a->nope_dim));
    return keys ? yoke_matmul_transposed(q, keys) : graph_fail(s->graph);
}

static yoke_array *out_of_latent(const struct scope *s, const struct mla_block *a, yoke_array *y)
{
    struct weight apart = {.name = "unembed_out", .stack = a->heads, .rows = a->value_dim};
    return apply_weight(s, has(s, apart.name) ? apart : part_of_kv_b(a, a->nope_dim, a->value_dim), y, NULL);
}

yoke_array *mla(const struct scope *s, const char *name, const struct mla_block *a, yoke_array *x)
{
    struct scope in = enter(s, name);
    size_t width = a->nope_dim + a->rope_dim;
    yoke_array *kv = linear_biased(&in, "kv_a_proj_with_mqa", x, a->kv_lora_rank + a->rope_dim, a->bias);
    yoke_array *q = a->query_rank ? linear_biased(&in, "q_a_proj", x, a->query_rank, a->bias)
                                  : linear(&in, "q_proj", x, a->heads * width);
    if (a->query_rank)
        q = linear(&in, "q_b_proj", rms_norm(&in, "q_a_layernorm", q, LATENT_EPSILON), a->heads * width);

    q = split_heads(q, a->heads);
    yoke_array *q_latent = into_latent(&in, a, yoke_slice(q, 0, a->nope_dim));
    q = yoke_join(q_latent, rope(&a->rope, yoke_slice(q, a->nope_dim, a->rope_dim)));
    kv = split_heads(kv, 1);
    yoke_array *latent = rms_norm(&in, "kv_a_layernorm", yoke_slice(kv, 0, a->kv_lora_rank), LATENT_EPSILON);
    yoke_array *k = yoke_join(latent, rope(&a->rope, yoke_slice(kv, a->kv_lora_rank, a->rope_dim)));

    float scale = a->rope.all_dim_scale * a->rope.all_dim_scale / sqrtf((float)width);
    yoke_array *y = yoke_attention(q, k, NULL, scale, (struct kv_cache){.value_dim = a->kv_lora_rank});
    return linear_biased(&in, "o_proj", yoke_flatten(out_of_latent(&in, a, y)), width_of(x), a->bias);
}
