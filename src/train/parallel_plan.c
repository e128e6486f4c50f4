/* Chooses between giving every rank all layers and a pipeline, and that one's stages. All ranks work it out
 * alike. */
#include "plan/partition.h"
#include "train/trainer.h"

/* A layer that learns takes about so many times as long as one that only runs. */
static const double LEARNING_COST = 3;

struct rank_capacity {
    size_t memory, threads;
};

struct parallel_planner {
    struct trainer *trainer;
    size_t ranks, layers;
    struct rank_capacity offers[GROUP_MOST_RANKS];
    double *work;        /* [layers], the last with the LM head */
    size_t rank, needed; /* of what was last found not to fit */
    bool failed;
};

static bool fits(struct parallel_planner *self, size_t rank, size_t later_stages, size_t first, size_t end)
{
    struct train_graph stage_graph;
    size_t bytes = 0;
    self->failed |=
        !train_graph_make(&stage_graph, self->trainer, first, end) ||
        !train_graph_bytes(&stage_graph, self->trainer, later_stages, self->offers[rank].threads, &bytes);
    train_graph_free(&stage_graph);
    if (bytes <= self->offers[rank].memory)
        return true;
    self->rank = rank;
    self->needed = bytes;
    return false;
}

static bool plan_data_parallel(struct parallel_planner *self, struct plan *plan)
{
    *plan = (struct plan){.stages = 1, .tp_size = 1, .bounds = {0, self->layers}};
    for (size_t rank = 0; rank < self->ranks; rank++)
        if (!fits(self, rank, 0, 0, self->layers))
            return false;
    return true;
}

static bool measure_work(struct parallel_planner *self)
{
    const struct model *model = self->trainer->worker.model;
    const struct parameter *parameters = trainer_parameters(self->trainer);
    if (!(self->work = arena_allocate(&self->trainer->arena, self->layers, sizeof *self->work)))
        return false;
    for (size_t layer = 0; layer < self->layers; layer++) {
        struct subgraph part;
        if (!subgraph_trace(&part, model->states[layer],
                            layer + 1 < self->layers ? model->states[layer + 1] : model->logits))
            return false;
        struct cost cost = subgraphs_cost(&part, 1);
        subgraph_free(&part);
        self->work[layer] = (cost.quantized_products + cost.float_products) *
                            (parameters && layer >= parameters->layer ? LEARNING_COST : 1);
    }
    return true;
}

/* Returns whether every stage fits. Otherwise it lowers the limits of the first that does not: with the same
 * or an earlier first layer, that stage can end no later than where it does fit. */
static bool check_stages(struct parallel_planner *self, const size_t *bounds, size_t *limits)
{
    for (size_t rank = 0; rank < self->ranks; rank++) {
        size_t first = bounds[rank], end = bounds[rank + 1];
        while (end > first && !fits(self, rank, self->ranks - 1 - rank, first, end))
            end--;
        if (end == bounds[rank + 1])
            continue;
        for (size_t *limit = limits + rank * (self->layers + 1), i = 0; i <= first; i++)
            limit[i] = smaller(limit[i], end);
        return false;
    }
    return true;
}

/* Memory is found by building a stage's graph, so only the partitions that are tried are measured. */
static bool partition_stages(struct parallel_planner *self, size_t *bounds)
{
    size_t count = self->ranks * (self->layers + 1),
           *limits = arena_allocate(&self->trainer->arena, count, sizeof *limits);
    double speeds[GROUP_MOST_RANKS];
    for (size_t rank = 0; rank < self->ranks; rank++)
        speeds[rank] = (double)self->offers[rank].threads;
    for (size_t i = 0; limits && i < count; i++)
        limits[i] = self->layers;
    do {
        self->failed |= !limits || !partition_balance(self->work, self->layers, 0, speeds, self->ranks,
                                                      limits, 1, bounds);
        if (self->failed || bounds[self->ranks] == 0)
            return false;
    } while (!check_stages(self, bounds, limits));
    return true;
}

static bool plan_pipeline(struct parallel_planner *self, struct plan *plan)
{
    *plan = (struct plan){.stages = self->ranks, .tp_size = 1};
    self->failed |=
        self->ranks > self->layers
            ? !failure_of_all(self->trainer,
                              "a pipeline of %zu ranks needs as many layers, and the model has %zu",
                              self->ranks, self->layers)
            : !measure_work(self);
    return !self->failed && partition_stages(self, plan->bounds);
}

static bool is_asked(const struct trainer *trainer, const char *split)
{
    return trainer->settings->split && strcmp(trainer->settings->split, split) == 0;
}

bool trainer_plan(struct trainer *trainer)
{
    struct worker *worker = &trainer->worker;
    struct parallel_planner self = {trainer, yoke_group_size(trainer->job),
                                    .layers = worker->model->decoder.layers};
    struct rank_capacity own = {worker->memory_limit /
                                    (worker->settings->memory_limit ? 1 : group_local_size(trainer->job)),
                                worker->affinity.threads};
    if (!yoke_group_all_gather(trainer->job, &own, self.offers, sizeof own))
        return false;
    bool ok = (!is_asked(trainer, "pipeline") && plan_data_parallel(&self, &worker->plan)) ||
              (!is_asked(trainer, "data") && plan_pipeline(&self, &worker->plan));
    if (self.failed)
        return false;
    if (!ok)
        return failure_of_all(
            trainer,
            "training does not fit: rank %zu on %s needs %.3g GB, but may use %.3g GB; add ranks, use "
            "--quantize or --grad-checkpoint, or lower --max-seq-length or --num-layers",
            self.rank, group_host(trainer->job, (int)self.rank), (double)self.needed / 1e9,
            (double)self.offers[self.rank].memory / 1e9);
    size_t rank = yoke_group_rank(trainer->job);
    trainer->replicas = self.ranks / worker->plan.stages;
    trainer->replica = rank / worker->plan.stages;
    trainer->place = rank % worker->plan.stages;
    return true;
}
