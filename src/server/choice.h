/* One choice of a task: it turns samples into the task's news. It has a sequence only while it runs. When it
 * is preempted it keeps its tokens, and goes on from them later.
 *
 * A failure in any call fails the task, which the batcher then sees is over. */
#pragma once

#include "engine/scheduler.h"
#include "server/mask_worker.h"

struct choice {
    struct yoke_request *task;
    size_t choice, prompt_tokens;
    size_t most_tokens; /* of the reply, within the context of the latest plan */
    struct generation generation;
    struct reply_parser *parser; /* from its first run until it has finished */
    struct tokens reply;
    struct buffer text; /* of the latest token */
    struct finish_info outcome;
    size_t concluded; /* tokens of the order's conclusion */
    size_t unread;    /* as the sequence's */
    bool started, prompted, finished;

    struct mask_job mask;
    bool mask_ordered; /* the first */
    bool awaits_mask;  /* the matcher has yet to follow `sample` */
    struct sample sample;
    double mask_seconds; /* for which a step may wait */

    struct sequence *sequence; /* or NULL */

    /* The batcher's */
    bool admitted;
    struct {
        size_t computed, cached, generated;
        struct guess_tally guesses;
        bool prompted;
    } counted;
};

void seat_create(struct choice *seat, struct yoke_request *task, size_t choice, const struct text_processor *language);

/* Its mask job must be idle, unless the worker has stopped. It may be called again. */
void seat_free(struct choice *seat);

/* Limits the reply to a context, and returns whether that leaves it a token. */
bool seat_fit(struct choice *seat, size_t context);

/* How many tokens the KV cache may hold for it by the end of the next step. */
size_t seat_reach(const struct choice *seat);

/* Whether it could run now. If it lacks its first mask, that is ordered. */
bool seat_prepare(struct choice *seat);

/* Goes on from a sample whose mask came too late for its step, if that is there now. */
void seat_poll(struct choice *seat);

/* It must be prepared and fit the context, and the sequence must be empty. */
void seat_run(struct choice *seat, struct scheduler *scheduler, struct sequence *sequence);

/* Gives up its sequence, whose pages the prefix cache may keep. */
void seat_vacate(struct choice *seat, struct scheduler *scheduler);
