#include "models/blocks/mla.h"

#include <math.h>

/* Most models were trained with this in their latent norms, whatever their configs say. */
static const float LATENT_EPSILON = 1e-6f;

struct mla_block mla_configure(const struct scope *s, struct decoder *decoder)
{
    struct mla_block a = {.heads = config_size(s, "num_attention_heads", REQUIRED),
                          .epsilon = LATENT_EPSILON};
    a.query_rank = config_optional(s, "q_lora_rank");
    a.kv_lora_rank = config_size(s, "kv_lora_rank", 512);
    a.nope_dim = config_size(s, "qk_nope_head_dim", 128);
    a.rope_dim = config_count(s, "qk_rope_head_dim", 64);
    a.value_dim = config_size(s, "v_head_dim", 128);
    a.bias = config_flag(s, "attention_bias", false);
    a.rope = a.rope_dim ? rope_configure(s, decoder, a.rope_dim, 0) : (struct rope){.all_dim_scale = 1};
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

/* Appends the rotary part of each head of `x`, which follows its first `plain` items. */
static yoke_array *with_rotary(const struct mla_block *a, yoke_array *latent, yoke_array *x, size_t plain)
{
    return a->rope_dim ? yoke_join(latent, rope(&a->rope, yoke_slice(x, plain, a->rope_dim))) : latent;
}

struct mla_inputs mla_project(const struct scope *s, const struct mla_block *a, yoke_array *x)
{
    struct mla_inputs inputs = {.x = x};
    size_t width = a->heads * (a->nope_dim + a->rope_dim);
    size_t kv_width = a->kv_lora_rank + a->rope_dim;
    yoke_array *both =
        has(s, "qkv_a_proj") ? linear_biased(s, "qkv_a_proj", x, a->query_rank + kv_width, a->bias) : NULL;
    yoke_array *kv = both ? yoke_slice(both, a->query_rank, kv_width)
                          : linear_biased(s, "kv_a_proj_with_mqa", x, kv_width, a->bias);
    if (a->query_rank)
        inputs.query_latent = rms_norm(s, "q_a_layernorm",
                                       both ? yoke_slice(both, 0, a->query_rank)
                                            : linear_biased(s, "q_a_proj", x, a->query_rank, a->bias),
                                       a->epsilon);
    yoke_array *q =
        a->query_rank ? linear(s, "q_b_proj", inputs.query_latent, width) : linear(s, "q_proj", x, width);

    q = split_heads(q, a->heads);
    inputs.q = with_rotary(a, into_latent(s, a, yoke_slice(q, 0, a->nope_dim)), q, a->nope_dim);
    kv = split_heads(kv, 1);
    yoke_array *latent = rms_norm(s, "kv_a_layernorm", yoke_slice(kv, 0, a->kv_lora_rank), a->epsilon);
    inputs.k = with_rotary(a, latent, kv, a->kv_lora_rank);
    return inputs;
}

yoke_array *mla_attend(const struct scope *s, const struct mla_block *a, const struct mla_inputs *inputs,
                       struct selection selection)
{
    float scale = a->rope.all_dim_scale * a->rope.all_dim_scale / sqrtf((float)(a->nope_dim + a->rope_dim));
    struct kv_cache settings = {.value_dim = a->kv_lora_rank, .stride = selection.indices != NULL};
    yoke_array *y = yoke_attend(inputs->q, yoke_kv_write(inputs->k, NULL, settings), NULL, selection.indices,
                                (struct attention){scale, .block = selection.block});
    return linear_biased(s, "o_proj", yoke_flatten(out_of_latent(s, a, y)), width_of(inputs->x), a->bias);
}

yoke_array *mla(const struct scope *s, const char *name, const struct mla_block *a, yoke_array *x)
{
    struct scope in = enter(s, name);
    struct mla_inputs inputs = mla_project(&in, a, x);
    return mla_attend(&in, a, &inputs, (struct selection){0});
}
