/* Queues requests, gives sequences to the choices that are admitted, and keeps the scheduler going.
 * Any thread may make any call, but only one runs it. */
#pragma once

#include "server/choice.h"
#include "server/server.h"

enum engine_state { ENGINE_LOADING, ENGINE_READY, ENGINE_DRAINING };

/* A count, and how fast it grew in the last few seconds. */
struct meter {
    uint64_t total;
    double rate, time;
};

struct engine_figures {
    enum engine_state state;
    size_t context, sequences, stages; /* of the latest plan */
    size_t restarts;
    size_t running, waiting;          /* choices, and requests */
    struct meter computed, generated; /* tokens of prompts, and of replies */
    uint64_t preemptions, cached, drafted, accepted, first_tokens;
    double first_token_seconds; /* summed */
    struct capacity used;
    size_t kept_tokens, kept_prompts;
};

struct engine {
    const struct server_settings *settings;
    const struct text_processor *text_processor;
    struct scheduler *scheduler;       /* this and the next are set by opening */
    struct choice **choices;           /* for each sequence, or NULL */
    struct memory_pool request_memory; /* whose limit follows the plan */

    pthread_mutex_t lock;            /* of the rest */
    pthread_cond_t changed, vacated; /* the second when a request has lost its last sequence */
    struct yoke_request *requests;   /* from joining to leaving, oldest first */
    bool blocked;                    /* whether a request had to wait, although a sequence may be vacant */
    struct engine_figures figures;
    char outage[ERROR_CAPACITY]; /* why nothing can be computed, or empty */
};

void engine_create(struct engine *engine, const struct server_settings *settings,
                   const struct text_processor *text_processor);

/* Takes all sequences back, once nobody runs it any more. */
void engine_close(struct engine *engine);
void engine_free(struct engine *engine);

bool engine_open(struct engine *engine, struct scheduler *scheduler);

/* Waits so long at most, and returns whether it was ever opened. */
bool engine_await(struct engine *engine, double seconds);

/* Fails, with the status for HTTP, if the queue is full or no more requests are taken. A request that joined
 * must leave, which ends its work, and must be awaited before it is freed. That takes the rest of a step and
 * of a mask. */
bool engine_join(struct engine *engine, struct yoke_request *request, int *status);
void engine_leave(struct engine *engine, struct yoke_request *request);
void engine_await_request(struct engine *engine, struct yoke_request *request);

/* Returns once it has drained, or fails at a fault that cannot be mended. While the ranks are too few,
 * requests fail and none are taken. */
bool engine_run(struct engine *engine);

void engine_drain(struct engine *engine);
void engine_fail_requests(struct engine *engine, const char *message);

struct engine_figures engine_figures(struct engine *engine);
