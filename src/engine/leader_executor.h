/* The executor of a real job: the leader, under the heartbeat's watchdog and with recovery from faults. */
#pragma once

#include "engine/executor.h"
#include "worker/recovery.h"

struct leader_executor {
    struct executor executor;
    struct recovery *recovery;
    struct leader *leader;
};

/* The recovery's leader must be loaded. Both must outlive the executor. */
void leader_executor_open(struct leader_executor *self, struct recovery *recovery);

static inline struct leader *executor_leader(const struct executor *executor)
{
    return ((const struct leader_executor *)executor)->leader;
}

/* These stand around all work with the ranks, so that a stall in it is found. The second returns `ok`. */
void leader_executor_arm(const struct executor *executor);
bool leader_executor_disarm(const struct executor *executor, bool ok);
