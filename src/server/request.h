/* A request on its way: all that a connection's thread and the computing thread share. Neither ever waits for
 * the other. One posts event, which the other collects when its client is ready for more. */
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

struct event {
    size_t index;
    enum { EVENT_PIECE, EVENT_SCORES, EVENT_FINISH_INFO } kind;
    struct output_delta piece;
    const struct score *scores; /* as score_tokens gives them; a prompt's first token has NAN */
    size_t score_count;
    struct finish_info finish_info;
};

struct yoke_request {
    struct params params;          /* never changes once the request is queued */
    struct memory_tracker *memory; /* which any thread enters while it works for the request */
    atomic_bool over;              /* it failed, or its client left */
    atomic_size_t progress;        /* tokens of a prompt that are done */
    int bell[2];                   /* a pipe that is readable when there is something to collect */
    pthread_mutex_t lock;          /* of the next three */
    struct buffer event;
    bool rung;
    struct fault {
        int status; /* of HTTP; 0 for none */
        char message[ERROR_CAPACITY];
    } fault;

    /* The engine's */
    struct yoke_request *next;
    struct choice *choices;     /* one for each choice */
    struct mask_worker *masks;  /* if there is a grammar */
    size_t unfinished, running; /* choices, and those of them that have a sequence */
    double queued_at;

    /* Within one admission */
    size_t next_choice;
    bool stalled; /* an earlier choice was left out, so no later one starts */
};

/* Takes the reference to `body`. The connection's thread owns the request, since freeing it may take long. */
struct yoke_request *request_create(json_t *body, struct memory_tracker *memory);
void request_free(struct yoke_request *request); /* takes NULL too */

/* Copies the event. */
bool request_post(struct yoke_request *request, const struct event *event);

/* Only the first failure counts. */
void request_fail(struct yoke_request *request, int status, const char *message);

/* Gives `reader` all event so far. Then it fails if the request has, and gives the `status`. */
typedef bool event_reader(void *context, const struct event *event);
bool request_collect(struct yoke_request *request, event_reader *reader, void *context, int *status);
