/* All ranks as the scheduler sees them: one executor that computes steps. leader_executor.h has the real one,
 * and the scheduler's tests have a fake. */
#pragma once

#include <stdatomic.h>

#include "base/json.h"
#include "plan/plan.h"
#include "worker/image_encoder.h"
#include "worker/kv_budget.h"

/* What proposes draft tokens beside n-gram lookup: a draft model, a draft head, or the MTP layer. */
struct speculator_info {
    bool present;
    bool is_draft_model;
    bool needs_states; /* the model's last hidden states, for all tokens */
    bool recurrent;
    size_t window, vocabulary;
    size_t input_width, output_width; /* of its layers */
    const struct block_draft *block;  /* or NULL */
};

/* All but the first three may change when the executor recovers. */
struct executor_info {
    const struct model *model;
    size_t max_sequences, max_restarts;
    struct plan plan;
    bool degraded; /* the plan makes do without a host */
    struct kv_budget budget;
    struct cache_spec cache_spec;
    uint64_t kv_epoch; /* stays while the ranks keep all that completed steps wrote; 0 if they never do */
    bool asynchronous; /* a step can be queued while another runs */
    size_t max_draft_tokens;
    bool uses_ngrams, always_speculates;
    struct speculator_info speculator;
};

struct executor;

/* A failure in any call up to `report` is a fault, after which only `recover` may be called. A `head` is
 * PART_HEAD or PART_DRAFT_HEAD. What a call returns is valid until its next call. */
struct executor_backend {
    /* Starts a step. With one stage, its hidden states stay on the device unless it `downloads`. */
    bool (*submit)(struct executor *executor, const struct step *step, bool downloads);

    /* With several stages: gives the hidden states of the `rows` that the oldest step wanted. Unless it must
     * `wait`, it gives NULL if they are not there yet. */
    bool (*receive)(struct executor *executor, size_t rows, bool wait, const float **states);

    /* Runs a step through the speculator's layers, and gives all rows' hidden states, or NULL. */
    const float *(*draft)(struct executor *executor, const struct step *step, const float *input);

    /* Starts an LM head on `count` hidden states, or if those are NULL, on these rows of the last step. */
    bool (*submit_head)(struct executor *executor, enum part_kind head, const float *states,
                        const uint32_t *rows, size_t count, bool downloads);

    /* Starts to sample from that head's logits. It may lower `count`, and take only the first requests. */
    bool (*sample)(struct executor *executor, enum part_kind head, const struct sample_request *requests,
                   size_t *count);

    /* Waits for a part. Then the next two give what it downloaded and what it sampled. */
    bool (*wait)(struct executor *executor, enum part_kind part);
    const float *(*output)(struct executor *executor, enum part_kind part);
    const struct sample *(*samples)(struct executor *executor, enum part_kind head);

    /* A list of each rank's worker_report. No step may be in flight. */
    json_t *(*report)(struct executor *executor, const struct capacity *used);

    /* Makes the thread's error say which rank first had a NaN or an infinity. */
    void (*explain_nonfinite)(struct executor *executor);

    /* As recovery_due and recovery_run. Recovering renews the info. */
    bool (*recovery_due)(struct executor *executor, bool idle);
    bool (*recover)(struct executor *executor, bool failed, const atomic_bool *interrupted);
    const char *(*last_fault)(const struct executor *executor);

    /* Goes on with an image for about as long as a full step takes. A failure is no fault. */
    bool (*encode_image)(struct executor *executor, const struct image *image,
                         struct image_encoding *encoding);
};

/* Each kind of executor starts its own struct with this one. */
struct executor {
    const struct executor_backend *backend;
    struct executor_info info;
};
