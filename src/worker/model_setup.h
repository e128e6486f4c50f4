/* How every rank opens the same model as rank 0, and gets its files. */
#pragma once

#include "worker/worker.h"

/* Reads the model's description, and fetches that if need be, but no weights. The settings must outlive the
 * stage. */
bool worker_open(struct worker *worker, const struct worker_settings *settings, yoke_group *job);

/* Makes what --draft-model names the speculator. Rank 0 fetches all of it. */
bool worker_add_draft(struct worker *worker);

/* Differs between two leaders unless they opened the very same weights as the same graph. */
uint64_t worker_identity(const struct worker *worker);

/* What rank 0 tells the others of its model, and how they open it from that. */
json_t *worker_manifest(struct worker *worker);
bool worker_join(struct worker *worker, const struct worker_settings *settings, yoke_group *job,
                 const json_t *model_manifest);

/* Takes a new job after worker_leave_job. */
void worker_rejoin(struct worker *worker, yoke_group *job);

/* Rank 0 receives another's next message, by a time on clock_now. One that is joining may first ask for
 * headers, and gets them. */
bool worker_await_answer(const struct worker *worker, int rank, struct buffer *message, double deadline);

/* A lone rank needs everything, so unless it has slices it fetches whole files, which other programs can use.
 * `fetched` gets their bytes. */
bool worker_complete_files(const struct worker *worker, uint64_t *fetched);

/* As store_stamp, of the model's files. */
json_t *worker_stamp(const struct worker *worker);

/* Whether all weight files are whole on this machine. */
bool worker_has_files(const struct worker *worker);

/* Gets the bytes of weights that this rank lacks. The whole job calls it together, with assigned stages. */
bool worker_fetch(struct worker *worker, bool pulling, struct fetch_stats *fetches);
