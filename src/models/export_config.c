#include "models/export_config.h"

#include "base/json.h"

static void clean(json_t *config, const char *dtype)
{
    static const char *const outdated[] = {"quantization", "quantization_config", "vision_config",
                                           "audio_config", "engram_token_map"};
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

/* Most of mlx-lm's families know only the names of transformers 4, and take defaults in silence otherwise. */
static void add_older_names(const struct model *model, json_t *text)
{
    json_t *rope = json_member(text, "rope_parameters");
    supply(text, "rope_theta", json_member(rope, "rope_theta"));
    if (json_member(rope, "factor"))
        supply(text, "rope_scaling", rope);
    if (model->family == &QWEN3_MOE)
        supply(text, "num_experts", json_member(text, "num_local_experts"));
    json_t *value;
    const char *key;
    json_object_foreach(model->defaults, key, value)
    {
        if (!json_get(text, key) && !json_is_object(value))
            json_object_set(text, key, value);
    }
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
    clean(config, dtype);
    clean(text, dtype);
    if (for_mlx)
        add_older_names(model, text ? text : config);
    if (json_object_size(quantization) && for_mlx)
        json_object_set(config, "quantization", quantization);
    if (json_object_size(quantization))
        json_object_set(config, "quantization_config", quantization);
    return config;
}
