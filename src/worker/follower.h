/* A rank other than 0, which only holds layers and computes what it is sent. */
#pragma once

#include "launch/standby.h"
#include "worker/worker.h"

/* Serves until the leader stops the job. A failure that the leader was told of, and will report, is none
 * here. With a `standby` it goes on to later jobs, and leaves the last in `*job`, or NULL. */
bool follow(yoke_group **job, const struct worker_settings *settings, struct standby *standby);

/* Its way from a peer's message to the device: checks the step, and submits it. `chunks` has room for one in
 * each row of the stage's capacity. */
bool follower_submit(const struct worker *worker, enum part_kind kind, const struct buffer *message,
                     struct seq_chunk *chunks, struct step *step, bool downloads);
