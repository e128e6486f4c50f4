#include "worker/vision_setup.h"

#include <stdlib.h>

bool vision_leave_out(struct worker *worker, const char *reason)
{
    char *text = format_text("the vision tower is left out: %s", reason);
    const char *warning = model_warn(worker->model, text);
    free(text);
    if (!warning)
        return false;
    model_leave_out_tower(worker->model, warning);
    if (worker->settings->on_warning)
        worker->settings->on_warning(warning);
    return true;
}

static bool find_missing(const struct tower *tower, struct store *store, struct byte_regions *missing)
{
    struct byte_regions wanted = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < tower->graph->count; i++) {
        const yoke_array *array = tower->graph->arrays[i];
        const struct tensor *tensor = array->operation == OP_VECTOR ? array->vector->tensor : NULL;
        ok = tensor ? tensor_want(tensor, 0, tensor->size, &wanted)
                    : !array->weight || weight_want(array->weight, &wanted);
    }
    ok = ok && regions_tidy(&wanted) && store_find_missing(store, &wanted, missing);
    free(wanted.items);
    return ok;
}

bool vision_open(struct worker *worker)
{
    struct model *model = worker->model;
    struct store *store = model->checkpoint.store;
    if (worker->settings->text_only) {
        model_leave_out_tower(model, "it was loaded with --text-only");
        return true;
    }
    struct byte_regions missing = {0};
    bool ok =
        model_add_tower(model, worker->settings->max_image_tokens) &&
        (!model_tower(model) || !store || !store->offline || find_missing(model->tower, store, &missing)) &&
        (missing.count == 0 || vision_leave_out(worker, "it was not fetched, and the hub cannot be asked"));
    free(missing.items);
    return ok;
}

bool vision_reserve(struct worker *worker, size_t spare, size_t *taken)
{
    const struct tower *tower = model_tower(worker->model);
    const struct device_traits *traits = &device_info(worker->device)->traits;
    struct tower_memory planned, larger_image;
    *taken = 0;
    if (!tower || !tower_memory_of(tower, traits, PLANNED_IMAGE_TOKENS, &planned))
        return !tower;
    size_t tokens = tower->most_tokens;
    for (; tokens > PLANNED_IMAGE_TOKENS; tokens = larger(tokens / 2, PLANNED_IMAGE_TOKENS)) {
        if (!tower_memory_of(tower, traits, tokens, &larger_image))
            return false;
        if (larger_image.activations <= planned.activations + spare / 3) {
            *taken = larger_image.activations - planned.activations;
            break;
        }
    }
    worker->model->most_image_tokens = tokens;
    return true;
}

bool vision_load(struct worker *worker)
{
    if (worker->image_encoder || !worker->rank_shard.tower[TOWER_ENCODER].output)
        return true;
    struct device_settings settings = worker->device_settings;
    settings.kv_bits = 0;
    settings.watchdog = NULL; /* no other rank waits for it, and a lost rank is no reason to give it up */
    if (device_info(worker->device)->traits.kind == DEVICE_CPU)
        settings.name = "cpu";
    return (worker->image_encoder =
                image_encoder_create(worker->model->tower, worker->rank_shard.tower, &settings));
}
