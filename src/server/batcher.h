/* Queues tasks, gives sequences to the choices that are admitted, and keeps the scheduler going.
 * Any thread may make any call, but only one runs it. */
#pragma once

#include "server/choice.h"
#include "server/server.h"

enum batcher_state { BATCHER_LOADING, BATCHER_READY, BATCHER_DRAINING };

/* A count, and how fast it grew in the last few seconds. */
struct meter {
    uint64_t total;
    double rate, time;
};

struct batcher_figures {
    enum batcher_state state;
    size_t context, sequences, stages; /* of the latest plan */
    size_t restarts;
    size_t running, waiting;          /* choices, and tasks */
    struct meter computed, generated; /* tokens of prompts, and of replies */
    uint64_t preemptions, cached, guessed, accepted, first_tokens;
    double first_token_seconds; /* summed */
    struct capacity used;
    size_t kept_tokens, kept_prompts;
};

struct batcher {
    const struct server_settings *settings;
    const struct text_processor *language;
    struct scheduler *scheduler;       /* this and the next are set by opening */
    struct choice **seats;               /* for each sequence, or NULL */
    struct memory_pool request_memory; /* whose limit follows the plan */

    pthread_mutex_t lock;            /* of the rest */
    pthread_cond_t changed, vacated; /* the second when a task has lost its last sequence */
    struct yoke_request *tasks;              /* from joining to leaving, oldest first */
    bool blocked;                    /* whether a task had to wait, although a sequence may be vacant */
    struct batcher_figures figures;
    char outage[ERROR_CAPACITY]; /* why nothing can be computed, or empty */
};

void batcher_create(struct batcher *batcher, const struct server_settings *settings,
                    const struct text_processor *language);

/* Takes all sequences back, once nobody runs it any more. */
void batcher_close(struct batcher *batcher);
void batcher_free(struct batcher *batcher);

bool batcher_open(struct batcher *batcher, struct scheduler *scheduler);

/* Waits so long at most, and returns whether it was ever opened. */
bool batcher_await(struct batcher *batcher, double seconds);

/* Fails, with the status for HTTP, if the queue is full or no more tasks are taken. A task that joined must
 * leave, which ends its work, and must be awaited before it is freed. That takes the rest of a step and of a
 * mask. */
bool batcher_join(struct batcher *batcher, struct yoke_request *task, int *status);
void batcher_leave(struct batcher *batcher, struct yoke_request *task);
void batcher_await_task(struct batcher *batcher, struct yoke_request *task);

/* Returns once it has drained, or fails at a fault that cannot be mended. While the ranks are too few, tasks
 * fail and none are taken. */
bool batcher_run(struct batcher *batcher);

void batcher_drain(struct batcher *batcher);
void batcher_fail_tasks(struct batcher *batcher, const char *message);

struct batcher_figures batcher_figures(struct batcher *batcher);
