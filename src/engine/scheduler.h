/* Cuts the tokens of several sequences into steps, and keeps enough of them in flight for every rank to work.
 */
#pragma once

#include <stdatomic.h>

#include "engine/forecast.h"
#include "engine/leader.h"
#include "engine/prefixes.h"

enum { USUAL_STEP_ROWS = 256, MOST_STEP_ROWS = 8192, MOST_SEQUENCES = 256 };

struct sequence;

/* Gets the logits that follow the token at `position`, and may change them. It may append a token to the
 * sequence, which is then computed in turn. */
typedef bool logits_reader(struct sequence *sequence, size_t position, float *logits);

/* Hears how many are done of the tokens that were waiting when a run began: with 0 at first, and then after
 * each step, before that step's logits are read. `seconds_left` is -1 until it can be told. */
typedef void progress_listener(void *context, size_t done, size_t total, double seconds_left);

struct sequence {
    struct tokens tokens;
    size_t sent;         /* how many of them are in the cache, or on their way there */
    size_t first_wanted; /* the reader gets the logits from this position on */
    size_t assumed;      /* how many were never computed, so that sliding layers have only their window */
    size_t skipped;      /* how many came from kept prefixes */
    size_t flights;      /* steps with some of them that have yet to come back */
    logits_reader *read;
    void *context;
    struct page_list lists[REACHES];
};

struct scheduler {
    struct leader *leader;
    struct sequence *sequences;
    size_t sequence_count;
    atomic_bool interrupted;        /* any thread or signal handler may set it */
    progress_listener *on_progress; /* may be NULL */
    void *progress_context;

    size_t awaited; /* tokens that were waiting when the run began */
    struct forecast forecast;
    struct page_pool pools[POOLS];
    struct prefixes prefixes;
    struct page_list snapshots; /* the slots that the step being made writes or reads */
    struct run *flights;        /* [depth][sequence_count], a ring; a run of no tokens ends a short step */
    size_t depth, oldest, in_flight;
    size_t chunk; /* the most rows in a step, until the pipeline is empty again */
    size_t decode_turn, prompt_turn, slots_touched;
    int32_t *tokens; /* [step rows] */
    float *logits;   /* [vocabulary] */
    bool broken;     /* a rank was lost, so nothing more can run */
};

/* The leader must be loaded, and outlive the scheduler. */
bool scheduler_create(struct scheduler *scheduler, struct leader *leader);
void scheduler_free(struct scheduler *scheduler);

/* Fails if a rank was lost. */
bool scheduler_check(const struct scheduler *scheduler);

/* For how many of these tokens the sequence could keep its cache. */
size_t scheduler_reusable(const struct scheduler *scheduler, const struct sequence *sequence,
                          const int32_t *tokens, size_t count);

/* Gives a sequence these tokens. It keeps the cache of those that it had already, up to `first_wanted`. */
bool scheduler_submit(struct scheduler *scheduler, struct sequence *sequence, const int32_t *tokens,
                      size_t count, size_t first_wanted);

/* Gives a sequence these tokens as if they were computed, with pages that the caller must fill. */
bool scheduler_assume(struct scheduler *scheduler, struct sequence *sequence, const int32_t *tokens,
                      size_t count);

/* A sequence without tokens that no step in flight belongs to, or NULL. */
struct sequence *scheduler_vacancy(const struct scheduler *scheduler);

/* Empties a sequence, whose steps in flight then end unread. Its reader may call this. A sequence that was
 * given kept prefixes must be released before it gets other tokens. */
void scheduler_release(struct scheduler *scheduler, struct sequence *sequence);

/* Whether tokens wait, or steps are in flight. */
bool scheduler_busy(const struct scheduler *scheduler);

/* Sends one step, or else waits for one to come back. */
bool scheduler_advance(struct scheduler *scheduler);

/* Computes until no sequence has tokens left. After an interruption or a reader's failure, the steps in
 * flight end unread, and the tokens that were not sent are dropped. */
bool scheduler_run(struct scheduler *scheduler);

/* A list of each rank's stage_report. */
json_t *scheduler_report(struct scheduler *scheduler);
