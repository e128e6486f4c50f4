#include "train/training.h"

#include <math.h>

#include "base/json.h"
#include "base/system.h"
#include "train/trainer.h"

struct batch_loader {
    struct example *examples; /* of the latest batch */
    size_t *order, epoch;     /* that it ended in */
};

struct counts {
    size_t tokens, targets;
};

static struct counts counts_of(const struct example *examples, size_t count)
{
    struct counts counts = {0};
    for (size_t i = 0; i < count; i++) {
        counts.tokens += examples[i].count - 1;
        counts.targets += examples[i].count - examples[i].first_target;
    }
    return counts;
}

/* Fails if a rank was interrupted. The gradient since the last update is dropped, and what came before saved.
 */
static bool check_interruption(struct trainer *trainer)
{
    const struct training *settings = trainer->settings;
    int32_t interrupted = settings->should_stop && settings->should_stop(settings->context);
    if (!yoke_group_all_max(trainer->job, &interrupted, &interrupted, 1, YOKE_I32))
        return false;
    if (!interrupted)
        return true;
    bool unfinished = settings->trains && trainer->iteration < settings->iterations;
    trainer->iteration -= trainer->iteration % settings->accumulation;
    if (!unfinished || trainer->iteration == 0)
        return failure_of_all(trainer, "interrupted");
    return trainer_save(trainer, false) &&
           failure_of_all(trainer, "interrupted; the same command goes on from there");
}

/* Batch by batch, so that no stage gets far ahead. */
static bool evaluate(struct trainer *trainer, enum data_kind kind)
{
    const struct dataset *dataset = &trainer->data[kind];
    size_t batch = trainer->settings->batch,
           count = smaller(dataset->count, smaller(trainer->settings->batches[kind], dataset->count) * batch);
    double start = clock_now(), sum = 0, loss;
    for (size_t first = 0; first < count; first += batch, sum += loss)
        if (!check_interruption(trainer) ||
            !trainer_forward_backward(trainer, dataset, dataset->examples + first,
                                      smaller(batch, count - first), 0, &loss))
            return false;
    if (!isfinite(sum))
        return failure_of_all(trainer, "the loss is NaN or Inf; the weights or the adapter may be damaged");
    if (count)
        trainer_tell(trainer, (yoke_train_event){
                                  kind == DATA_VALID ? YOKE_TRAIN_VALIDATION_LOSS : YOKE_TRAIN_TEST_LOSS,
                                  .loss = sum / (double)counts_of(dataset->examples, count).targets,
                                  .seconds = clock_now() - start});
    return true;
}

/* A batch is a function of its number, so a run resumes from that alone. */
static void draw_batch(const struct trainer *trainer, struct batch_loader *feed)
{
    const struct training *settings = trainer->settings;
    const struct dataset *dataset = &trainer->data[DATA_TRAIN];
    for (size_t i = 0; i < settings->batch; i++) {
        size_t turn = trainer->iteration * settings->batch + i, place = turn % dataset->count;
        if (feed->epoch != turn / dataset->count)
            dataset_shuffle(dataset, settings->seed, feed->epoch = turn / dataset->count, feed->order);
        feed->examples[i] = dataset->examples[settings->in_order ? place : feed->order[place]];
    }
}

static bool update(struct trainer *trainer, size_t done)
{
    size_t count = trainer->stage_graph.parameters;
    float *gradient = trainer->states + STATE_GRADIENT * count;
    if (trainer->replicas > 1 && !yoke_group_all_sum(trainer->job, gradient, gradient, count, YOKE_F32))
        return false;
    double squares = optimizer_squares(trainer->states, count);
    if (trainer->replicas == 1 && !yoke_group_all_sum(trainer->job, &squares, &squares, 1, YOKE_F64))
        return false;
    if (!isfinite(squares))
        return failure_of_all(
            trainer,
            "the gradient of iteration %zu is NaN or Inf; lower --learning-rate, or set --max-grad-norm",
            trainer->iteration);
    optimizer_update(&trainer->optimizer, done, sqrt(squares), trainer->states, count);
    return trainer_refresh(trainer);
}

