/* What ranks tell each other. All run one version of yoke, so this is no stable format.
 *
 * A job starts with these rounds between the leader and each follower, in which either may give up:
 *
 *     PROBE   its version, and what to time     READY  the memory and the speeds
 *     ASSIGN  the plan and the least capacity   READY  the room for a cache
 *     LOAD    the capacity agreed               READY  the epoch of a KV cache that it has kept
 *     START   the KV cache's epoch
 *
 * A plan that is used again needs no PROBE. A follower without the model's headers may ASK_BYTES before its
 * first READY. If any rank lacks whole files, FETCH comes before LOAD, and starts the rounds of fetch.h.
 *
 * After that, the first stage's ranks hear from the leader, and every later rank from the one in its place in
 * the stage before. The last stage's first rank gives the leader each step's RESULT. The leader passes those
 * states to the first stage's ranks in a HEAD, and each answers with its range of the LOGITS. With one stage
 * there is no RESULT, and HEAD_ROWS names rows of the step before. A STEP may have pending tokens, which the
 * leader's TOKENS then give. LOGITS and TOKENS travel within the stage's own group. DRAFT_STEP and
 * DRAFT_HEAD do the same for an MTP layer, within the first stage.
 *
 * From OPEN_CACHE, which travels like a step, to CLOSE_CACHE, every rank hears from the leader itself, and
 * answers each READ_CACHE or WRITE_CACHE with RECORDS. */
#pragma once

#include "base/json.h"
#include "comm/group.h"
#include "fetch/weight_message.h"
#include "worker/kv_budget.h"

/* Raise it when a message changes, since builds between two releases have the same version. */
enum { PROTOCOL_VERSION = 9 };

enum message_kind {
    /* With a JSON object */
    MESSAGE_PROBE = 1,
    MESSAGE_ASSIGN,
    MESSAGE_READY,
    MESSAGE_FAILED,
    MESSAGE_FETCH,
    MESSAGE_LOAD,
    MESSAGE_START,
    MESSAGE_REPORT,
    MESSAGE_OPEN_CACHE,
    MESSAGE_CLOSE_CACHE,
    MESSAGE_STOP,
    /* With a word for each item of some rows */
    MESSAGE_STEP,   /* the chunks, any images' rows, the tokens, and for a later stage the hidden states */
    MESSAGE_RESULT, /* states, of the rows that are wanted */
    MESSAGE_HEAD,
    MESSAGE_LOGITS,
    /* With bytes of a cache */
    MESSAGE_READ_CACHE,
    MESSAGE_WRITE_CACHE,
    MESSAGE_RECORDS, /* none, after a write */
    /* As STEP and HEAD */
    MESSAGE_DRAFT_STEP,
    MESSAGE_DRAFT_HEAD,
    /* With integers */
    MESSAGE_HEAD_ROWS,
    MESSAGE_TOKENS,
    /* As in fetch/weight_message.h */
    MESSAGE_ASK_BYTES = WEIGHT_MESSAGE_ASK_BYTES,
};

enum message_kind message_kind(const struct buffer *message);

/* Takes the reference to `body`, and fails if that is NULL. */
bool send_json(yoke_group *group, int peer, enum message_kind kind, json_t *body);
json_t *message_json(const struct buffer *message);

/* A follower's answer to the leader: READY with this body, whose reference it takes, or if there is none,
 * FAILED with the thread's error. The second gives that body, or fails with that error and the rank's name.
 */
bool send_answer(yoke_group *group, json_t *body);
json_t *read_answer(const yoke_group *group, int rank, const struct buffer *message);

/* Returns `object`, with the capacity added, or NULL. */
json_t *with_capacity(json_t *object, const struct capacity *capacity);
struct capacity capacity_in(const json_t *object);

json_t *kv_memory_to_json(const struct kv_memory *kv_memory);
struct kv_memory kv_memory_from_json(const json_t *object);

/* These replace `message`. `states` is [rows][width], and a step's may be NULL. */
bool write_step(struct buffer *message, enum message_kind kind, const struct step *step, const float *states,
                size_t width);
bool write_result(struct buffer *message, const struct step *step, const float *states, size_t width);
bool write_words(struct buffer *message, enum message_kind kind, const void *words, size_t count);

/* Checks either kind of step against the capacity. It points into `message` and `chunks`, which has room for
 * a chunk in every row. A `width` of 0 gives no states. */
bool read_step(const struct buffer *message, const struct capacity *capacity, size_t width,
               struct seq_chunk *chunks, struct step *step, const float **states);

/* How many words a message has, and those, if they are `count` and it is of this kind. */
size_t message_words(const struct buffer *message);
const void *read_words(const struct buffer *message, enum message_kind kind, size_t count);

/* For some records of one operation's cache. */
struct cache_request {
    size_t place; /* of the operation, in the rank's layers and then its speculator's */
    struct seq_chunk chunk;
    size_t size;
    const void *records; /* to write, or NULL to read */
};

bool write_cache_request(struct buffer *message, const struct cache_request *request);

/* Checks the chunk against the capacity. The request points into `message`. */
bool read_cache_request(const struct buffer *message, const struct capacity *capacity,
                        struct cache_request *request);

/* These give the bytes of a MESSAGE_RECORDS: to fill, and if they are `size`. */
void *write_records(struct buffer *message, size_t size);
const void *read_records(const struct buffer *message, size_t size);
