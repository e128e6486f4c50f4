/* Vision towers from mmproj files. These lack most of an image processor's settings, so those are the
 * published models'. */
#include <stdio.h>

#include "base/json_fields.h"
#include "models/gguf/architecture.h"

struct tower_translation {
    struct gguf_translation mmproj; /* whose config is the vision_config */
    json_t *outer, *text, *processor;
};

struct gguf_projector {
    const char *name;
    const char *const *types;  /* pairs of a text model's type and the whole model's */
    const char *const *tokens; /* pairs of a token and the key for its id */
    bool (*configure)(const struct tower_translation *t);
    const char *layers;
    const char *const *names; /* whose keys are within a layer, or else whole */
    bool interleaves;
};

#define TOWER_TENSOR(t, name) gguf_tensor(&(t)->mmproj, MMPROJ_PREFIX name)

static json_int_t whole_root(json_int_t area)
{
    json_int_t side = 1;
    while ((side + 1) * (side + 1) <= area && side < INT16_MAX)
        side++;
    return side;
}

static bool qwen(const struct tower_translation *t)
{
    json_t *vision = t->mmproj.config,
           *size = json_pack("{s:i, s:i}", "shortest_edge", 1 << 16, "longest_edge", 1 << 24);
    gguf_copy(&t->mmproj, size,
              PAIRS("image_min_pixels", "shortest_edge", "image_max_pixels", "longest_edge"));
    gguf_copy(&t->mmproj, vision,
              PAIRS("block_count", "depth", "attention.head_count", "num_heads", "spatial_merge_size",
                    "spatial_merge_size"));
    const json_t *deepstack = gguf_value(&t->mmproj, "is_deepstack_layers");
    json_t *layers = json_new_array();
    for (size_t i = 0; i < json_array_size(deepstack); i++)
        if (json_is_true(json_array_get(deepstack, i)))
            json_array_append_new(layers, json_integer((json_int_t)i));
    bool ok = gguf_update(vision, json_pack("{s:I, s:o}", "num_position_embeddings",
                                            gguf_rows(TOWER_TENSOR(t, "v.position_embd.weight")),
                                            "deepstack_visual_indexes", layers));
    return gguf_update(t->processor, json_pack("{s:o}", "size", size)) && ok;
}

/* The converter adds up the weights of the two frames. */
static bool muse(const struct tower_translation *t)
{
    gguf_copy(&t->mmproj, t->mmproj.config, PAIRS("spatial_merge_size", "merge_size"));
    return gguf_update(t->mmproj.config,
                       json_pack("{s:i, s:I}", "patch_temporal", 1, "pos_emb_height",
                                 whole_root(gguf_rows(TOWER_TENSOR(t, "v.position_embd.weight"))))) &&
           gguf_update(t->outer, json_pack("{s:I}", "projector_hidden_size",
                                           gguf_rows(TOWER_TENSOR(t, "mm.0.weight"))));
}

static bool set_longest_edge(const struct tower_translation *t, json_int_t usual)
{
    json_int_t given = gguf_integer(&t->mmproj, "preproc_image_size");
    return gguf_update(t->processor, json_pack("{s:{s:I}}", "size", "longest_edge", given ? given : usual));
}

static bool pixtral(const struct tower_translation *t)
{
    gguf_copy(&t->mmproj, t->outer, PAIRS("spatial_merge_size", "spatial_merge_size"));
    return gguf_update(t->mmproj.config,
                       json_pack("{s:s}", "hidden_act",
                                 json_is_true(json_member(t->mmproj.metadata->values, "clip.use_gelu"))
                                     ? "gelu"
                                     : "silu")) &&
           gguf_update(t->outer, json_pack("{s:s, s:b}", "projector_hidden_act", "gelu",
                                           "multimodal_projector_bias", !!TOWER_TENSOR(t, "mm.1.bias"))) &&
           set_longest_edge(t, gguf_integer(&t->mmproj, "image_size"));
}

/* Of the published models, those without per-layer inputs let an image's tokens see each other. */
static bool gemma4(const struct tower_translation *t)
{
    json_int_t width = gguf_columns(TOWER_TENSOR(t, "v.blk.0.attn_q_norm.weight"));
    bool bidirectional = !json_integer_value(json_member(t->text, "hidden_size_per_layer_input"));
    gguf_copy(&t->mmproj, t->mmproj.config,
              PAIRS("projector.scale_factor", "pooling_kernel_size", "attention.layer_norm_epsilon",
                    "rms_norm_eps"));
    return gguf_update(t->mmproj.config,
                       json_pack("{s:I, s:I, s:I, s:b, s:b}", "head_dim", width, "num_key_value_heads",
                                 gguf_rows(TOWER_TENSOR(t, "v.blk.0.attn_k.weight")) / width,
                                 "position_embedding_size",
                                 gguf_rows(TOWER_TENSOR(t, "v.position_embd.weight")), "use_clipped_linears",
                                 !!TOWER_TENSOR(t, "v.blk.0.attn_q.input_min"), "standardize",
                                 !!TOWER_TENSOR(t, "v.std_bias"))) &&
           gguf_update(t->text,
                       json_pack("{s:s*}", "use_bidirectional_attention", bidirectional ? "vision" : NULL));
}

