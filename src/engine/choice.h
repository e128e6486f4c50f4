/* One choice of a request, and the only token loop: it turns samples into the request's events. It has a
 * sequence only while it runs. When it is preempted it keeps its tokens, and goes on from them later.
 *
 * A failure in any call fails the request, which the engine then sees is over. */
#pragma once

#include "engine/mask_worker.h"
#include "engine/pooler.h"
#include "engine/scheduler.h"

struct choice {
    struct yoke_request *request;
    size_t index, prompt_tokens;
    size_t most_tokens; /* of the reply, within the context of the latest plan */
    struct generation generation;
    struct output_parser *parser; /* from its first run until it has finished */
    struct tokens reply;
    struct pooler pooler; /* in place of the last three, for an input to embed or to score */
    struct buffer text;   /* of the latest token */
    size_t reasoning_tokens, cached_tokens;
    double first_token_at;
    size_t concluded; /* tokens of the request's conclusion */
    size_t unread;    /* as the sequence's */
    bool started, prompted, finished;

    struct mask_job mask;
    bool mask_ordered;  /* the first */
    bool awaits_sample; /* the matcher has yet to follow `sample`, or the caller to choose it */
    struct sample sample;
    double mask_seconds; /* for which a step may wait */

    struct sequence *sequence; /* or NULL */

    /* The engine's */
    bool admitted;
    struct {
        size_t computed, cached, generated;
        struct draft_counts drafts;
        bool prompted;
    } counted;
};

void choice_create(struct choice *choice, struct yoke_request *request, size_t index,
                   const struct text_processor *text_processor);

/* Its mask job must be idle, unless the worker has stopped. It may be called again. */
void choice_free(struct choice *choice);

/* Limits the reply to a context, and returns whether that leaves it a token. */
bool choice_fit(struct choice *choice, size_t context);

/* How many tokens the KV cache may hold for it by the end of the next step. */
size_t choice_kv_tokens(const struct choice *choice);

/* Whether it could run now. If it lacks its first mask, that is ordered. */
bool choice_prepare(struct choice *choice);

/* Goes on from a sample that is the caller's, or whose mask came too late for its step, if that is there now.
 */
void choice_poll(struct choice *choice);

/* Ends it where it is, as its limit on tokens would. */
void choice_cut_off(struct choice *choice);

/* It must be prepared and fit the context, and the sequence must be empty. */
void choice_run(struct choice *choice, struct scheduler *scheduler, struct sequence *sequence);

/* Gives up its sequence, whose pages the prefix cache may keep. */
void choice_vacate(struct choice *choice, struct scheduler *scheduler);
