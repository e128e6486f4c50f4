/* Runs a part together with the other ranks of a stage.
 *
 * A long step goes as two halves that take turns: while one computes, another thread exchanges the other's
 * results with the ranks. That changes no bit, as a token's result does not depend on how steps are cut. */
#pragma once

#include "device/device.h"
#include "engine/profile.h"
#include "graph/cost.h"
#include "yoke/comm.h"

/* The vigil, if there is one, hears when this rank is the first to get something that is no number. */
struct runner *runner_create(struct device *device, const struct part *part, const struct capacity *capacity,
                             struct vigil *vigil);
void runner_free(struct runner *runner); /* takes NULL too */

/* The program that holds the cache. */
struct program *runner_program(const struct runner *runner);

/* Records each run as `activity`, and for layers also what happens within it. */
void runner_observe(struct runner *runner, struct profile *profile, enum activity activity);

/* Of all runs so far. */
struct effort runner_effort(const struct runner *runner);

/* How often the latest run waited for a GPU. Takes NULL too. */
size_t runner_synchronisations(const struct runner *runner);

/* `input` is [rows][width], or NULL for a part that starts from the tokens. Returns the part's result, which
 * is valid until the next run, or NULL. `peers` may be NULL for a part without exchanges. */
const float *runner_run(struct runner *runner, yoke_group *peers, const struct step *step,
                        const float *input);
