/* Runs a part together with the other ranks of a stage: it gives a device's program its collectives, and
 * keeps account of its work. */
#pragma once

#include "device/device.h"
#include "graph/cost.h"
#include "worker/heartbeat.h"
#include "worker/profile.h"
#include "yoke/comm.h"

struct runner_settings {
    struct program_settings program; /* without the collectives */
    struct heartbeat *heartbeat;     /* or NULL */
    bool reports_nonfinite;          /* to rank 0, if this rank is the first to get a NaN or an infinity */
    double stall_seconds; /* for which the device may make no progress; 0 if the heartbeat judges that */
};

struct runner *runner_create(struct device *device, const struct subgraph *part,
                             const struct runner_settings *settings);
void runner_free(struct runner *runner); /* takes NULL too */

/* Gives it the stage's ranks, before it runs a part that has collectives. */
void runner_connect(struct runner *runner, yoke_group *peers);

struct program *runner_program(const struct runner *runner);

/* Records each run as `activity`, and for layers also what happens within it. */
void runner_observe(struct runner *runner, struct profile *profile, enum activity activity);

/* Of all runs so far. */
struct work runner_work(const struct runner *runner);

/* How often the latest run waited for a GPU. Takes NULL too. */
size_t runner_synchronisations(const struct runner *runner);

/* As the program's calls. A wait fails once the job is given up, or the device has stalled. */
bool runner_submit(struct runner *runner, const struct submission *submission);
bool runner_sample(struct runner *runner, const struct sample_request *requests, size_t *count);
bool runner_wait(struct runner *runner);

/* Waits, and gives the output of a submission that downloads it, or NULL. It is valid until the next. */
const float *runner_output(struct runner *runner);
