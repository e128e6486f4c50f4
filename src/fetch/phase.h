/* A period in which every rank does some slow work on weights, and meanwhile serves the others.
 *
 * The work has a thread of its own, and the caller's thread reads the links. A rank that is done tells all
 * others its result or its error, and serves on until it has heard from all. One error stops all work, so a
 * round fails on every rank or on none, unless a rank is lost. */
#pragma once

#include <stdatomic.h>

#include "fetch/weight_message.h"
#include "hub/io_pool.h"

typedef bool round_work(void *context, struct buffer *result);

/* Set the first group of members and zero the rest. One of these serves many rounds, until one fails. */
struct fetch_phase {
    yoke_group *group;
    struct store *store;
    void *context;
    void (*show)(void *context, const uint64_t *done); /* or NULL. It hears all ranks' sum of `progress` */

    struct buffer results[GROUP_MOST_RANKS];     /* of the last round that ended */
    _Atomic uint64_t progress[GROUP_MOST_RANKS]; /* the work adds to these */
    atomic_bool stopped;
    struct phase_exchange *meeting; /* during a round */
};

bool phase_run(struct fetch_phase *round, round_work *work);
void fetch_phase_free(struct fetch_phase *round);

/* For a thread of the work's I/O pool: has a rank, which may be this one, serve the request in `message`,
 * which must name the thread. The reply points into `answer`. */
bool phase_call(struct fetch_phase *round, int rank, const struct buffer *message, struct buffer *answer,
                struct weight_message *reply);
