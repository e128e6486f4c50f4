/* Trains an adapter. Every rank runs the same loop: on all layers and some of each batch, or as a stage
 * of a pipeline. Only rank 0 reads the data and writes files. */
#pragma once

#include "train/dataset.h"
#include "train/optimizer.h"
#include "worker/worker.h"
#include "yoke/train.h"

enum data_kind { DATA_TRAIN, DATA_VALID, DATA_TEST, DATA_KINDS };

struct training {
    struct worker_settings worker; /* its adapter is tested if nothing is trained */
    const char *data, *folder;     /* with the JSONL files, and for the adapter */
    const char *start;             /* an adapter's file to start from, or NULL */
    const char *split;             /* "data", "pipeline", or anything else to choose */
    bool trains, tests, recomputes, in_order;
    uint64_t seed;
    size_t batch, iterations, accumulation;
    size_t validation_period, saving_period;
    size_t batches[DATA_KINDS]; /* the most for an evaluation */
    struct dataset_settings dataset;
    struct lora_init design;
    struct optimizer optimizer;         /* a decay of 0 lasts to the end */
    bool (*should_stop)(void *context); /* on any rank: the run saves a checkpoint, and fails */
    void (*listener)(void *context, const yoke_train_event *event); /* on rank 0 */
    void *context;
};

/* The whole job calls it together. On rank 0, `summary` gets an object with the `split`, the
 * `trainable_parameters`, the `peak_memory` and the `ranks`. Release that after a failure too. */
bool training_run(const struct training *settings, yoke_group *job, json_t **summary);
