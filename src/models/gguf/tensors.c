/* From llama.cpp's names of tensors to those of transformers or MLX. */
#include <stdio.h>
#include <stdlib.h>

#include "models/gguf/architecture.h"
#include "models/gguf/gguf.h"

enum { MOST_MERGED = 16, LONGEST_TENSOR_NAME = 300 };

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
    const json_t *config;  /* the text model's */
    struct tensors listed; /* a copy of the files' own, sorted by their names */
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

const char *const *gguf_find_pair(const char *const *pairs, const char *name)
{
    while (pairs && *pairs && !after_stem(name, *pairs))
        pairs += 2;
    return pairs && *pairs ? pairs : NULL;
}

const char *gguf_local_name(const char *name, size_t *layer)
{
    const char *start = strstr(name, "blk.");
    char *end = NULL;
    *layer = start ? strtoul(start + strlen("blk."), &end, 10) : SIZE_MAX;
    return end && *end == '.' ? end + 1 : name;
}

bool gguf_set_key(struct arena *arena, struct tensor *tensor, const char *prefix, const char *const *pair,
                  const char *name)
{
    if ((tensor->used = !*pair[1]))
        return true;
    bool outside = *pair[1] == '^';
    char *key = format_text("%s%s%s", outside ? "" : prefix, pair[1] + outside, after_stem(name, pair[0]));
    tensor->key = key ? arena_copy(arena, key, strlen(key)) : NULL;
    free(key);
    return tensor->key;
}

static void note_changes(const struct tensor_translation *t, const char *name, struct tensor *tensor)
{
    const char *unshifted = t->architecture->unshifted_norm;
    if (t->architecture->interleaves && (after_stem(name, "attn_q") || after_stem(name, "attn_k")) &&
        !strstr(name, "scale"))
        tensor->interleaved = setting(t, "head_dim");
    if (unshifted && strstr(name, "norm") && strstr(name, ".weight") && !after_stem(name, unshifted))
        tensor->change = STORED_PLUS_ONE;
    if (strcmp(name, "ssm_a") == 0)
        tensor->change = STORED_NEGATED_EXP;
}

/* A name that no table has stays, so that an error shows it. An MTP layer's file repeats the model's
 * embedding, norm and head, which are not needed. */
static bool translate(const struct tensor_translation *t, const char *name, size_t layer,
                      struct tensor *tensor)
{
    const char *const *pair = gguf_find_pair(t->architecture->names, name);
    pair = pair ? pair : gguf_find_pair(USUAL_NAMES, name);
    tensor->key = tensor->name;
    tensor->used = text_starts_with(name, MTP_PREFIX);
    if (!pair)
        return true;
    note_changes(t, name, tensor);
    char prefix[48] = "";
    if (layer == setting(t, "num_hidden_layers") && t->architecture->mtp_layer)
        snprintf(prefix, sizeof prefix, "%s", t->architecture->mtp_layer);
    else if (layer != SIZE_MAX)
        snprintf(prefix, sizeof prefix, "layers.%zu.", layer);
    return gguf_set_key(&t->checkpoint->arena, tensor, prefix, pair, name);
}

/* The converter puts some matrices one after another in one tensor. A vector's items count as its rows. */
struct merged_part {
    const char *name;
    size_t layer, rows; /* one of the parts may have 0, for all that the others leave */
};

static bool translate_parts(const struct tensor_translation *t, struct tensor whole,
                            const struct merged_part *parts, size_t count)
{
    struct tensors *tensors = &t->checkpoint->tensors;
    size_t rows = whole.shape.sizes[0], stated = 0, open = 0;
    for (size_t i = 0; i < count; i++) {
        stated += parts[i].rows;
        open += parts[i].rows == 0;
    }
    if (whole.shape.axes > 2 || (whole.blocks && whole.shape.axes == 1) ||
        (open ? open > 1 || stated >= rows : stated != rows))
        return failure("%s: tensor %s has the shape %s, which does not fit its metadata", whole.path,
                       whole.name, shape_text(&whole.shape).text);
    for (size_t i = 0, pitch = whole.size / rows; i < count; i++) {
        if (!reserve(&tensors->items, &tensors->capacity, tensors->count + 1, sizeof *tensors->items))
            return false;
        struct tensor *part = &tensors->items[tensors->count++];
        char name[64];
        *part = whole;
        part->shape.sizes[0] = parts[i].rows ? parts[i].rows : rows - stated;
        part->size = pitch * part->shape.sizes[0];
        whole.offset += part->size;
        snprintf(name, sizeof name, "%s%s", parts[i].name, strrchr(whole.name, '.'));
        if (!translate(t, name, parts[i].layer, part))
            return false;
    }
    return true;
}