/* Older files have the names of the MLP's two matrices exchanged, and a wrong width for it. */
static bool idefics3(const struct tower_translation *t)
{
    json_int_t side = gguf_integer(&t->mmproj, "image_size"),
               down = gguf_rows(TOWER_TENSOR(t, "v.blk.0.ffn_down.weight"));
    bool exchanged = down != gguf_integer(&t->mmproj, "embedding_length");
    gguf_copy(&t->mmproj, t->outer, PAIRS("projector.scale_factor", "scale_factor"));
    return (!exchanged || gguf_update(t->mmproj.config, json_pack("{s:I, s:b}", "intermediate_size", down,
                                                                  "gguf_exchanged_mlp", true))) &&
           gguf_update(t->processor, json_pack("{s:{s:I}}", "max_image_size", "longest_edge", side)) &&
           set_longest_edge(t, 4 * side);
}

// clang-format off
#define LIST(...) (const char *const[]){__VA_ARGS__, NULL}
#define QKV(prefix) "attn_q", (prefix ".q_proj"), "attn_k", (prefix ".k_proj"), "attn_v", (prefix ".v_proj")
#define CLIPPED(theirs, ours) theirs ".weight", ours ".linear.weight", theirs, ours

static const struct gguf_projector PROJECTORS[] = {
    {"qwen3vl_merger", LIST("qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe"),
     LIST("<|image_pad|>", "image_token_id"), qwen, "visual.blocks",
     .names = LIST("v.patch_embd.weight.1", "visual.patch_embed.proj.second_frame.weight",
          "v.patch_embd", "visual.patch_embed.proj", "v.position_embd", "visual.pos_embed",
          "v.post_ln", "visual.merger.norm", "mm.0", "visual.merger.linear_fc1", "mm.2", "visual.merger.linear_fc2",
          "ln1", "norm1", "ln2", "norm2", "attn_qkv", "attn.qkv", "attn_out", "attn.proj",
          "ffn_up", "mlp.linear_fc1", "ffn_down", "mlp.linear_fc2")},
    {"muse-glimmer", LIST("muse_spark_text", "muse_spark", "muse_glimmer_text", "muse_glimmer"),
     LIST("<|patch|>", "image_token_id"), muse, "vision_tower.layers",
     LIST("v.patch_embd", "vision_tower.patch_embedder.patch_embedding",
          "v.position_embd", "vision_tower.patch_embedder.position_embedding_table",
          "v.pre_ln", "vision_tower.ln_pre", "v.post_ln", "vision_tower.ln_post", "mm.0", "vision_adapter.fc1",
          "mm.1", "vision_adapter.fc2", "mm.2", "vision_projection", "ln1", "norm1", "ln2", "norm2", QKV("attn"),
          "attn_out", "attn.proj", "ffn_up", "mlp.fc1", "ffn_down", "mlp.fc2"), true},
    {"pixtral", LIST("ministral3", "mistral3", "llama", "mistral3"), LIST("[IMG]", "image_token_index"), pixtral,
     "vision_tower.transformer.layers",
     LIST("v.patch_embd", "vision_tower.patch_conv", "v.pre_ln", "vision_tower.ln_pre",
          "mm.input_norm", "multi_modal_projector.norm", "mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer",
          "mm.1", "multi_modal_projector.linear_1", "mm.2", "multi_modal_projector.linear_2", "ln1", "attention_norm",
          "ln2", "ffn_norm", QKV("attention"), "attn_out", "attention.o_proj", "ffn_gate", "feed_forward.gate_proj",
          "ffn_up", "feed_forward.up_proj", "ffn_down", "feed_forward.down_proj"), true},
    {"gemma4v", LIST("gemma4_text", "gemma4"),
     LIST("<|image|>", "image_token_id", "<|image>", "boi_token_id", "<image|>", "eoi_token_id"), gemma4,
     "vision_tower.encoder.layers",
     .names = LIST("v.patch_embd", "vision_tower.patch_embedder.input_proj",
          "v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table",
          "v.std_bias", "vision_tower.std_bias", "v.std_scale", "vision_tower.std_scale",
          "mm.input_projection", "embed_vision.embedding_projection", "ln1", "input_layernorm",
          "ln2", "pre_feedforward_layernorm", "attn_post_norm", "post_attention_layernorm",
          "ffn_post_norm", "post_feedforward_layernorm", "attn_q_norm", "self_attn.q_norm", "attn_k_norm", "self_attn.k_norm",
          CLIPPED("attn_q", "self_attn.q_proj"), CLIPPED("attn_k", "self_attn.k_proj"),
          CLIPPED("attn_v", "self_attn.v_proj"), CLIPPED("attn_out", "self_attn.o_proj"),
          CLIPPED("ffn_gate", "mlp.gate_proj"), CLIPPED("ffn_up", "mlp.up_proj"), CLIPPED("ffn_down", "mlp.down_proj"))},
    {"idefics3", LIST("llama", "idefics3"), LIST("<image>", "image_token_id"), idefics3, "vision_model.encoder.layers",
     .names = LIST("v.patch_embd", "vision_model.embeddings.patch_embedding",
          "v.position_embd", "vision_model.embeddings.position_embedding", "v.post_ln", "vision_model.post_layernorm",
          "mm.model.fc", "connector.modality_projection.proj", "ln1", "layer_norm1", "ln2", "layer_norm2",
          QKV("self_attn"), "attn_out", "self_attn.out_proj", "ffn_up", "mlp.fc1", "ffn_down", "mlp.fc2")},
};
static const char *const EXCHANGED_MLP[] = {"ffn_up", "mlp.fc2", "ffn_down", "mlp.fc1", NULL};
static const char *const SIZES[] = {
    "embedding_length", "hidden_size", "feed_forward_length", "intermediate_size", "block_count", "num_hidden_layers",
    "attention.head_count", "num_attention_heads", "patch_size", "patch_size", "image_size", "image_size",
    "attention.layer_norm_epsilon", "layer_norm_eps", NULL};
