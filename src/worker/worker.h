/* What one rank holds: its share of a stage's layers with their KV cache, and in the first stage also of the
 * embedding, the head and the speculator. */
#pragma once

#include "base/affinity.h"
#include "base/energy.h"
#include "fetch/fetch.h"
#include "hub/hub.h"
#include "plan/planner.h"
#include "worker/heartbeat.h"
#include "worker/image_encoder.h"
#include "worker/kv_budget.h"
#include "worker/runner.h"

/* As in yoke_load_settings. */
struct speculation_settings {
    const char *method, *draft_model;
    size_t most;
    bool always; /* it speculates as much as it may, whatever that costs */
};

struct worker_settings {
    const char *model;   /* a folder or an id */
    const char *adapter; /* a folder, or NULL; rank 0's decides */
    const char *quantize, *exceptions;
    const char *device; /* as in yoke_load_settings */
    bool random, precise;
    size_t threads, memory_limit; /* 0 for this rank's share of the cores, and the device's memory */
    size_t kv_bits;
    struct plan_options plan_options;
    struct speculation_settings speculation; /* rank 0's decide */
    bool text_only;                          /* these two are rank 0's too */
    size_t max_image_tokens;
    hub_progress *progress;
    void *context;
    struct heartbeat *heartbeat; /* of the job; may be NULL for a stage that is never loaded */
    /* Every rank must have the same. They may be set until the stage loads. */
    bool metered;                         /* measures the device's limits, and counts energy */
    bool serving;                         /* is sparing with memory */
    size_t profile_events;                /* as in profile_create; 0 for no profile */
    void (*on_warning)(const char *text); /* for what is added to the model's warning; or NULL */
    bool pulling;       /* loading ends when the weights are on the ranks' disks. Rank 0's decides */
    bool trusts_slices; /* such a pull does not verify those that are there */
};

struct worker {
    const struct worker_settings *settings;
    yoke_group *job, *peers; /* the second has the stage's ranks, and is NULL in a plain pipeline */
    struct model *model;
    struct adapter *adapter; /* which it closes. A new one is set before the stage is opened */
    /* On rank 0. Ranks that start later must not use files that have changed since these were taken. */
    uint64_t fingerprint; /* 0 until it is introduced */
    json_t *stamps;       /* for each host that has loaded the model, a list of its ranks' whole files' */
    struct device *device;
    struct affinity affinity;
    struct device_settings device_settings;
    struct image_encoder *image_encoder; /* or NULL */
    size_t memory_limit;
    struct plan plan;
    uint64_t plan_key;    /* on rank 0: as plan_history_key */
    bool plan_timed;      /* it rests on timings, so another start might choose another */
    size_t needless_rank; /* that only slows the job, if the options asked for one; or 0 */
    struct rank_shard rank_shard;
    struct runner *runners[PARTS]; /* NULL for a part that it lacks */
    size_t weight_bytes;
    struct kv_memory kv_memory;
    size_t request_bytes; /* on a server's rank 0: for all that requests hold beside the KV cache */
    struct capacity capacity;
    struct roofline limits;
    struct energy *energy;   /* only on a machine's first rank */
    struct profile *profile; /* or NULL */
    uint64_t kv_epoch;       /* the same on ranks whose KV caches have seen the same steps; 0 for a new one */
    bool loaded;             /* the device holds all of the shard's weights */
};

/* The cores for this rank, and the settings for its device. Free the affinity after a failure too. */
bool worker_plan_affinity(struct affinity *affinity, struct device_settings *device,
                          const struct worker_settings *settings, const yoke_group *job);

/* Takes this rank's cores, creates its device, and sets its memory limit. */
bool worker_prepare_device(struct worker *worker);

/* Takes on this rank's shard of `worker->plan`, and works out the room beside it. */
bool worker_assign(struct worker *worker, const struct capacity *least);

/* Reads the weights, unless they are loaded, and tells the heartbeat the stage's figures. */
bool worker_load(struct worker *worker, const struct capacity *capacity);

/* Finds the stage's other ranks, and measures if it is metered. The whole job calls it together. */
bool worker_start(struct worker *worker);

/* How many ranks have a share of a part. A draft model is rank 0's alone. */
static inline size_t worker_sharers(const struct worker *worker, enum part_kind kind)
{
    return kind >= PART_DRAFT_LAYERS && worker->model->speculator.draft_model ? 1 : worker->plan.tp_size;
}

static inline bool worker_is_asynchronous(const struct worker *worker)
{
    return device_kind_info(device_info(worker->device)->traits.kind)->asynchronous;
}

/* Starts a head on some states, or if those are NULL, on these rows of what the layers gave last. */
bool worker_submit_head(struct worker *worker, enum part_kind head, const float *states, const uint32_t *rows,
                        size_t count, bool downloads);

static inline size_t worker_output_width(const struct worker *worker, enum part_kind kind)
{
    return shape_items(&worker->rank_shard.parts[kind].output->shape);
}

/* The floats that a part takes for each row: none if it starts from the tokens. */
static inline size_t worker_input_width(const struct worker *worker, enum part_kind kind)
{
    const yoke_array *input = worker->rank_shard.parts[kind].input;
    return input ? shape_items(&input->shape) : 0;
}

/* Lets go of the job, and of the KV cache if the device has failed or still has steps queued. */
void worker_leave_job(struct worker *worker);

/* Frees the weights, and takes its cores anew. */
bool worker_unload(struct worker *worker);

void worker_close(struct worker *worker);
