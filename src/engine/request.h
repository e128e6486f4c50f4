/* A submitted request: all that the caller's thread and the engine's share. Neither ever waits for the other.
 * The engine posts events, and the caller takes them when it is ready for more. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/memory_tracker.h"
#include "engine/request_params.h"

enum { TOKEN_UNWANTED = -2, TOKEN_AWAITED = -1 };

struct yoke_request {
    struct request_params params;  /* never change once the request is queued */
    struct memory_tracker *memory; /* which any thread enters while it works for the request; or NULL */
    atomic_bool over;              /* it has failed, or was cancelled */
    atomic_size_t progress;        /* tokens of the first prompt that are done */
    _Atomic int32_t
        callers_token; /* if the caller samples: its answer to the latest logits, or one of the above */

    /* If set, this gets each event at once on the engine's thread, and none is queued. */
    bool (*listener)(void *context, const yoke_event *event);
    void *context;

    int wakeup[2];        /* a pipe that is readable when there are events to take */
    pthread_mutex_t lock; /* of the next four */
    struct buffer posted;
    bool woken;
    yoke_code code;
    char message[ERROR_CAPACITY];

    /* The caller's */
    struct buffer taken;
    size_t taken_offset, finished_choices;
    yoke_event last_event;
    yoke_request_info info;
    size_t *prompt_tokens; /* [prompt_count] */
    struct memory_tracker own_memory;

    /* The engine's */
    struct engine *engine;
    struct yoke_request *next;
    struct choice *choices;
    struct mask_worker *masks;  /* if there is a grammar. Without one, the engine's thread computes masks */
    size_t unfinished, running; /* choices, and those of them that have a sequence */
    double queued_at;

    /* Within one admission */
    size_t next_choice;
    bool stalled; /* an earlier choice was left out, so no later one starts */
};

void request_init(struct yoke_request *request);

/* Frees what it holds. That may take long, so the engine's thread never does it. */
void request_destroy(struct yoke_request *request);

/* Copies the event, and what it points to. */
bool request_post(struct yoke_request *request, const yoke_event *event);

/* Only the first failure counts. */
void request_fail(struct yoke_request *request, yoke_code code, const char *message);

/* Fails it with the thread's error, or with its memory tracker's refusal if that was the cause. */
void request_fail_with_error(struct yoke_request *request);
