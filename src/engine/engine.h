/* Continuous batching: queues requests, gives sequences to the choices that are admitted, and keeps the
 * scheduler going. Any thread may make any call, but only one runs it. */
#pragma once

#include "engine/choice.h"
#include "image/source.h"
#include "worker/recovery.h"

struct engine_settings {
    size_t max_queue, max_prefills, cached_prompts; /* as in yoke_engine_settings */

    /* For requests that do not say */
    size_t max_tokens;
    struct sampling sampling;
    json_t *template_variables;

    struct image_access image_access;
    uint64_t disk_cache_bytes;
};

#define SHUTTING_DOWN "the engine is shutting down"

enum engine_state { ENGINE_LOADING, ENGINE_READY, ENGINE_DRAINING };

/* A count, and how fast it grew in the last few seconds. */
struct meter {
    uint64_t total;
    double rate, time;
};

struct engine_stats {
    enum engine_state state;
    size_t context, sequences, stages; /* of the latest plan */
    size_t restarts;
    size_t running, waiting;          /* choices, and requests */
    struct meter computed, generated; /* tokens of prompts, and of replies */
    uint64_t preemptions, cached, drafted, accepted, first_tokens, encoded_images, disk_tokens;
    double first_token_seconds; /* summed */
    struct capacity used;
    size_t kept_tokens, kept_prompts;
};

struct engine {
    struct engine_settings settings;
    const struct text_processor *text_processor;
    const struct tool_format *tool_format;
    const struct model *model;
    const struct worker_settings *worker_settings;
    struct recovery *recovery;
    struct scheduler *scheduler;       /* this and the next are set by opening */
    struct choice **choices;           /* for each sequence, or NULL */
    struct memory_pool request_memory; /* whose limit follows the plan */

    pthread_mutex_t token_trie_lock;
    struct token_trie *token_trie; /* made when first needed */
    struct memory_tracker token_trie_memory;

    pthread_mutex_t lock;            /* of the rest */
    pthread_cond_t changed, vacated; /* the second when a request has lost its last sequence */
    struct yoke_request *requests;   /* from joining to leaving, oldest first */
    bool blocked;                    /* whether a request had to wait, although a sequence may be vacant */
    struct engine_stats stats;
    char outage[ERROR_CAPACITY]; /* why nothing can be computed, or empty */
};

/* Takes the reference to the template's variables. The model need not be loaded yet. */
void engine_create(struct engine *engine, struct engine_settings settings,
                   const struct text_processor *text_processor, struct recovery *recovery);

void engine_free(struct engine *engine);

bool engine_open(struct engine *engine, struct scheduler *scheduler);

const struct token_trie *engine_token_trie(struct engine *engine);

/* Fails if the queue is full or no more requests are taken. Either way the request must leave before it is
 * freed, which takes the rest of a step and of a mask. */
bool engine_join(struct engine *engine, struct yoke_request *request);
void engine_leave(struct engine *engine, struct yoke_request *request);

/* Makes the engine look at its requests again. */
void engine_wake(struct engine *engine);

/* Returns once it has drained, or fails at a fault that it cannot recover from. While the ranks are too few,
 * requests fail and none are taken. */
bool engine_run(struct engine *engine);

void engine_drain(struct engine *engine);
void engine_fail_requests(struct engine *engine, const char *message);

struct engine_stats engine_stats(struct engine *engine);

/* What yoke_engine_status gives. */
json_t *engine_status(struct engine *engine);

/* The members of that which need no loaded model. The format may be NULL. */
json_t *engine_describe_model(const struct model *model, const struct tool_format *tool_format);
