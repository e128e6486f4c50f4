#include "worker/runner.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"
#include "comm/group.h"
#include "worker/protocol.h"

static const double WAIT_SECONDS = 0.1; /* between looks at the job */

struct runner {
    struct runner_settings settings;
    struct program *program;
    const struct device_info *info;
    yoke_group *peers;
    struct buffer message;
    size_t synchronisations;
    struct cost cost;
    struct footprint footprint;
    struct work work;
    struct profile *profile; /* or NULL */
    enum activity activity;
};

static bool send_floats(struct runner *runner, int peer, enum message_kind kind, const float *floats,
                        size_t count)
{
    return write_words(&runner->message, kind, floats, count) &&
           group_send(runner->peers, peer, runner->message.data, runner->message.size);
}

static bool gather_logits(struct runner *runner, const struct collective *collective)
{
    size_t rows = collective->rows, vocabulary = runner->settings.program.vocabulary, column = 0;
    if (yoke_group_rank(runner->peers) > 0)
        return send_floats(runner, 0, MESSAGE_LOGITS, collective->items, rows * collective->count);
    for (int rank = 0; rank < yoke_group_size(runner->peers); rank++) {
        if (rank > 0 && !group_receive(runner->peers, rank, &runner->message, INFINITY))
            return false;
        size_t count = rank ? message_words(&runner->message) / larger(rows, 1) : collective->count;
        const float *logits =
            rank ? read_words(&runner->message, MESSAGE_LOGITS, rows * count) : collective->items;
        if (!logits)
            return false;
        for (size_t row = 0; column + count <= vocabulary && row < rows; row++)
            memcpy(collective->gathered + row * vocabulary + column, logits + row * count,
                   count * sizeof *logits);
        column += count;
    }
    return column == vocabulary ||
           failure("the ranks sent %zu logits for a vocabulary of %zu", column, vocabulary);
}

static bool broadcast(struct runner *runner, const struct collective *collective)
{
    if (yoke_group_rank(runner->peers) == 0) {
        for (int rank = 1; rank < yoke_group_size(runner->peers); rank++)
            if (!send_floats(runner, rank, MESSAGE_TOKENS, collective->items, collective->count))
                return false;
        return true;
    }
    if (!group_receive(runner->peers, 0, &runner->message, INFINITY))
        return false;
    const float *words = read_words(&runner->message, MESSAGE_TOKENS, collective->count);
    return words && memcpy(collective->items, words, collective->count * sizeof *words);
}

static bool run_collective(void *context, const struct collective *collective)
{
    struct runner *runner = context;
    float *items = collective->items;
    size_t count = collective->count;
    if (!runner->peers)
        return failure("a step came before the ranks of its stage had met");
    switch (collective->kind) {
    case COLLECTIVE_ALL_REDUCE:
        return yoke_group_all_sum(runner->peers, items, items, count, YOKE_F32);
    case COLLECTIVE_ALL_GATHER:
        return yoke_group_all_gather(runner->peers, items + yoke_group_rank(runner->peers) * count, items,
                                     count * sizeof *items);
    case COLLECTIVE_GATHER_LOGITS:
        return gather_logits(runner, collective);
    case COLLECTIVE_BROADCAST:
        break;
    }
    return broadcast(runner, collective);
}

/* Rank 0 must hear of such numbers before it sees them. */
static void report_nonfinite(void *context)
{
    struct heartbeat *heartbeat = ((struct runner *)context)->settings.heartbeat;
    heartbeat_watchdog(heartbeat)->nonfinite++;
    heartbeat_publish(heartbeat, NULL);
}

struct runner *runner_create(struct device *device, const struct subgraph *part,
                             const struct runner_settings *settings)
{
    struct runner *runner = allocate(1, sizeof *runner);
    if (!runner)
        return NULL;
    *runner = (struct runner){*settings, .info = device_info(device), .cost = subgraphs_cost(part, 1)};
    struct program_settings *program = &runner->settings.program;
    program->collectives =
        (struct collectives){run_collective, settings->reports_nonfinite ? report_nonfinite : NULL, runner};
    if (device_footprint(&runner->info->traits, part, program->capacity.rows, &runner->footprint) &&
        device_load(device, part) && (runner->program = program_create(device, part, program)))
        return runner;
    runner_free(runner);
    return NULL;
}

void runner_free(struct runner *runner)
{
    if (!runner)
        return;
    program_free(runner->program);
    buffer_free(&runner->message);
    free(runner);
}

void runner_connect(struct runner *runner, yoke_group *peers)
{
    runner->peers = peers;
}

struct program *runner_program(const struct runner *runner)
{
    return runner->program;
}

void runner_observe(struct runner *runner, struct profile *profile, enum activity activity)
{
    runner->profile = profile;
    runner->activity = activity;
    program_observe(runner->program, activity == ACTIVITY_LAYERS ? profile_event : profile_ignore, profile);
}

struct work runner_work(const struct runner *runner)
{
    return runner->work;
}

size_t runner_synchronisations(const struct runner *runner)
{
    return runner ? runner->synchronisations : 0;
}

bool runner_submit(struct runner *runner, const struct submission *submission)
{
    double began = profile_begin(runner->profile);
    size_t waited = runner->info->synchronisations;
    if (!program_submit(runner->program, submission))
        return false;
    runner->synchronisations = runner->info->synchronisations - waited;
    profile_end(runner->profile, runner->activity, began, submission->step->rows);
    work_add(&runner->work, &runner->cost, submission->step, runner->footprint.page, runner->footprint.slot);
    return true;
}

bool runner_sample(struct runner *runner, const struct sample_request *requests, size_t *count)
{
    double began = profile_begin(runner->profile);
    size_t waited = runner->info->synchronisations;
    bool ok = program_sample(runner->program, requests, count);
    runner->synchronisations += runner->info->synchronisations - waited;
    profile_end(runner->profile, ACTIVITY_SAMPLING, began, *count);
    return ok;
}

bool runner_wait(struct runner *runner)
{
    const struct watchdog *watchdog = heartbeat_watchdog(runner->settings.heartbeat);
    size_t waited = runner->info->synchronisations;
    double patience = runner->settings.stall_seconds, stalled = 0;
    for (bool done = false;;) {
        uint64_t progress = watchdog ? watchdog->progress : 0;
        if (!program_wait(runner->program, clock_now() + WAIT_SECONDS, &done))
            return false;
        if (done)
            break;
        if (watchdog && watchdog->called_off)
            return failure("the work was called off");
        stalled = watchdog && watchdog->progress != progress ? 0 : stalled + WAIT_SECONDS;
        if (patience && stalled > patience)
            return failure("%s has made no progress for %.0f s", runner->info->name, patience);
    }
    runner->synchronisations += runner->info->synchronisations - waited;
    return true;
}

const float *runner_output(struct runner *runner)
{
    return runner_wait(runner) ? program_output(runner->program) : NULL;
}
