/* From llama.cpp's names of tensors to those of transformers or MLX. */
#include <stdio.h>
#include <stdlib.h>

#include "models/gguf/architecture.h"
#include "models/gguf/gguf.h"

/* A name, within its layer if it has one, and with or without its last part, and then ours. An empty one is
 * not needed, and one that starts with ^ is outside the layer. */
// clang-format off
static const char *const USUAL_NAMES[] = {
    "token_embd", "embed_tokens", "output_norm", "norm", "output", "lm_head",
    "rope_freqs", "", "rope_factors_long", "", "rope_factors_short", "",
    "attn_norm", "input_layernorm", "ffn_norm", "post_attention_layernorm",
    "post_attention_norm", "post_attention_layernorm",
    "attn_q", "self_attn.q_proj", "attn_k", "self_attn.k_proj", "attn_v", "self_attn.v_proj",
    "attn_output", "self_attn.o_proj", "attn_q_norm", "self_attn.q_norm", "attn_k_norm", "self_attn.k_norm",
    "attn_q_a", "self_attn.q_a_proj", "attn_q_b", "self_attn.q_b_proj", "attn_q_a_norm", "self_attn.q_a_layernorm",
    "attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", "attn_kv_a_norm", "self_attn.kv_a_layernorm",
    "attn_kv_b", "self_attn.kv_b_proj", "attn_k_b", "self_attn.embed_q", "attn_v_b", "self_attn.unembed_out",
    "indexer.k_norm", "self_attn.indexer.k_norm", "indexer.proj", "self_attn.indexer.weights_proj",
    "indexer.attn_k", "self_attn.indexer.wk", "indexer.attn_q_b", "self_attn.indexer.wq_b",
    "ffn_gate", "mlp.gate_proj", "ffn_up", "mlp.up_proj", "ffn_down", "mlp.down_proj",
    "ffn_gate_inp", "mlp.gate", "exp_probs_b.bias", "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps", "mlp.experts.gate_proj", "ffn_up_exps", "mlp.experts.up_proj",
    "ffn_down_exps", "mlp.experts.down_proj", "ffn_gate_up_exps", "mlp.experts.gate_up_proj",
    "ffn_gate_shexp", "mlp.shared_experts.gate_proj", "ffn_up_shexp", "mlp.shared_experts.up_proj",
    "ffn_down_shexp", "mlp.shared_experts.down_proj",
    "nextn.eh_proj", "eh_proj", "nextn.enorm", "enorm", "nextn.hnorm", "hnorm",
    "nextn.shared_head_norm", "shared_head.norm", "nextn.embed_tokens", "", "nextn.shared_head_head", "", NULL};
// clang-format on

struct tensor_translation {
    const struct gguf_architecture *architecture;
    struct checkpoint *checkpoint;
    const json_t *config;
};

static size_t setting(const struct tensor_translation *t, const char *key)
{
    return (uint32_t)json_integer_value(json_member(t->config, key));
}

/* What follows the stem, or NULL if the name has another. */
static const char *after_stem(const char *name, const char *stem)
{
    size_t length = strlen(stem);
    return strncmp(name, stem, length) == 0 && (!name[length] || name[length] == '.') ? name + length : NULL;
}

static const char *const *find_pair(const char *const *pairs, const char *name)
{
    while (pairs && *pairs && !after_stem(name, *pairs))
        pairs += 2;
    return pairs && *pairs ? pairs : NULL;
}

/* The name within its layer. `layer` is SIZE_MAX outside those. */
static const char *local_name(const char *name, size_t *layer)
{
    char *end = NULL;
    *layer = strncmp(name, "blk.", 4) == 0 ? strtoul(name + 4, &end, 10) : SIZE_MAX;
    return end && *end == '.' ? end + 1 : name;
}

static void note_changes(const struct tensor_translation *t, const char *name, struct tensor *tensor)
{
    const char *unshifted = t->architecture->unshifted_norm, *norm = strstr(name, "norm.weight");
    if (t->architecture->interleaves && (after_stem(name, "attn_q") || after_stem(name, "attn_k")) &&
        !strstr(name, "scale"))
        tensor->interleaved = setting(t, "head_dim");
    if (unshifted && norm && !after_stem(name, unshifted))
        tensor->change = STORED_PLUS_ONE;
    if (strcmp(name, "ssm_a") == 0)
        tensor->change = STORED_NEGATED_EXP;
}