static bool iterate(struct trainer *trainer, struct batch_loader *feed)
{
    const struct training *settings = trainer->settings;
    size_t done = trainer->iteration / settings->accumulation, first = done * settings->accumulation,
           together = smaller(settings->accumulation, settings->iterations - first);
    double start = clock_now(), loss;
    draw_batch(trainer, feed);
    struct counts counts = counts_of(feed->examples, settings->batch);
    if (!trainer_forward_backward(trainer, &trainer->data[DATA_TRAIN], feed->examples, settings->batch,
                                  1 / (float)(counts.targets * together), &loss) ||
        (++trainer->iteration == first + together && !update(trainer, done)))
        return false;
    if (!isfinite(loss))
        return failure_of_all(trainer, "the loss of iteration %zu is NaN or Inf; lower --learning-rate",
                              trainer->iteration);
    trainer_tell(trainer, (yoke_train_event){YOKE_TRAIN_LOSS, .loss = loss / (double)counts.targets,
                                             .seconds = clock_now() - start, .tokens = counts.tokens,
                                             .learning_rate = optimizer_rate(&trainer->optimizer, done)});
    return true;
}

/* A checkpoint waits for the next update, so that it need not hold a gradient. */
static bool train(struct trainer *trainer)
{
    const struct training *settings = trainer->settings;
    struct batch_loader feed = {
        arena_allocate(&trainer->arena, settings->batch, sizeof *feed.examples),
        arena_allocate(&trainer->arena, trainer->data[DATA_TRAIN].count, sizeof *feed.order), SIZE_MAX};
    bool ok = feed.examples && feed.order && (trainer->iteration || evaluate(trainer, DATA_VALID)),
         due = false;
    while (ok && trainer->iteration < settings->iterations &&
           (ok = check_interruption(trainer) && iterate(trainer, &feed))) {
        bool last = trainer->iteration == settings->iterations;
        due |= trainer->iteration % settings->saving_period == 0;
        if (last || (due && trainer->iteration % settings->accumulation == 0)) {
            ok = trainer_save(trainer, last);
            due = false;
        }
        if (ok && (last || trainer->iteration % settings->validation_period == 0))
            ok = evaluate(trainer, DATA_VALID);
    }
    return ok;
}

static json_t *summarise(const struct trainer *trainer)
{
    const struct plan *plan = &trainer->worker.plan;
    uint64_t peak = system_peak_memory(), peaks[GROUP_MOST_RANKS];
    if (!yoke_group_all_gather(trainer->job, &peak, peaks, sizeof peak))
        return NULL;
    json_t *ranks = json_new_array();
    for (int rank = 0; rank < yoke_group_size(trainer->job); rank++) {
        const size_t *bounds = plan->bounds + rank % plan->stages;
        peak = peaks[rank] > peak ? peaks[rank] : peak;
        json_array_append_new(
            ranks, json_pack("{s:o, s:I, s:I, s:f}", "host", json_of_text(group_host(trainer->job, rank)),
                             "first_layer", (json_int_t)bounds[0], "layers",
                             (json_int_t)(bounds[1] - bounds[0]), "peak_memory", (double)peaks[rank] / 1e9));
    }
    size_t trainable = 0;
    for (const struct parameter *parameter = trainer_parameters(trainer); parameter;
         parameter = parameter->next)
        trainable += parameter_items(parameter);
    json_t *summary = json_pack("{s:s, s:I, s:f, s:o}", "split", plan->stages > 1 ? "pipeline" : "data",
                                "trainable_parameters", (json_int_t)trainable, "peak_memory",
                                (double)peak / 1e9, "ranks", ranks);
    if (!summary)
        error_set("out of memory");
    return summary;
}

bool training_run(const struct training *settings, yoke_group *job, json_t **summary)
{
    struct trainer trainer;
    *summary = NULL;
    bool ok = trainer_open(&trainer, settings, job) && (!settings->trains || train(&trainer)) &&
              evaluate(&trainer, DATA_TEST) && (*summary = summarise(&trainer));
    return trainer_close(&trainer, ok);
}
