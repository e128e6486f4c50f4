#include "weights/adapter.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

#include "base/json.h"

static const char CONFIG[] = "adapter_config.json";

/* With most settings that start with "use_" or end in "_config", and with these, PEFT computes something else
 * than the model plus a product. */
static const char *const PEFT_VARIANTS[] = {
    "target_parameters", "alpha_pattern",           "lora_bias",
    "fan_in_fan_out",    "alora_invocation_tokens", "layer_replication"};
static const char *const PEFT_HARMLESS[] = {"use_rslora", "eva_config", "megatron_config"};

/* The other ways to start change the model's own weights. */
static const char *const PEFT_STARTS[] = {"gaussian", "eva", "orthogonal"};

static bool is_set(const json_t *value)
{
    return json_is_true(value) || json_object_size(value) || json_array_size(value);
}

static bool is_among(const char *word, const char *const *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(word, words[i]) == 0)
            return true;
    return false;
}

static bool is_variant(const char *key)
{
    return fnmatch("use_*", key, 0) == 0 || fnmatch("*_config", key, 0) == 0
               ? !is_among(key, PEFT_HARMLESS, COUNT_OF(PEFT_HARMLESS))
               : is_among(key, PEFT_VARIANTS, COUNT_OF(PEFT_VARIANTS));
}

static bool read_scale(struct adapter *adapter, const json_t *object, const char *key)
{
    adapter->scale = json_number_value(json_member(object, key));
    return (json_is_number(json_member(object, key)) && fabs(adapter->scale) <= 1e9) ||
           failure("%s must be a number up to 1e9", key);
}

static bool read_peft(struct adapter *adapter)
{
    json_t *config = adapter->config, *value;
    const char *key, *start = json_text(config, "init_lora_weights");
    if (!json_text_is(config, "peft_type", "LORA"))
        return failure("peft_type %.40s is not supported, only LORA", json_text(config, "peft_type"));
    json_object_foreach(config, key, value)
    {
        if (is_set(value) && is_variant(key))
            return failure("%.40s is not supported; merge the adapter with PEFT", key);
    }
    if (start && !is_among(start, PEFT_STARTS, COUNT_OF(PEFT_STARTS)))
        return failure("init_lora_weights %.40s is not supported; merge the adapter with PEFT", start);
    return read_scale(adapter, config, "lora_alpha");
}

static bool read_mlx(struct adapter *adapter)
{
    const char *type = json_text(adapter->config, "fine_tune_type");
    if ((adapter->full = type && strcmp(type, "full") == 0))
        return true;
    if (type && strcmp(type, "lora") != 0)
        return failure("fine_tune_type %.40s is not supported; fuse the adapter with mlx-lm", type);
    return read_scale(adapter, json_member(adapter->config, "lora_parameters"), "scale") ||
           failure_within("in lora_parameters");
}

/* Takes the config, which may be NULL after a failure. */
static struct adapter *create(const char *folder, json_t *config)
{
    struct adapter *adapter = config ? allocate(1, sizeof *adapter) : NULL;
    if (!adapter) {
        json_decref(config);
        return NULL;
    }
    adapter->config = config;
    adapter->peft = json_text(config, "peft_type");
    if ((adapter->peft ? read_peft : read_mlx)(adapter))
        return adapter;
    error_add_context("%s/%s", folder, CONFIG);
    adapter_close(adapter);
    return NULL;
}

static const char *file_name(const struct adapter *adapter)
{
    return adapter->peft ? "adapter_model.safetensors" : "adapters.safetensors";
}

static struct store *local_store(const struct adapter *adapter, const char *folder)
{
    json_t *names = json_pack("{s:b}", file_name(adapter), true);
    struct store *store = names || failure("out of memory") ? store_of_folder(folder, names) : NULL;
    json_decref(names);
    return store;
}

/* Takes both. The store may be NULL after a failure. */
static struct adapter *list_tensors(struct adapter *adapter, struct store *store)
{
    struct checkpoint *checkpoint = &adapter->checkpoint;
    if ((checkpoint->store = store))
        store->kind = STORE_ADAPTER;
    if (!store || !checkpoint_open(checkpoint) ||
        !(checkpoint->tensors.count || failure("%s has no tensors", store->shards->path))) {
        adapter_close(adapter);
        return NULL;
    }
    /* PEFT saves the model's two ends along with an adapter of either. */
    checkpoint_skip(checkpoint, "lm_head.base_layer.weight");
    if (adapter->peft && checkpoint_peek(checkpoint, "lm_head.base_layer"))
        checkpoint_skip(checkpoint, "embed_tokens.weight");
    return adapter;
}

