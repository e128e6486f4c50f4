#include "engine/runner.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/system.h"
#include "cluster/plan.h"

/* Follows the numbers through one run. */
struct inspection {
    struct vigil *vigil; /* or NULL */
    bool spoiled;
};

/* A thread that does one exchange at a time. */
struct carrier {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool started, stopping;
    yoke_group *peers;
    struct inspection *inspection;
    struct exchange exchange; /* without items when idle */
    double began, ended;      /* the latest, until that is recorded */
    char error[ERROR_CAPACITY];
};

struct runner {
    const struct part *part;
    const struct device_facts *facts;
    size_t synchronisations;
    struct program *halves[2]; /* the first also runs whole steps */
    struct carrier carrier;
    struct inspection inspection;
    struct cost cost;
    struct footprint footprint;
    struct effort effort;
    struct profile *profile; /* or NULL */
    enum activity activity;
    struct run runs[]; /* [rows + 1] */
};

static void inspect(struct inspection *inspection, const float *items, size_t count, bool own)
{
    if (!inspection->vigil || inspection->spoiled || all_finite(items, count))
        return;
    inspection->spoiled = true;
    inspection->vigil->spoiled += own;
}

static bool carry_out(yoke_group *peers, struct exchange exchange, struct inspection *inspection)
{
    const float *own = exchange.items + (exchange.gathers ? yoke_group_rank(peers) * exchange.count : 0);
    inspect(inspection, own, exchange.count, true);
    bool ok = exchange.gathers
                  ? yoke_group_all_gather(peers, own, exchange.items, exchange.count * sizeof *own)
                  : yoke_group_all_sum(peers, own, exchange.items, exchange.count, YOKE_F32);
    inspect(inspection, exchange.items, exchange.count * (exchange.gathers ? yoke_group_size(peers) : 1),
            false);
    return ok;
}

static void *carry_when_asked(void *argument)
{
    struct carrier *carrier = argument;
    pthread_mutex_lock(&carrier->lock);
    while (!carrier->stopping) {
        if (!carrier->exchange.items) {
            pthread_cond_wait(&carrier->changed, &carrier->lock);
            continue;
        }
        pthread_mutex_unlock(&carrier->lock);
        carrier->began = clock_now();
        if (!carry_out(carrier->peers, carrier->exchange, carrier->inspection))
            error_copy(carrier->error);
        carrier->ended = clock_now();
        pthread_mutex_lock(&carrier->lock);
        carrier->exchange.items = NULL;
        pthread_cond_signal(&carrier->changed);
    }
    pthread_mutex_unlock(&carrier->lock);
    return NULL;
}

/* Waits for the exchange under way, which has the group's deadline, and begins the next if it has items. */
static bool hand_over(struct carrier *carrier, struct exchange next, struct profile *profile)
{
    double start = profile_begin(profile);
    pthread_mutex_lock(&carrier->lock);
    while (carrier->exchange.items)
        pthread_cond_wait(&carrier->changed, &carrier->lock);
    if (carrier->ended) {
        profile_add(profile, ACTIVITY_CARRYING, carrier->began, carrier->ended, 0);
        profile_end(profile, ACTIVITY_EXCHANGE, start, 0);
    }
    carrier->ended = 0;
    bool ok = !carrier->error[0] || failure("%s", carrier->error);
    carrier->exchange = ok ? next : (struct exchange){0};
    pthread_cond_signal(&carrier->changed);
    pthread_mutex_unlock(&carrier->lock);
    return ok;
}

struct runner *runner_create(struct device *device, const struct part *part, const struct capacity *capacity,
                             struct vigil *vigil)
{
    struct runner *runner = allocate(1, sizeof *runner + (capacity->rows + 1) * sizeof *runner->runs);
    if (!runner)
        return NULL;
    struct carrier *carrier = &runner->carrier;
    struct capacity half = *capacity;
    half.rows = half_capacity(part, capacity->rows);
    runner->part = part;
    runner->facts = device_facts(device);
    runner->inspection.vigil = vigil;
    carrier->inspection = &runner->inspection;
    runner->cost = parts_cost(part, 1);
    pthread_mutex_init(&carrier->lock, NULL);
    pthread_cond_init(&carrier->changed, NULL);
    if (device_footprint(&runner->facts->traits, part, capacity->rows, &runner->footprint) &&
        device_load(device, part) && (runner->halves[0] = program_create(device, part, capacity, NULL)) &&
        (half.rows == 0 ||
         ((runner->halves[1] = program_create(device, part, &half, runner->halves[0])) &&
          (carrier->started = system_start_thread(&carrier->thread, carry_when_asked, carrier)))))
        return runner;
    runner_free(runner);
    return NULL;
}