// clang-format on

static const struct gguf_projector *projector_named(const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(PROJECTORS); i++)
        if (strcmp(name, PROJECTORS[i].name) == 0)
            return &PROJECTORS[i];
    return NULL;
}

static bool find_token_ids(const struct gguf_projector *projector, struct gguf_list tokens, json_t *outer)
{
    for (json_int_t id = 0, count = (json_int_t)tokens.count; id < count; id++) {
        struct span token = gguf_take_text(&tokens);
        for (const char *const *pair = projector->tokens; *pair; pair += 2)
            if (token.size == strlen(pair[0]) && memcmp(token.data, pair[0], token.size) == 0 &&
                !gguf_update(outer, json_pack("{s:I}", pair[1], id)))
                return false;
    }
    return true;
}

json_t *gguf_add_tower(json_t *config, const struct gguf_metadata *metadata, const struct tensors *tensors,
                       json_t *processor)
{
    static const struct gguf_architecture clip = {.name = "clip.vision"};
    const struct gguf_metadata own = {.values = metadata->mmproj};
    const char *name = json_text(own.values, "clip.vision.projector_type");
    const struct gguf_projector *projector =
        projector_named(name ? name : json_text(own.values, "clip.projector_type"));
    const char *const *type =
        projector ? gguf_find_pair(projector->types, json_text(config, "model_type")) : NULL;
    struct tower_translation t = {{&clip, .metadata = &own, tensors}, .text = config, processor};
    if (!type ||
        gguf_integer(&t.mmproj, "projection_dim") != json_integer_value(json_member(config, "hidden_size")))
        return config;
    t.outer = json_pack("{s:s, s:O*, s:o, s:{s:s}}", "model_type", type[1], "tie_word_embeddings",
                        json_member(config, "tie_word_embeddings"), "text_config", config, "vision_config",
                        "gguf_projector", projector->name);
    t.mmproj.config = json_member(t.outer, "vision_config");
    gguf_copy(&t.mmproj, t.mmproj.config, SIZES);
    if ((t.outer || failure("out of memory")) && find_token_ids(projector, metadata->tokens, t.outer) &&
        gguf_update(processor, json_pack("{s:b, s:O*, s:O*}", "do_normalize", true, "image_mean",
                                         gguf_value(&t.mmproj, "image_mean"), "image_std",
                                         gguf_value(&t.mmproj, "image_std"))) &&
        projector->configure(&t))
        return t.outer;
    json_decref(t.outer);
    return NULL;
}

/* What no table names is of another tower, such as one for audio. */
bool gguf_translate_tower_tensor(struct arena *arena, const json_t *config, struct tensor *tensor)
{
    const json_t *vision = json_member(config, "vision_config");
    const struct gguf_projector *projector = projector_named(json_text(vision, "gguf_projector"));
    const char *whole = tensor->name + strlen(MMPROJ_PREFIX);
    size_t layer = SIZE_MAX;
    const char *name = text_starts_with(whole, "v.blk.") ? gguf_local_name(whole, &layer) : whole;
    const char *const *pair =
        json_member(vision, "gguf_exchanged_mlp") ? gguf_find_pair(EXCHANGED_MLP, name) : NULL;
    pair = pair || !projector ? pair : gguf_find_pair(projector->names, name);
    if (!projector || !pair)
        return tensor->used = true;
    json_int_t heads = json_integer_value(json_member(vision, "num_attention_heads"));
    if (projector->interleaves && heads > 0 &&
        (text_starts_with(name, "attn_q.") || text_starts_with(name, "attn_k.")))
        tensor->interleaved = (size_t)(json_integer_value(json_member(vision, "hidden_size")) / heads);
    char prefix[96] = "";
    if (layer != SIZE_MAX)
        snprintf(prefix, sizeof prefix, "%s.%zu.", projector->layers, layer);
    return gguf_set_key(arena, tensor, prefix, pair, name);
}
