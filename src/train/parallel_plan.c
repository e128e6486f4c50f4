/* Chooses between giving every rank all layers and a pipeline, and that one's stages. All ranks work it out
 * alike. */
#include <math.h>

#include "train/trainer.h"

/* A layer that learns takes about so many times as long as one that only runs. */
static const double LEARNING_COST = 3;

/* Each time that the last stage does not fit, the others may take so much more than their share. */
static const double SLACK_GROWTH = 1.25, MOST_SLACK = 1000;

struct rank_capacity {
    size_t memory, threads;
};

struct arranger {
    struct trainer *trainer;
    size_t ranks, layers;
    struct rank_capacity offers[GROUP_MOST_RANKS];
    double *work;        /* [layers + 1]: of all that is before each layer, and then of everything */
    size_t rank, needed; /* of what was last found not to fit */
    bool failed;
};

static bool fits(struct arranger *self, size_t rank, size_t later_stages, size_t first, size_t end)
{
    struct train_graph section;
    size_t bytes = 0;
    self->failed |= !section_make(&section, self->trainer, first, end) ||
                    !section_bytes(&section, self->trainer, later_stages, self->offers[rank].threads, &bytes);
    section_free(&section);
    if (bytes <= self->offers[rank].memory)
        return true;
    self->rank = rank;
    self->needed = bytes;
    return false;
}

static bool arrange_copies(struct arranger *self, struct plan *plan)
{
    *plan = (struct plan){.stages = 1, .width = 1, .bounds = {0, self->layers}};
    for (size_t rank = 0; rank < self->ranks; rank++)
        if (!fits(self, rank, 0, 0, self->layers))
            return false;
    return true;
}

static bool measure_work(struct arranger *self)
{
    const struct model *model = self->trainer->worker.model;
    const struct parameter *parameters = trainer_parameters(self->trainer);
    if (!(self->work = arena_allocate(&self->trainer->arena, self->layers + 1, sizeof *self->work)))
        return false;
    for (size_t layer = 0; layer < self->layers; layer++) {
        struct subgraph part;
        if (!subgraph_trace(&part, model->states[layer],
                            layer + 1 < self->layers ? model->states[layer + 1] : model->logits))
            return false;
        struct cost cost = subgraphs_cost(&part, 1);
        subgraph_free(&part);
        self->work[layer + 1] =
            self->work[layer] + (cost.quantized_products + cost.float_products) *
                                    (parameters && layer >= parameters->layer ? LEARNING_COST : 1);
    }
    return true;
}

/* Each stage takes its share of the work that is left, by its threads, as far as its memory allows. */
static bool try_stages(struct arranger *self, double slack, size_t *bounds)
{
    const double *work = self->work;
    for (size_t rank = 0; rank < self->ranks; rank++) {
        size_t later = self->ranks - 1 - rank, first = bounds[rank], end = later ? first + 1 : self->layers,
               threads = 0;
        for (size_t other = rank; other < self->ranks; other++)
            threads += self->offers[other].threads;
        double goal = work[first] + slack * (work[self->layers] - work[first]) *
                                        (double)self->offers[rank].threads / (double)threads;
        while (end + later < self->layers && work[end] + work[end + 1] < 2 * goal)
            end++;
        while (!fits(self, rank, later, first, end))
            if (!later || --end == first)
                return false;
        bounds[rank + 1] = end;
    }
    return true;
}

static bool arrange_stages(struct arranger *self, struct plan *plan)
{
    *plan = (struct plan){.stages = self->ranks, .width = 1};
    self->failed |=
        self->ranks > self->layers
            ? !failure_of_all(self->trainer,
                              "a pipeline of %zu ranks needs as many layers, and the model has %zu",
                              self->ranks, self->layers)
            : !measure_work(self);
    for (int attempt = 0; pow(SLACK_GROWTH, attempt) < MOST_SLACK && !self->failed; attempt++)
        if (try_stages(self, pow(SLACK_GROWTH, attempt), plan->bounds))
            return true;
    return false;
}

static bool is_asked(const struct trainer *trainer, const char *split)
{
    return trainer->settings->split && strcmp(trainer->settings->split, split) == 0;
}

bool trainer_arrange(struct trainer *trainer)
{
    struct worker *worker = &trainer->worker;
    struct arranger self = {trainer, yoke_group_size(trainer->job), .layers = worker->model->decoder.layers};
    struct rank_capacity own = {worker->memory_limit /
                                    (worker->settings->memory_limit ? 1 : group_local_size(trainer->job)),
                                worker->affinity.threads};
    if (!yoke_group_all_gather(trainer->job, &own, self.offers, sizeof own))
        return false;
    bool ok = (!is_asked(trainer, "pipeline") && arrange_copies(&self, &worker->plan)) ||
              (!is_asked(trainer, "data") && arrange_stages(&self, &worker->plan));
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
