#include "cli/bench_phase.h"

#include <math.h>

#include "base/json.h"

enum { ALIGNING_ROUNDS = 16 };

const json_t *reading_of(const struct readings *readings, size_t rank, const char *key)
{
    return json_member(json_array_get(readings->reports, rank), key);
}

static double clock_of(const struct readings *readings, size_t rank)
{
    return json_number_value(reading_of(readings, rank, "clock"));
}

static bool take_readings(struct readings *readings, struct scheduler *scheduler)
{
    json_decref(readings->reports);
    return (readings->reports = scheduler_report(scheduler));
}

/* A rank reads its clock between the question and the answer, which bounds its lead from both sides. Where
 * the bounds allow it there is none, so that ranks on one machine are aligned exactly. */
static bool align_clocks(struct readings *readings, struct scheduler *scheduler)
{
    size_t ranks = json_array_size(readings->reports);
    double least[GROUP_MOST_RANKS], most[GROUP_MOST_RANKS];
    struct readings round = {0};
    for (size_t i = 0; i < ALIGNING_ROUNDS; i++) {
        double asked = clock_now();
        if (!take_readings(&round, scheduler))
            return false;
        double answered = clock_now();
        for (size_t rank = 1; rank < ranks; rank++) {
            least[rank] = fmax(i ? least[rank] : -INFINITY, clock_of(&round, rank) - answered);
            most[rank] = fmin(i ? most[rank] : INFINITY, clock_of(&round, rank) - asked);
        }
    }
    json_decref(round.reports);
    for (size_t rank = 1; rank < ranks; rank++) {
        double ahead = least[rank] <= 0 && most[rank] >= 0 ? 0 : (least[rank] + most[rank]) / 2;
        readings->ahead[rank] = ahead;
        readings->doubt = fmax(readings->doubt, fmax(fabs(most[rank] - ahead), fabs(ahead - least[rank])));
    }
    return true;
}

static bool is_profiled(const struct scheduler *scheduler)
{
    return executor_leader(scheduler->executor)->worker.profile;
}

bool phase_begin(struct bench_phase *phase, struct scheduler *scheduler)
{
    struct readings *before = &phase->before;
    bool ok =
        take_readings(before, scheduler) &&
        (!is_profiled(scheduler) || (align_clocks(before, scheduler) && take_readings(before, scheduler)));
    phase->start = clock_now();
    return ok;
}

bool phase_end(struct bench_phase *phase, struct scheduler *scheduler)
{
    phase->end = clock_now();
    return take_readings(&phase->after, scheduler) &&
           (!is_profiled(scheduler) || align_clocks(&phase->after, scheduler));
}

void phase_free(struct bench_phase *phase)
{
    json_decref(phase->before.reports);
    json_decref(phase->after.reports);
}

double phase_time(const struct bench_phase *phase, size_t rank, double time)
{
    double first = clock_of(&phase->before, rank), last = clock_of(&phase->after, rank);
    double drift = phase->after.ahead[rank] - phase->before.ahead[rank];
    return time - phase->before.ahead[rank] - (last > first ? drift * (time - first) / (last - first) : 0);
}
