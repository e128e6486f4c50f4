#include "models/export_config.h"

#include "base/json.h"
#include "models/images.h"

static void clean(json_t *config, const char *dtype)
{
    static const char *const outdated[] = {"quantization", "quantization_config", "vision_config",
                                           "audio_config", "engram_token_map",    POOLING_FILES_KEY};
    for (size_t i = 0; i < COUNT_OF(outdated); i++)
        json_object_del(config, outdated[i]);
    if (dtype && json_member(config, "torch_dtype"))
        json_object_set_new(config, "torch_dtype", json_of_text(dtype));
    if (dtype && json_member(config, "dtype"))
        json_object_set_new(config, "dtype", json_of_text(dtype));
}

static void supply(json_t *config, const char *key, json_t *value)
{
    if (value && !json_member(config, key))
        json_object_set(config, key, value);
}

static bool head_is_tied(const struct model *model)
{
    for (const struct weight *weight = model->checkpoint.weights; weight; weight = weight->next)
        if (strcmp(weight->name, "lm_head") == 0)
            return false;
    return true;
}

static void add_gemma3_names(json_t *text)
{
    const json_t *rope = json_member(text, "rope_parameters");
    json_t *full = json_member(rope, "full_attention");
    supply(text, "rope_theta", json_member(full, "rope_theta"));
    supply(text, "rope_scaling", json_member(full, "factor") ? full : NULL);
    supply(text, "rope_local_base_freq", json_member(json_member(rope, "sliding_attention"), "rope_theta"));
    const json_t *types = json_member(text, "layer_types");
    for (size_t i = 0; i < json_array_size(types) && !json_member(text, "sliding_window_pattern"); i++)
        if (strcmp(json_string_value(json_array_get(types, i)), "full_attention") == 0)
            json_object_set_new(text, "sliding_window_pattern", json_integer((json_int_t)i + 1));
}

static void add_gemma4_names(json_t *text)
{
    json_entry *first = json_first(json_member(text, "per_layer_config"));
    const json_t *full = first ? json_value(first) : NULL;
    supply(text, "global_head_dim", json_member(full, "head_dim"));
    supply(text, "num_global_key_value_heads", json_member(full, "num_key_value_heads"));
}

/* What mlx-lm requires of a family's config, although it can have no other value. */
static void add_required(const struct model *model, json_t *text)
{
    json_t *required = NULL;
    if (model->family == &GLM_MOE_DSA)
        required = json_pack("{s:s, s:s, s:i}", "topk_method", "noaux_tc", "scoring_func", "sigmoid",
                             "moe_layer_freq", 1);
    if (model->family == &GLM4_MOE)
        required = json_pack("{s:n}", "rope_scaling");
    if (model->family == &MINIMAX_M2) {
        const json_t *factor = json_member(text, "partial_rotary_factor");
        double width =
            json_number_value(json_member(text, "head_dim")) * (factor ? json_number_value(factor) : 1);
        required = json_pack("{s:i, s:I}", "shared_intermediate_size", 0, "rotary_dim", (json_int_t)width);
    }
    for (json_entry *entry = json_first(required); entry; entry = json_next(entry))
        if (!json_get(text, json_key(entry)))
            json_object_set(text, json_key(entry), json_value(entry));
    json_decref(required);
}

/* Most of mlx-lm's families know only the names of transformers 4, and take defaults in silence otherwise. */
static void add_older_names(const struct model *model, json_t *text)
{
    json_t *rope = json_member(text, "rope_parameters");
    supply(text, "rope_theta", json_member(rope, "rope_theta"));
    supply(text, "partial_rotary_factor", json_member(rope, "partial_rotary_factor"));
    if (json_member(rope, "factor"))
        supply(text, "rope_scaling", rope);
    if (model->family == &QWEN3_MOE)
        supply(text, "num_experts", json_member(text, "num_local_experts"));
    if (model->family == &GEMMA3)
        add_gemma3_names(text);
    if (model->family == &GEMMA4)
        add_gemma4_names(text);
    json_t *value;
    const char *key;
    json_object_foreach(model->defaults, key, value)
    {
        if (!json_get(text, key) && !json_is_object(value))
            json_object_set(text, key, value);
    }
    add_required(model, text);
    json_object_set_new(text, "tie_word_embeddings", json_boolean(head_is_tied(model)));
}

json_t *model_export_config(const struct model *model, json_t *quantization, const char *dtype, bool for_mlx)
{
    json_t *config = json_deep_copy(model->config);
    const char *suffix = strstr(model->type, "_text");
    if (for_mlx && suffix &&
        strcmp(model->mlx_root, "model.") != 0) /* mlx-lm knows these families by their outer type alone */
        config = json_pack("{s:s%, s:o}", "model_type", model->type, (size_t)(suffix - model->type),
                           "text_config", config);
    json_t *text = json_member(config, "text_config");
    if (model_has_tower_tensors(model))
        supply(config, SEPARATE_VISION_CONFIG, json_member(config, "vision_config"));
    clean(config, dtype);
    clean(text, dtype);
    if (for_mlx)
        add_older_names(model, text ? text : config);
    if (for_mlx && (model->family == &GEMMA3 || model->family == &GEMMA4))
        supply(config, "vocab_size", json_member(text, "vocab_size"));
    if (json_object_size(quantization) && for_mlx)
        json_object_set(config, "quantization", quantization);
    if (json_object_size(quantization))
        json_object_set(config, "quantization_config", quantization);
    return config;
}
