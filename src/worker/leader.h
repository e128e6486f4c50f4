/* Rank 0: it plans the job, starts the followers, and passes steps through the pipeline. */
#pragma once

#include "graph/cost.h"
#include "worker/protocol.h"
#include "worker/worker.h"

struct leader {
    yoke_group *group, *own; /* the second is of this rank alone, for between two jobs */
    struct worker worker;
    struct cost cost, speculator_cost; /* of the whole model, and of its speculator's layers */
    struct cache_spec cache_spec;      /* of both, which share their pages and slots */
    struct kv_memory kv_memories[GROUP_MOST_RANKS];
    struct kv_budget budget;
    bool lacking;                                 /* some rank has no whole files */
    struct fetch_stats fetches[GROUP_MOST_RANKS]; /* after a pull */
    json_t *stamps;                               /* that followers have answered with, as in the worker */
    bool stale_device; /* it was made for another job, or has a part of some weights */
    bool started;
    struct plan_options plan_options;
    struct buffer message, states; /* the second holds a step's result from the last stage */
};

/* Takes the group, also when it fails. Then the stage's model can be looked at: no weights have been fetched,
 * and no follower has been told anything. */
bool leader_open(struct leader *leader, yoke_group *group, const struct worker_settings *settings);

/* Settles on the `given` plan, or if that is NULL makes one. Weights that it leaves on this rank stay loaded.
 */
bool leader_plan(struct leader *leader, const struct kv_request *kv_request,
                 const struct plan_options *plan_options, const struct plan *given);
bool leader_load(struct leader *leader, const struct kv_request *kv_request);

/* Gives the job up, and is alone until it takes the group of another, which is NULL after a failure. */
void leader_leave_job(struct leader *leader);
bool leader_rejoin(struct leader *leader, yoke_group *group);

/* Submits the first stage's layers, and passes the step on. With one stage, their output stays on the device,
 * and comes to the host too if it `downloads`. */
bool leader_send(struct leader *leader, const struct step *step, bool downloads);

/* With several stages: gives the last layer's states for the `rows` that the oldest step wanted, valid until
 * the next call. Unless it must `wait`, it gives NULL if they are not there yet. */
bool leader_receive(struct leader *leader, size_t rows, bool wait, const float **states);

/* Computes the speculator's layers. `input` is NULL for a draft model. Gives all rows' states, or NULL. */
const float *leader_draft(struct leader *leader, const struct step *step, const float *input);

/* As worker_submit_head, on all ranks that share the head, for at most HEAD_ROWS rows. The head's runner then
 * has all logits. */
bool leader_head(struct leader *leader, enum part_kind head, const float *states, const uint32_t *rows,
                 size_t count, bool downloads);

/* Sends every follower a message of no content, by the way that steps take. */
bool leader_announce(struct leader *leader, enum message_kind kind);

/* A list of each rank's worker_report. No step may be in flight. */
json_t *leader_report(struct leader *leader, const struct capacity *used);

/* Stops the followers and leaves the group, but keeps the thread's error message as it is. */
void leader_close(struct leader *leader);
