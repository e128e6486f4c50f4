/* An order on its way: all that a connection's thread and the computing thread share. Neither ever waits for
 * the other. One posts news, which the other collects when its client is ready for more. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/memory_tracker.h"
#include "server/request_params.h"

/* How a choice ended. */
struct finish_info {
    bool cut_off;       /* by the limit on its length */
    const json_t *stop; /* the stop string, or NULL */
    size_t tokens, reasoning_tokens, cached_tokens;
};

struct news {
    size_t choice;
    enum { NEWS_PIECE, NEWS_SCORES, NEWS_OUTCOME } kind;
    struct output_delta piece;
    const struct score *scores; /* as score_tokens gives them; a prompt's first token has NAN */
    size_t score_count;
    struct finish_info outcome;
};

struct yoke_request {
    struct order order;            /* never changes once the task is queued */
    struct memory_tracker *memory; /* which any thread enters while it works for the task */
    atomic_bool over;              /* it failed, or its client left */
    atomic_size_t progress;        /* tokens of a prompt that are done */
    int bell[2];                   /* a pipe that is readable when there is something to collect */
    pthread_mutex_t lock;          /* of the next three */
    struct buffer news;
    bool rung;
    struct fault {
        int status; /* of HTTP; 0 for none */
        char message[ERROR_CAPACITY];
    } fault;

    /* The batcher's */
    struct yoke_request *next;
    struct seat *seats;         /* one for each choice */
    struct mask_worker *masks;  /* if there is a grammar */
    size_t unfinished, running; /* choices, and those of them that have a sequence */
    double queued_at;

    /* Within one admission */
    size_t next_choice;
    bool stalled; /* an earlier choice was left out, so no later one starts */
};

/* Takes the reference to `body`. The connection's thread owns the task, since freeing it may take long. */
struct yoke_request *task_create(json_t *body, struct memory_tracker *memory);
void task_free(struct yoke_request *task); /* takes NULL too */

/* Copies the news. */
bool task_post(struct yoke_request *task, const struct news *news);

/* Only the first failure counts. */
void task_fail(struct yoke_request *task, int status, const char *message);

/* Gives `reader` all news so far. Then it fails if the task has, and gives the `status`. */
typedef bool news_reader(void *context, const struct news *news);
bool task_collect(struct yoke_request *task, news_reader *reader, void *context, int *status);
