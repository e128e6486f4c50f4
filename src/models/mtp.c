#include "models/mtp.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/oom.h"

static bool has_mtp_family(const struct model *model)
{
    return model->family->predict && !model->pooling.mode;
}

/* Makers store it under a name of its own, or as the layer after the last. */
static bool has_mtp_tensors(const struct model *model)
{
    const struct tensors *tensors = &model->checkpoint.tensors;
    char layer[32];
    snprintf(layer, sizeof layer, "layers.%zu.", model->decoder.layers);
    for (size_t i = 0; i < tensors->count; i++)
        if (text_starts_with(tensors->items[i].key, "mtp.") || text_starts_with(tensors->items[i].key, layer))
            return true;
    return false;
}

static bool record_layer(struct model *model)
{
    const struct scope *root = &model->root;
    const struct family *family = model->family;
    yoke_array *state = model_prediction_input(model);
    model->speculator.states = state =
        family->predict(root, model->self, state, yoke_embed(model->graph, model->decoder.embedding));
    model->speculator.logits = yoke_matmul(
        family->predict_head ? family->predict_head(root, model->self, state) : state, model_lm_head(model));
    if (graph_check(model->graph))
        return true;
    model_drop_speculator(model);
    return false;
}

bool model_add_mtp(struct model *model)
{
    if (!has_mtp_family(model))
        return failure("models of type %s have no MTP layer", model->type);
    return record_layer(model) ||
           failure_within("%s has no MTP layer that can be used", model->checkpoint.folder);
}

bool model_add_any_mtp(struct model *model)
{
    size_t ooms = oom_count();
    if (!has_mtp_family(model) || !has_mtp_tensors(model) || record_layer(model))
        return true;
    char *text = oom_count() == ooms ? format_text("the MTP layer is left out: %s", error_message()) : NULL;
    bool ok = model_warn(model, text);
    free(text);
    return ok;
}