/* A name that no table has stays, so that an error shows it. */
static bool translate(const struct tensor_translation *t, const char *name, size_t layer,
                      struct tensor *tensor)
{
    const char *const *pair = find_pair(t->architecture->names, name);
    pair = pair ? pair : find_pair(USUAL_NAMES, name);
    tensor->key = tensor->name;
    tensor->used = pair && !*pair[1];
    if (!pair || tensor->used)
        return true;
    note_changes(t, name, tensor);
    char prefix[48] = "";
    const char *const *mtp = find_pair(t->architecture->names, "nextn.eh_proj");
    size_t layers = setting(t, "num_hidden_layers");
    bool is_mtp = mtp && layer >= layers; /* of a family that numbers those apart */
    if (layer != SIZE_MAX && *pair[1] != '^')
        snprintf(prefix, sizeof prefix, "%slayers.%zu.", is_mtp ? "mtp." : "",
                 is_mtp ? layer - layers : layer);
    char *key = format_text("%s%s%s", prefix, pair[1] + (*pair[1] == '^'), after_stem(name, pair[0]));
    tensor->key = key ? arena_copy(&t->checkpoint->arena, key, strlen(key)) : NULL;
    free(key);
    return tensor->key;
}

/* Parts a tensor of the delta net that has the rows of two, the last of which has `rows`. */
static bool translate_merged(const struct tensor_translation *t, size_t index, size_t layer,
                             const char *first, const char *last, size_t rows)
{
    struct tensors *tensors = &t->checkpoint->tensors;
    if (!reserve(&tensors->items, &tensors->capacity, tensors->count + 1, sizeof *tensors->items))
        return false;
    struct tensor *whole = &tensors->items[index], *part = &tensors->items[tensors->count++];
    *part = *whole;
    if (whole->shape.axes != 2 || rows == 0 || rows >= whole->shape.sizes[0])
        return failure("%s: tensor %s has the shape %s, which does not fit its metadata", whole->path,
                       whole->name, shape_text(&whole->shape).text);
    part->size = whole->size / whole->shape.sizes[0] * rows;
    part->shape.sizes[0] = rows;
    whole->size -= part->size;
    whole->shape.sizes[0] -= rows;
    part->offset += whole->size;
    return translate(t, first, layer, whole) && translate(t, last, layer, part);
}

static bool translate_tensor(const struct tensor_translation *t, size_t index)
{
    struct tensor *tensor = &t->checkpoint->tensors.items[index];
    size_t layer, heads = setting(t, "linear_num_value_heads");
    const char *name = local_name(tensor->name, &layer);
    if (strcmp(name, "attn_qkv_gate.weight") == 0)
        return translate_merged(t, index, layer, "attn_qkv.weight", "attn_gate.weight",
                                heads * setting(t, "linear_value_head_dim"));
    if (strcmp(name, "ssm_beta_alpha.weight") == 0)
        return translate_merged(t, index, layer, "ssm_beta.weight", "ssm_alpha.weight", heads);
    return translate(t, name, layer, tensor);
}

bool gguf_translate_tensors(struct checkpoint *checkpoint, const json_t *config)
{
    const struct tensor_translation t = {
        gguf_architecture_named(checkpoint->config_path, json_text(config, "gguf_architecture")), checkpoint,
        config};
    bool ok = t.architecture;
    for (size_t i = 0, count = checkpoint->tensors.count; ok && i < count; i++)
        ok = translate_tensor(&t, i);
    if (!ok || !tensors_sort_by_key(&checkpoint->tensors))
        return false;
    /* For a time, the converter wrote MLA's matrix both whole and in two. */
    if (checkpoint_peek(checkpoint, "layers.0.self_attn.embed_q"))
        checkpoint_skip(checkpoint, "*.kv_b_proj.*");
    return true;
}
