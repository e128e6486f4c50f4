/* The scheduler: batches decode tokens and chunked prefill from several sequences into steps, and keeps
 * enough steps in flight for every pipeline stage to work.
 */
#pragma once

#include <stdatomic.h>

#include "engine/encoder_cache.h"
#include "engine/executor.h"
#include "engine/kv/prefix_cache.h"
#include "engine/prefill_eta.h"
#include "engine/speculative/draft_policy.h"
#include "engine/speculative/draft_tokens.h"

enum { USUAL_STEP_ROWS = 256, MOST_STEP_ROWS = 8192, MOST_SEQUENCES = 256 };

#define NO_KV_MEMORY_LEFT "a rank was lost, and the others have no memory for this request"

struct sequence;

/* Gets the logits that follow the token at `position`, and may change them. It may append a token to the
 * sequence, which is then computed in turn. */
typedef bool logits_consumer(struct sequence *sequence, size_t position, float *logits);

/* Most sequences want only a token, which the device samples.
 *
 * `describe` adjusts a greedy request for the token after `position`. It may be called again for one
 * position, and before the tokens up to there were taken, unless the sequence is `sequential`. `take` gets
 * the sample. It may append that token to the sequence, and no other. */
struct token_consumer {
    bool (*describe)(struct sequence *sequence, size_t position,
                     struct sample_request *request); /* or NULL */
    bool (*take)(struct sequence *sequence, size_t position, const struct sample *sample);
};

/* Hears that the sequence was emptied, with the thread's error. If that is `passing`, it is worth trying
 * again. */
typedef void failure_listener(struct sequence *sequence, bool passing);

/* Hears how many are done of the tokens that were waiting when a run began: with 0 at first, and then after
 * each step, before that step's logits are read. `seconds_left` is -1 until it can be told. */
typedef void progress_listener(void *context, size_t done, size_t total, double seconds_left);

struct sequence {
    struct tokens tokens;
    struct image_spans images; /* a copy of the prompt's, none of which ends it */
    size_t second_segment;     /* for an encoder: where the token type becomes 1, or 0 if it never does */
    size_t awaits_image;       /* its turn at the vision tower, or 0 */
    size_t sent; /* how many of them and its draft tokens are in the KV cache, or on their way there */
    size_t first_wanted;     /* the consumer gets the logits from this position on */
    size_t assumed;          /* how many were never computed, so that sliding layers have only their window */
    size_t skipped;          /* how many came from cached prefixes */
    size_t inflight_batches; /* steps with some of them that have yet to come back */
    size_t unread;           /* the consumer has had all logits that it wants before this position */
    size_t retries;          /* faults since it last had any */
    logits_consumer *read;   /* or else NULL, and this */
    const struct token_consumer *consumer;
    enum {
        DISK_UNASKED,
        DISK_READING,
        DISK_DONE
    } disk_stage; /* with a disk cache, prefill waits for the last */
    bool sequential;
    bool held;              /* its consumer has taken a sample, and will append that token later */
    failure_listener *fail; /* without one, the sequence's failure is that of the run */
    void *context;
    struct page_list lists[CACHE_GROUPS];
    uint32_t restored; /* a slot that has its recurrent state in place of its own, or 0 */
    struct draft_tokens drafts;
    struct state_checkpoints checkpoints;
    struct proposer proposer;
};

/* A step that was sent. A chunk of no tokens has become void. */
struct inflight_batch {
    struct seq_chunk *chunks; /* [sequence_count] */
    uint32_t *chunk_ends;     /* the row after each run's last */
    size_t chunk_count, rows;
    double sent_at;
    bool decodes;          /* it has no prompt */
    bool delayed;          /* it follows a prompt or was queued ahead, so its time says little */
    uint64_t prefix_clock; /* the prefix cache's, before that took the pages which it fills */
};

/* Where the speculator's steps are made. */
struct draft_batch {
    struct seq_chunk *chunks; /* [sequence_capacity] */
    int32_t *tokens;          /* [step rows] */
    struct buffer input;
};