struct adapter *adapter_open(const char *folder)
{
    if (!folder_exists(folder)) {
        error_set("%s is no folder; --adapter-path takes one with %s", folder, CONFIG);
        return NULL;
    }
    struct adapter *adapter = create(folder, json_read_object(folder, CONFIG, true));
    return adapter ? list_tensors(adapter, local_store(adapter, folder)) : NULL;
}

void adapter_close(struct adapter *adapter)
{
    if (!adapter)
        return;
    checkpoint_close(&adapter->checkpoint);
    json_decref(adapter->config);
    free(adapter);
}

json_t *adapter_describe(const struct adapter *adapter)
{
    return json_pack("{s:O, s:o}", "config", adapter->config, "manifest",
                     store_describe(adapter->checkpoint.store));
}

struct adapter *adapter_join(const json_t *description, store_supplier *supplier, void *context)
{
    json_t *manifest = json_member(description, "manifest"), *config = json_member(description, "config");
    const char *folder = json_text(manifest, "name");
    if (!folder || !config) {
        error_set("rank 0 described no adapter");
        return NULL;
    }
    struct adapter *adapter = create(folder, json_incref(config));
    return adapter ? list_tensors(adapter, store_join(manifest, supplier, context)) : NULL;
}

static bool find_factors(struct adapter *adapter, struct weight *weight, struct placing placing,
                         const char *down_name, const char *up_name)
{
    struct checkpoint *checkpoint = &adapter->checkpoint;
    const struct tensor *tensor = checkpoint_peek(checkpoint, down_name);
    if (!tensor)
        return true;
    struct weight down = {.name = down_name,
                          .stack = weight->stack,
                          .columns = weight->columns,
                          .sensitive = true,
                          .transposed = !adapter->peft && !weight->stack,
                          .adapted = weight},
                  up = down;
    size_t rank = down.rows = up.columns = larger(shape_back(&tensor->shape, down.transposed ? 1 : 2), 1);
    up.name = up_name;
    up.rows = weight->rows;
    up.stored_rows = placing.rows;
    up.first_row = placing.first_row;
    up.interleaved = placing.interleaved;
    double divisor = !adapter->peft                                             ? 1
                     : json_is_true(json_member(adapter->config, "use_rslora")) ? sqrt((double)rank)
                                                                                : (double)rank;
    struct low_rank *low_rank = &weight->low_rank;
    low_rank->scale = (float)(adapter->scale / divisor);
    return (low_rank->down = checkpoint_weight(checkpoint, &down)) &&
           (low_rank->up = checkpoint_weight(checkpoint, &up));
}

static bool substitute(struct adapter *adapter, struct weight *weight, struct placing placing)
{
    if (!checkpoint_peek(&adapter->checkpoint, placing.name))
        return true;
    const struct weight *found = checkpoint_weight(
        &adapter->checkpoint, &(struct weight){placing.name, weight->stack, weight->rows, weight->columns,
                                               .stored_rows = placing.rows, .first_row = placing.first_row,
                                               .interleaved = placing.interleaved, .adapted = weight});
    if (!found)
        return failure_within("the adapter does not fit the model");
    weight->format = found->format;
    weight->sources = found->sources;
    weight->source_count = found->source_count;
    weight->stored_rows = found->stored_rows;
    weight->first_row = found->first_row;
    weight->adapted = weight;
    return true;
}

bool adapter_attach_vector(struct adapter *adapter, struct vector *vector, float offset)
{
    if (!adapter->full || !tensors_find(&adapter->checkpoint.tensors, vector->name))
        return true;
    const struct vector *found = checkpoint_vector(&adapter->checkpoint, vector->name,
                                                   &(struct vector){vector->name, .shape = vector->shape});
    if (!found)
        return failure_within("the adapter does not fit the model");
    vector->substitute = found->tensor;
    vector->offset = offset;
    return true;
}

bool adapter_attach(struct adapter *adapter, struct weight *weight, struct placing placing)
{
    if (adapter->full)
        return substitute(adapter, weight, placing);
    char *down = format_text("%s.lora_%c", placing.name, adapter->peft ? 'A' : 'a'),
         *up = format_text("%s.lora_%c", placing.name, adapter->peft ? 'B' : 'b');
    bool ok = down && up &&
              (find_factors(adapter, weight, placing, down, up) ||
               failure_within("the adapter does not fit the model"));
    free(down);
    free(up);
    return ok;
}
