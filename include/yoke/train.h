/* Fine-tunes a model on the CPU, as `yoke lora` does: docs/reference/training.md describes the data and the
 * files. Errors and settings work as in yoke.h. */
#ifndef YOKE_TRAIN_H
#define YOKE_TRAIN_H

#include "yoke/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum yoke_train_event_kind {
    YOKE_TRAIN_DATA,    /* the file at `path` was read */
    YOKE_TRAIN_RESUMED, /* from the checkpoint at `path` */
    YOKE_TRAIN_LOSS,    /* of one iteration */
    YOKE_TRAIN_VALIDATION_LOSS,
    YOKE_TRAIN_TEST_LOSS,
    YOKE_TRAIN_SAVED, /* the adapter and a checkpoint, in `path` */
} yoke_train_event_kind;

typedef struct yoke_train_event {
    yoke_train_event_kind kind;
    size_t iteration; /* how many are done */
    const char *path;
    double loss, seconds, learning_rate;
    size_t tokens;                   /* of the iteration, or of the file */
    size_t rows, truncated, dropped; /* of the file: those that are used, were too long, and have no target */
} yoke_train_event;

/* Comments start with the defaults that are not zero. */
typedef struct yoke_train_settings {
    size_t size;
    const char *model, *quantize,
        *quantize_except; /* these and the next two lines as in yoke_load_settings */
    bool precise;
    size_t threads, memory_limit;
    const char *split; /* "auto", "data" or "pipeline" */

    bool train, test;                /* true and false */
    const char *data;                /* a folder with train.jsonl, and any valid.jsonl and test.jsonl */
    const char *adapter_path;        /* "adapters". An empty one tests the model alone */
    const char *resume_adapter_file; /* an adapters.safetensors to start from, or NULL */
    const char *prompt_feature, *completion_feature, *chat_feature,
        *text_feature;     /* NULL: the usual members */
    bool mask_prompt;      /* only the last message is a target */
    size_t max_seq_length; /* 2048 */
    bool in_order;         /* the rows are not shuffled */
    uint64_t seed;

    bool full;         /* trains the layers themselves, and not LoRA factors */
    size_t num_layers; /* 16: the last so many are adapted. SIZE_MAX is all */
    size_t rank;       /* 8 */
    double scale;      /* 20 */
    const char *keys;  /* the matrices to adapt, such as "q_proj,v_proj". NULL is all but routers */

    size_t iterations, batch_size, grad_accumulation_steps; /* 1000, 4 and 1 */
    bool grad_checkpoint;
    const char *optimizer;   /* "adam"; or "adamw" or "sgd" */
    const char *lr_schedule; /* "constant"; or "linear" or "cosine" */
    double learning_rate;    /* 1e-5 */
    double first_learning_rate, last_learning_rate;
    size_t warmup, decay_steps; /* in updates. A decay of 0 lasts to the end */
    double weight_decay;        /* 0.01, for "adamw" */
    double max_grad_norm;       /* 0 does not clip */
    bool no_bias_correction;    /* Adam as mlx-lm runs it */

    size_t steps_per_eval, save_every; /* 200 and 100 */
    size_t val_batches, test_batches;  /* 25 and 500. SIZE_MAX is all */

    /* Any of these may be NULL. Every rank calls the last between iterations: if it returns true on one, all
     * save a checkpoint and fail. */
    void (*on_download)(void *context, const char *file, uint64_t done, uint64_t total);
    void (*on_event)(void *context, const yoke_train_event *event); /* on rank 0 */
    bool (*should_stop)(void *context);
    void *context;
} yoke_train_settings;

YOKE_API void yoke_train_defaults(yoke_train_settings *settings, size_t size);

/* Every rank of a group from yoke_group_join calls it. It goes on from a checkpoint of the same run, if there
 * is one. Rank 0 gets a JSON object with the `split`, the `trainable_parameters`, the `peak_memory` and the
 * `ranks`, and the others an empty one. Release it with yoke_free. */
YOKE_API char *yoke_train(yoke_group *job, const yoke_train_settings *settings);

#ifdef __cplusplus
}
#endif

#endif