struct scheduler {
    struct executor *executor;
    const struct executor_info *info; /* its own */
    struct sequence *sequences; /* [sequence_capacity], of which the ranks have memory for the first few */
    size_t sequence_count, sequence_capacity;
    atomic_bool interrupted;        /* any thread or signal handler may set it */
    progress_listener *on_progress; /* may be NULL */
    void *progress_context;

    size_t plans;      /* how many it has had */
    uint64_t kv_epoch; /* of the pools */
    size_t awaited;    /* tokens that were waiting when the run began */
    struct eta eta;
    struct block_pool pools[POOLS];
    struct prefix_cache prefix_cache;
    struct disk_cache *disk_cache;           /* or NULL */
    bool paused;                             /* it waits for the steps in flight to end */
    struct page_list snapshots;              /* the slots that the prompts of the step being made write */
    struct inflight_batch *inflight_batches; /* [depth], a ring */
    struct seq_chunk *chunks;                /* of all steps in flight, as are their */
    uint32_t *chunk_ends;
    size_t depth, oldest, in_flight;
    size_t chunk; /* the most rows in a step, until the pipeline is empty again */
    size_t decode_turn, prefill_turn, slots_touched;
    int32_t *tokens; /* [step rows] */
    float *states;   /* [HEAD_ROWS][hidden] */
    float *logits;   /* [output_width], for a logits_consumer */
    struct draft_policy draft_policy;
    struct draft_batch draft_batch;
    struct encoder_cache encoder_cache;
    size_t image_turn, encoded_images;
    struct multimodal_row *multimodal; /* [step rows] */
    struct buffer embeddings;          /* of the step's image tokens */
    bool broken;                       /* there was a fault, so nothing can run until it has recovered */
};

/* The executor must outlive the scheduler. */
bool scheduler_create(struct scheduler *scheduler, struct executor *executor);
void scheduler_free(struct scheduler *scheduler);

/* Fails while it is broken. */
bool scheduler_check(const struct scheduler *scheduler);

/* After a fault, or to take a host back, gets a new job and with it a new budget.
 * Sequences under way are then computed again, but no consumer gets any logits twice. The others are emptied.
 * The prefix cache stays if every rank has kept its KV cache. It may be tried again after a failure. */
bool scheduler_recover(struct scheduler *scheduler);

/* The pixels of a prompt's images must last until its tokens are computed for good. */
struct prompt {
    const int32_t *tokens;
    size_t count;
    const struct image_spans *images; /* or NULL */
};

/* For how many of these tokens the sequence could keep its KV cache. */
size_t scheduler_reusable(const struct scheduler *scheduler, const struct sequence *sequence,
                          struct prompt prompt);

/* Gives a sequence these tokens. It keeps the KV cache of those that it had already, up to `first_wanted`. */
bool scheduler_submit(struct scheduler *scheduler, struct sequence *sequence, struct prompt prompt,
                      size_t first_wanted);

/* Gives a sequence these tokens as if they were computed, with pages that the caller must fill. */
bool scheduler_assume(struct scheduler *scheduler, struct sequence *sequence, struct prompt prompt);

/* Empties a sequence, whose steps in flight then end unread. A sequence that was
 * given cached prefixes must be released before it gets other tokens. */
void scheduler_release(struct scheduler *scheduler, struct sequence *sequence);

/* Whether tokens wait, or steps are in flight. */
bool scheduler_busy(const struct scheduler *scheduler);

/* Sends one step, or else waits for one to come back. It recovers from faults. */
bool scheduler_advance(struct scheduler *scheduler);

/* Computes until no sequence has tokens left. After an interruption or a consumer's failure, the steps in
 * flight end unread, and the tokens that were not sent are dropped. */
bool scheduler_run(struct scheduler *scheduler);

/* A list of each rank's worker_report. */
json_t *scheduler_report(struct scheduler *scheduler);