void runner_free(struct runner *runner)
{
    if (!runner)
        return;
    struct carrier *carrier = &runner->carrier;
    pthread_mutex_lock(&carrier->lock);
    carrier->stopping = true;
    pthread_cond_signal(&carrier->changed);
    pthread_mutex_unlock(&carrier->lock);
    if (carrier->started)
        pthread_join(carrier->thread, NULL);
    pthread_cond_destroy(&carrier->changed);
    pthread_mutex_destroy(&carrier->lock);
    program_free(runner->halves[1]);
    program_free(runner->halves[0]);
    free(runner);
}

struct program *runner_program(const struct runner *runner)
{
    return runner->halves[0];
}

void runner_observe(struct runner *runner, struct profile *profile, enum activity activity)
{
    runner->profile = profile;
    runner->activity = activity;
    for (size_t half = 0; activity == ACTIVITY_LAYERS && half < 2 && runner->halves[half]; half++)
        program_observe(runner->halves[half], profile_operation, profile);
}

struct effort runner_effort(const struct runner *runner)
{
    return runner->effort;
}

size_t runner_synchronisations(const struct runner *runner)
{
    return runner ? runner->synchronisations : 0;
}

/* The rows of a step from `first` up to `end`, with their runs in `runs`. */
static struct step rows_of(const struct step *step, size_t first, size_t end, struct run *runs)
{
    struct step some = {
        .rows = end - first, .tokens = step->tokens ? step->tokens + first : NULL, .runs = runs};
    for (size_t i = 0, row = 0; i < step->run_count; row += step->runs[i++].count) {
        size_t from = larger(row, first), to = smaller(row + step->runs[i].count, end);
        if (from >= to)
            continue;
        struct run *run = &runs[some.run_count++];
        *run = step->runs[i];
        run->position += from - row;
        run->count = to - from;
        run->restored = from == row ? run->restored : 0;
    }
    return some;
}

static bool start(const struct runner *runner, size_t half, const struct step *step, const float *input,
                  size_t first_row)
{
    size_t width = input ? shape_items(&runner->part->input->shape) : 0;
    if (input)
        memcpy(program_input(runner->halves[half]), input + first_row * width,
               step->rows * width * sizeof *input);
    return program_start(runner->halves[half], step);
}

/* The first half is always a turn ahead, so the second finds its keys and states in the cache. */
static bool run_halves(struct runner *runner, yoke_group *peers, const struct step *step, const float *input)
{
    size_t middle = (step->rows + HALF_UNIT) / 2 / HALF_UNIT * HALF_UNIT;
    struct step first = rows_of(step, 0, middle, runner->runs);
    struct step second = rows_of(step, middle, step->rows, runner->runs + first.run_count);
    if (!start(runner, 0, &first, input, 0) || !start(runner, 1, &second, input, middle))
        return false;
    runner->carrier.peers = peers;
    for (size_t half = 0, finished = 0; finished < 2; half ^= 1) {
        struct exchange exchange;
        bool advanced = program_advance(runner->halves[half], &exchange);
        if (!hand_over(&runner->carrier, exchange, runner->profile) || !advanced)
            return false;
        finished += !exchange.items;
    }
    size_t width = shape_items(&runner->part->output->shape);
    memcpy(program_output(runner->halves[0]) + middle * width, program_output(runner->halves[1]),
           second.rows * width * sizeof(float));
    return true;
}

static bool run_whole(struct runner *runner, yoke_group *peers, const struct step *step, const float *input)
{
    bool ok = start(runner, 0, step, input, 0);
    for (struct exchange exchange;
         ok && (ok = program_advance(runner->halves[0], &exchange)) && exchange.items;) {
        double began = profile_begin(runner->profile);
        if (!carry_out(peers, exchange, &runner->inspection))
            return false;
        profile_end(runner->activity == ACTIVITY_LAYERS ? runner->profile : NULL, ACTIVITY_EXCHANGE, began,
                    0);
    }
    return ok;
}

const float *runner_run(struct runner *runner, yoke_group *peers, const struct step *step, const float *input)
{
    bool halved = runner->halves[1] && step->rows >= 2 * HALF_UNIT;
    double began = profile_begin(runner->profile);
    const struct part *part = runner->part;
    size_t waited = runner->facts->synchronisations;
    runner->inspection.spoiled = false;
    inspect(&runner->inspection, input, input ? step->rows * shape_items(&part->input->shape) : 0, false);
    if (!(halved ? run_halves : run_whole)(runner, peers, step, input))
        return NULL;
    inspect(&runner->inspection, program_output(runner->halves[0]),
            step->rows * shape_items(&part->output->shape), true);
    runner->synchronisations = runner->facts->synchronisations - waited;
    profile_end(runner->profile, runner->activity, began, step->rows);
    effort_add(&runner->effort, &runner->cost, step, runner->footprint.page, runner->footprint.slot);
    return program_output(runner->halves[0]);
}
