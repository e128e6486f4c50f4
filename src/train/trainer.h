/* Inside training: what one rank has, and what the files of this folder do with it. */
#pragma once

#include "comm/group.h"
#include "device/host_program.h"
#include "train/training.h"

enum {
    MOST_RUNS = 16,  /* examples in a step */
    LOSS_ROWS = 128, /* that the head takes at once */
};

/* Some layers, with the backward pass through them. */
struct train_graph {
    size_t first, end;
    bool learns, sends_gradient; /* whether it has parameters, and whether earlier layers do */
    bool ends;                   /* it has the head */
    size_t parameters;           /* floats */
    struct rank_shard forward;
    struct graph *graphs[2];
    struct subgraph layers, head; /* as gradient_trace makes them */
};

/* A step, and the program that keeps its activations until its gradient comes. */
struct microbatch {
    struct host_program *program;
    struct step step;
    struct seq_chunk chunks[MOST_RUNS];
    int32_t *tokens, *targets; /* [rows]; a target may be -1 for none */
    float *boundary;           /* [rows][hidden]: the layers' result, and then its gradient */
};

struct trainer {
    const struct training *settings;
    struct worker_settings worker_settings;
    struct optimizer optimizer;
    yoke_group *job;
    struct worker worker; /* its plan has one stage if each rank has all layers */
    struct dataset data[DATA_KINDS];
    size_t place;             /* of this rank's stage */
    size_t replica, replicas; /* this rank's turn among those with the same layers */
    struct capacity capacity;
    struct train_graph stage_graph;
    struct host_program *head;
    struct microbatch *passes;
    size_t microbatch_count;
    uint32_t *pages;       /* 0, 1, 2 and so on */
    float *states;         /* as optimizer_update takes them */
    size_t iteration;      /* how many are done */
    int folder_lock;       /* on rank 0: a descriptor of the adapter's folder, or -1 */
    bool failed_alike;     /* every rank has found the same error */
    json_t *start_hash;    /* of the adapter to start from, or null; NULL until it is needed */
    struct buffer message; /* for the pipeline */
    struct arena arena;
};

/* Free a stage graph after a failure too. */
bool train_graph_make(struct train_graph *stage_graph, const struct trainer *trainer, size_t first,
                      size_t end);
void train_graph_free(struct train_graph *stage_graph);

/* How many steps a stage has under way at once. */
size_t train_graph_microbatches(const struct train_graph *stage_graph, const struct trainer *trainer,
                                size_t later_stages);

/* All that a rank needs for it. */
bool train_graph_bytes(const struct train_graph *stage_graph, const struct trainer *trainer,
                       size_t later_stages, size_t threads, size_t *bytes);

/* Has the device take the parameters as they now are. */
bool trainer_refresh(struct trainer *trainer);

/* The rest are collectives. Close it after a failure too. That takes how all went, and a rank that only
 * heard of rank 0's failure has nothing to report. */
bool trainer_open(struct trainer *trainer, const struct training *settings, yoke_group *job);
bool trainer_close(struct trainer *trainer, bool ok);

/* Settles the plan, and each rank's place in it. */
bool trainer_plan(struct trainer *trainer);

/* Gives the sum of the losses of some examples. Unless `weight` is 0, it adds so much of the gradient of each
 * token's loss to this rank's. */
bool trainer_forward_backward(struct trainer *trainer, const struct dataset *dataset,
                              const struct example *examples, size_t count, float weight, double *loss);

/* On rank 0: takes the adapter's folder for this run, unless that would replace another adapter. */
bool trainer_claim_folder(struct trainer *trainer);

/* Sets the parameters: from an unfinished run's checkpoint, from the adapter to start with, or anew. */
bool trainer_restore(struct trainer *trainer);

/* Writes the adapter, and a checkpoint unless it is `done`. */
bool trainer_save(struct trainer *trainer, bool done);

/* As failure, for what every rank finds, and so only rank 0 reports. */
#define failure_of_all(trainer, ...) ((trainer)->failed_alike = true, failure(__VA_ARGS__))

static inline void trainer_tell(const struct trainer *trainer, yoke_train_event report)
{
    report.iteration = trainer->iteration;
    if (yoke_group_rank(trainer->job) == 0)
        trainer->settings->listener(trainer->settings->context, &report);
}

/* The first of a new adapter's, or NULL. */
static inline struct parameter *trainer_parameters(const struct trainer *trainer)
{
    return trainer->worker.adapter ? trainer->worker.adapter->parameters : NULL;
}