/* The n-gram tables of all layers are one tensor. Qwen counts its layers from 1. */
static size_t find_ngram_tables(const struct tensor_translation *t,
                                struct merged_part parts[static MOST_MERGED])
{
    const json_t *layers = json_member(t->config, "engram_layer_ids"),
                 *rows = json_member(t->config, "engram_num_embeddings");
    const json_t *own = json_array_get(json_member(t->config, "ple_layer_ids"), 0);
    size_t count = own ? 1 : smaller(json_array_size(layers), MOST_MERGED);
    for (size_t i = 0; i < count; i++)
        parts[i] = (struct merged_part){
            "ple_table", (size_t)json_integer_value(own ? own : json_array_get(layers, i)) - !!own,
            (uint32_t)json_integer_value(json_array_get(rows, i))};
    return count;
}

/* --fuse-qkv merges q, k and v under the name that Phi's own matrix and the delta net's have. */
static bool is_fused_attention(const struct tensor_translation *t, const struct tensor *tensor)
{
    char name[LONGEST_TENSOR_NAME];
    snprintf(name, sizeof name, "%.*sattn_output.weight",
             (int)(strstr(tensor->name, "attn_qkv") - tensor->name), tensor->name);
    return strcmp(t->architecture->name, "phi3") != 0 && tensors_find(&t->listed, name);
}

/* Gives how many the tensor has, or 0 if it is not merged. */
static size_t find_parts(const struct tensor_translation *t, const struct tensor *tensor, const char *name,
                         size_t layer, struct merged_part parts[static MOST_MERGED])
{
    size_t heads = setting(t, "linear_num_value_heads"),
           kv = setting(t, "num_key_value_heads") * setting(t, "head_dim");
    const struct {
        const char *name, *first, *last;
        size_t last_rows;
    } pairs[] = {
        {"attn_qkv_gate.weight", "attn_qkv", "attn_gate", heads * setting(t, "linear_value_head_dim")},
        {"ssm_beta_alpha.weight", "ssm_beta", "ssm_alpha", heads},
        {"hc_attn_down_inject.weight", "hc_attn_down", "hc_attn_inject", setting(t, "hc_count")},
        {"hc_ffn_down_inject.weight", "hc_ffn_down", "hc_ffn_inject", setting(t, "hc_count")}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (strcmp(name, pairs[i].name) == 0) {
            parts[0] = (struct merged_part){pairs[i].first, layer, 0};
            parts[1] = (struct merged_part){pairs[i].last, layer, pairs[i].last_rows};
            return 2;
        }
    if (text_starts_with(name, "attn_qkv.") && is_fused_attention(t, tensor)) {
        parts[0] = (struct merged_part){"attn_q", layer, 0};
        parts[1] = (struct merged_part){"attn_k", layer, kv};
        parts[2] = (struct merged_part){"attn_v", layer, kv};
        return 3;
    }
    return text_starts_with(name, "per_layer_token_embd.") ? find_ngram_tables(t, parts) : 0;
}

static bool translate_tensor(const struct tensor_translation *t, const json_t *config, size_t index)
{
    struct tensor *tensor = &t->checkpoint->tensors.items[index];
    if (text_starts_with(tensor->name, MMPROJ_PREFIX))
        return gguf_translate_tower_tensor(&t->checkpoint->arena, config, tensor);
    if (text_starts_with(tensor->name, MTP_PREFIX) && !json_member(t->config, "gguf_mtp_file"))
        return tensor->used = true;
    struct merged_part parts[MOST_MERGED];
    size_t layer;
    const char *name = gguf_local_name(tensor->name, &layer);
    size_t count = find_parts(t, tensor, name, layer, parts);
    if (count == 0)
        return translate(t, name, layer, tensor);
    tensor->used = true;
    return translate_parts(t, *tensor, parts, count);
}

bool gguf_translate_tensors(struct checkpoint *checkpoint, const json_t *config)
{
    const json_t *text = json_member(config, "text_config") ? json_member(config, "text_config") : config;
    size_t count = checkpoint->tensors.count;
    const struct tensor_translation t = {
        gguf_architecture_named(checkpoint->config_path, json_text(text, "gguf_architecture")),
        checkpoint,
        text,
        {allocate(count, sizeof(struct tensor)), count, count}};
    bool ok = t.architecture && t.listed.items;
    for (size_t i = 0; ok && i < count; i++)
        t.listed.items[i] = checkpoint->tensors.items[i];
    for (size_t i = 0; ok && i < count; i++)
        ok = translate_tensor(&t, config, i);
    free(t.listed.items);
    if (!ok || !tensors_sort_by_key(&checkpoint->tensors))
        return false;
    /* For a time, the converter wrote MLA's matrix both whole and in two. */
    if (checkpoint_peek(checkpoint, "layers.0.self_attn.embed_q"))
        checkpoint_skip(checkpoint, "*.kv_b_proj.*");
    return true;
}
