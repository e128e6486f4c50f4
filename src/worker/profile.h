/* Where one rank's time goes. One thread at a time may use a profile. */
#pragma once

#include "base/json.h"
#include "base/system.h"
#include "device/device.h"

enum activity {
    ACTIVITY_LAYERS, /* a step, with its operations and exchanges */
    ACTIVITY_HEAD,
    ACTIVITY_SAMPLING,
    ACTIVITY_EXCHANGE, /* as long as it holds a step up, which includes waiting for slower ranks */
    ACTIVITY_CARRYING, /* an exchange on a second thread, beside the step */
    ACTIVITY_GPU,      /* the layers' operations, where ggml runs them */
    ACTIVITIES,
};

/* Totals count everything, but at most `most_events` are kept singly. What happens within steps may fill half
 * of that room, so that steps are still seen long after. */
struct profile *profile_create(const struct graph *graph, size_t most_events);
void profile_free(struct profile *profile); /* takes NULL too */

/* Both are a program_observer. The second only makes a GPU's submissions wait, so that they can be timed. */
void profile_event(void *profile, const struct program_event *event);
void profile_ignore(void *profile, const struct program_event *event);

/* These three do nothing without a profile. `rows` is 0 where it does not apply. */
void profile_add(struct profile *profile, enum activity activity, double start, double end, size_t rows);

static inline double profile_begin(const struct profile *profile)
{
    return profile ? clock_now() : 0;
}

static inline void profile_end(struct profile *profile, enum activity activity, double start, size_t rows)
{
    if (profile)
        profile_add(profile, activity, start, clock_now(), rows);
}

/* Empties the profile into
 *
 *     kinds    [{name, weight, seconds, calls}], first the activities and then the operations that ran
 *     events   EVENT_NUMBERS numbers for each, in the order that they ended
 *     dropped  how many events there was no room for */
json_t *profile_take(struct profile *profile);

enum { EVENT_KIND, EVENT_START, EVENT_END, EVENT_ROWS, EVENT_NUMBERS };
