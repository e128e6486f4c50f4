/* One request to the model and its response, on its connection's thread. It gathers the request's events into
 * choices, which an API adapter writes in its API's form: whole at the end, or as a stream. */
#pragma once

#include "server/output.h"
#include "server/service.h"

enum { ID_CAPACITY = 40, KEEP_ALIVE_SECONDS = 1 };

/* As nginx logs a client that left. */
enum { STATUS_GONE = 499 };

/* A range of reasoning or of the answer, or one call. */
struct content_block {
    yoke_event_kind kind; /* reasoning, text or a tool call */
    struct buffer text;
    size_t sent;                   /* bytes of it that were sent */
    size_t first_score, end_score; /* of the choice's, those of its tokens */
    json_t *name;
    bool announced;        /* a call whose name was sent */
    bool is_custom;        /* a call whose one argument is any text, which is what `sent` counts */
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
    size_t scores_sent;
    struct buffer values; /* floats: an embedding, or a score */
    struct {
        bool cut_off; /* by the limit on its length */
        json_t *stop; /* the stop string, or NULL */
        size_t tokens, reasoning_tokens, cached_tokens;
        double first_token_seconds, decode_seconds;
    } finish_info;
};

/* What a stream tells of. The three for blocks concern the choice's last. */
enum stream_event {
    STREAM_EVENT_BEGIN,
    STREAM_EVENT_BLOCK_OPENS,
    STREAM_EVENT_BLOCK_GROWS,
    STREAM_EVENT_BLOCK_CLOSES,
    STREAM_EVENT_CHOICE_ENDS,
    STREAM_EVENT_END,
    STREAM_EVENT_SILENCE, /* which needs a real event, since clients do not count comments */
    STREAM_EVENT_FAILURE, /* with the thread's error message */
};

struct response;

/* Of a stream: server-sent events, with or without names, or one JSON object to a line. */
enum stream_framing { FRAMING_SSE, FRAMING_NAMED_SSE, FRAMING_NDJSON };

struct api_adapter {
    enum stream_framing framing;
    yoke_request_kind kind;
    /* To OpenAI's form, in place. It may give the response another API adapter. */
    bool (*rewrite)(struct response *response, json_t *body);
    json_t *(*whole)(struct response *response);
    void (*emit)(struct response *response, enum stream_event event_kind,
                 struct choice_output *choice);                          /* which may be NULL */
    json_t *(*error)(int status, const char *code, const char *message); /* `code` may be NULL */
    /* Optional. It gives NULL for a request that needs the model. */
    json_t *(*answer_without_model)(const struct response *response, const json_t *body);
    bool (*write_whole)(struct response *response);            /* to its output, in place of `whole` */
    json_t *(*waiting_event)(const struct response *response); /* if a stream may have one before it begins */
};

extern const struct api_adapter CHAT_ADAPTER, COMPLETION_ADAPTER, RESPONSES_ADAPTER, MESSAGES_ADAPTER,
    OLLAMA_CHAT_ADAPTER, OLLAMA_GENERATE_ADAPTER, EMBEDDINGS_ADAPTER, RERANK_ADAPTER, OLLAMA_EMBED_ADAPTER,
    OLLAMA_EMBEDDINGS_ADAPTER;

/* Several API adapters share each. */
json_t *openai_error(int status, const char *code, const char *message);
json_t *ollama_error(int status, const char *code, const char *message);

/* Set the first four members and the pool, and zero the rest. */
struct response {
    struct server *server;
    const struct api_adapter *adapter;
    int socket;
    const char *model;            /* the name of the one that answers */
    struct memory_tracker memory; /* which the connection's thread has entered */

    yoke_request *request;
    const yoke_request_info *info;
    double submitted_at;
    json_t *custom_tools; /* their names, as keys */
    json_t *settings;     /* what an API adapter keeps of the request */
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
bool response_begin(struct response *response, json_t *body);

/* Takes the reference to `body`, and asks nothing of the model. Release the prompt's ids with yoke_free. */
int32_t *response_tokenize(struct response *response, json_t *body, size_t *count);

/* Waits for the whole reply, and writes it to the output. */
bool response_await(struct response *response);

/* Waits until the output has events, or the stream is `over`. */
void response_await_events(struct response *response);

/* Takes on the status for one of the library's codes, and returns false. */
bool response_fail_with(struct response *response, yoke_code code);

/* A client that is gone fails the response. One that is ahead has sent its next request, so its socket stays
 * readable. */
enum client_state { CLIENT_QUIET, CLIENT_AHEAD, CLIENT_GONE };
enum client_state response_watch_client(struct response *response);

/* Keeps the thread's error as the cause. If that was its memory tracker, the status and the message then say
 * so. */
void response_note_failure(struct response *response);

void response_free(struct response *response);

/* For API adapters. This one takes the reference to `event`. */
void response_send(struct response *response, json_t *event);

struct usage_counts {
    json_int_t prompt, cached, generated, reasoning;
};

struct usage_counts response_usage(const struct response *response);

static inline struct content_block *last_block(const struct choice_output *choice)
{
    return &choice->blocks[choice->block_count - 1];
}

/* The text of all blocks of a kind. */
json_t *joined_text(const struct choice_output *choice, yoke_event_kind kind);

/* A call's, parsed. */
json_t *block_arguments(const struct content_block *block);

/* A block's whole text or a custom call's input, and what is new in the last one, which then counts as sent.
 */
json_t *block_text(const struct content_block *block);
json_t *take_new_text(struct choice_output *choice);

/* A placeholder for the logprobs that were not sent yet. */
json_t *new_logprobs(struct response *response, const struct choice_output *choice, enum logprobs_list list);
