/* One request to the model and its reply, on its connection's thread. It gathers a task's news into choices,
 * which a dialect writes in its API's form: whole at the end, or as events while they grow. */
#pragma once

#include "server/output.h"
#include "server/service.h"

enum { ID_CAPACITY = 40 };

/* As nginx logs a client that left. */
enum { STATUS_GONE = 499 };

/* A stretch of reasoning or of the answer, or one call. */
struct content_block {
    enum piece_kind kind;
    struct buffer text;
    size_t told;                   /* bytes of it that were sent */
    size_t first_score, end_score; /* of the choice's, those of its tokens */
    json_t *name;
    bool announced;        /* a call whose name was sent */
    bool is_custom;        /* a call whose one argument is any text, which is what `told` counts */
    bool unfinished;       /* a call that is still being written, or never was to its end */
    char key[ID_CAPACITY]; /* random */
};

struct choice_output {
    size_t index;
    struct content_block *blocks;
    size_t block_count, capacity;
    size_t call_blocks, calls; /* the second without the unfinished ones */
    struct held_call {         /* the start of one that has no block yet */
        struct buffer name, text;
    } held;
    bool streaming_call, ended;
    struct logprobs logprobs;
    size_t scores_told;
    struct finish_info outcome;
};

/* What a stream tells of. The three for blocks concern the choice's last. */
enum moment {
    MOMENT_BEGIN,
    MOMENT_BLOCK_OPENS,
    MOMENT_BLOCK_GROWS,
    MOMENT_BLOCK_CLOSES,
    MOMENT_CHOICE_ENDS,
    MOMENT_END,
    MOMENT_SILENCE, /* which needs a real event, since clients do not count comments */
    MOMENT_FAILURE, /* with the thread's error message */
};

struct transaction;

struct dialect {
    bool names_events;
    bool (*read)(struct transaction *transaction, struct order *order);
    json_t *(*whole)(struct transaction *transaction);
    void (*tell)(struct transaction *transaction, enum moment moment,
                 struct choice_output *choice);                                  /* which may be NULL */
    json_t *(*error)(int status, const char *code, const char *message); /* `code` may be NULL */
};

extern const struct dialect CHAT_DIALECT, COMPLETION_DIALECT, RESPONSES_DIALECT, MESSAGES_DIALECT;

/* Anthropic's count_tokens, which asks nothing of the model. Takes the reference to `body`. */
json_t *count_message_tokens(struct server *server, json_t *body);

/* Of three dialects. */
json_t *openai_error(int status, const char *code, const char *message);

/* Set the first three members and the pool, and zero the rest. */
struct transaction {
    struct server *server;
    const struct dialect *dialect;
    int socket;
    struct memory_tracker memory; /* which the connection's thread has entered */

    struct yoke_request *task;
    json_t *settings; /* what a dialect keeps of the request */
    char key[ID_CAPACITY];
    int64_t created;
    struct choice_output *choices;
    size_t choice_count, ended;
    bool joined, over;
    int status; /* for HTTP, and OpenAI's `code` or NULL */
    const char *code;
    char cause[ERROR_CAPACITY]; /* of a refusal or a failure, for the log */
    struct output output;
    size_t event_count;
};

/* Takes the reference to `body`, and queues what it asks for. */
bool transaction_begin(struct transaction *transaction, json_t *body);

/* Waits for the whole reply. */
json_t *transaction_await(struct transaction *transaction);

/* Waits until the output has events, or the stream is `over`. */
void transaction_await_events(struct transaction *transaction);

/* Keeps the thread's error as the cause. If that was its memory tracker, the status and the message then say
 * so. */
void transaction_note_failure(struct transaction *transaction);

void transaction_free(struct transaction *transaction);

/* For dialects. This one takes the reference to `event`. */
void transaction_send(struct transaction *transaction, json_t *event);

struct usage_counts {
    json_int_t prompt, cached, generated, reasoning;
};

struct usage_counts transaction_usage(const struct transaction *transaction);

static inline struct content_block *last_block(const struct choice_output *choice)
{
    return &choice->blocks[choice->block_count - 1];
}

/* A call's, parsed. */
json_t *block_arguments(const struct content_block *block);

/* A block's whole text or a custom call's input, and what is new in the last one, which then counts as told.
 */
json_t *block_text(const struct content_block *block);
json_t *take_new_text(struct choice_output *choice);

/* A placeholder for the logprobs that were not told yet. */
json_t *new_logprobs(struct transaction *transaction, const struct choice_output *choice, enum logprobs_list list);
