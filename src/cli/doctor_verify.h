/* `yoke doctor --verify`: runs a model with pipeline and with tensor parallelism, and compares the logits. */
#pragma once

#include "cli/options.h"
#include "doctor/topology.h"

struct verification {
    const char *model, *quantize;
    bool random_weights;
    struct flag table[4];
};

/* Returns a table for `struct usage` that lives in `self` and writes to it. */
const struct flag *verification_table(struct verification *self);

/* Runs the job that `hostfile`, which may be NULL, describes. Gives its figures if it got any, and adds a
 * fault unless they are good. Returns KEEP_GOING, or the exit status after a signal. */
int verify_cluster(const struct verification *self, const json_t *hostfile, struct topology *topology,
                   json_t **figures);

/* One rank of that job. Returns the exit status. */
int verify_as_rank(const struct verification *self);
