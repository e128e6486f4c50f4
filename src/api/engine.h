/* What is behind a yoke_engine. `yoke server` opens one in steps, so that it can answer while the model
 * loads. */
#pragma once

#include "api/model.h"
#include "engine/engine.h"

static const size_t USUAL_DISK_CACHE_BYTES = 32000000000;

struct yoke_engine {
    struct engine core; /* only on rank 0 */
    yoke_model *model;
    struct kv_request kv_request;
    bool created, threaded;
    pthread_t thread;
};

/* For a model that is open on rank 0, with `serving` set on all ranks, and not yet loaded. Requests are
 * refused until the second call. Then engine_run computes them. */
bool api_engine_create(yoke_engine *engine, yoke_model *model, const yoke_engine_settings *given);
bool api_engine_load(yoke_engine *engine);

/* Leaves the model open. Takes a zeroed engine too. */
void api_engine_destroy(yoke_engine *engine);
