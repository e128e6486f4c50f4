/* The request API: continuous batching, prefix caching, tool calls, structured output, stop strings and
 * logprobs. `yoke server` stands on it, and examples/batch.c shows it.
 *
 * Any thread may make any call, except that one thread at a time polls a given request. A call that fails
 * returns false or NULL, and yoke_error and yoke_error_code say why. Settings and returned structs grow as
 * yoke.h describes. */
#ifndef YOKE_ENGINE_H
#define YOKE_ENGINE_H

#include "yoke/yoke.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct yoke_engine yoke_engine;
typedef struct yoke_request yoke_request;

typedef struct yoke_engine_settings {
    size_t size;
    size_t max_sequences;           /* 32: how many are decoded at once, if memory allows. At most 256 */
    size_t max_prefills;            /* 8: how many of those may be in prefill */
    size_t max_queue;               /* 128: how many requests may wait. More fail with YOKE_BUSY */
    size_t cached_prompts;          /* 32: how many conversations the prefix cache keeps */
    size_t prefix_cache_bytes;      /* SIZE_MAX: the most memory for those, on all ranks together */
    const char *chat_template;      /* Jinja that replaces the model's, or NULL */
    const char *template_variables; /* a JSON object for the chat template, or NULL */
    /* `max_tokens` and the sampling for requests that do not say. NULL leaves them to the model. */
    const yoke_generate_settings *defaults;
    /* Requests bring their images as data URLs. These two let them name others, which is off. */
    bool fetch_image_urls;    /* by http and https, with the access to the network that this process has */
    const char *image_folder; /* by a path or file URL within it. It must stay valid */
    size_t
        disk_cache_bytes; /* 32 GB: the most that the prefix cache keeps under YOKE_CACHE. 0 turns that off */
} yoke_engine_settings;

YOKE_API void yoke_engine_defaults(yoke_engine_settings *settings, size_t size);

/* Loads a model as yoke_load does. On rank 0, a thread of the engine's own then computes what is submitted.
 * The other ranks call yoke_engine_follow, which returns when rank 0 closes. */
YOKE_API yoke_engine *yoke_engine_open(const yoke_load_settings *model, const yoke_engine_settings *settings);
YOKE_API int yoke_engine_rank(const yoke_engine *engine);
YOKE_API bool yoke_engine_follow(yoke_engine *engine);

/* Whether the model has its vision tower. If not, a request with an image fails, and says why. */
YOKE_API bool yoke_engine_takes_images(const yoke_engine *engine);

/* Both refuse new requests with YOKE_UNAVAILABLE. The second also fails those that are under way. */
YOKE_API void yoke_engine_drain(yoke_engine *engine);
YOKE_API void yoke_engine_abort(yoke_engine *engine);

/* Every request must have been freed. Takes NULL too. */
YOKE_API void yoke_engine_close(yoke_engine *engine);

/* A JSON object with the engine's health, load, ranks and counters, as docs/reference/library.md lists them.
 * Release it with yoke_free. */
YOKE_API char *yoke_engine_status(yoke_engine *engine);

/* A JSON object with the model's `config`, `vocab_size`, `stop_token_ids`, `special_token_ids`, the
 * `special_tokens` by name, and its `chat_template` and a `warning`, which may be null. Release it with
 * yoke_free. */
YOKE_API char *yoke_engine_describe(const yoke_engine *engine);

typedef enum yoke_request_kind {
    YOKE_CHAT,       /* the body of OpenAI's /v1/chat/completions, with text, images and function tools */
    YOKE_COMPLETION, /* the body of its /v1/completions, whose prompt may be token ids */
    YOKE_EMBEDDING,  /* the body of its /v1/embeddings. Each input is a choice, which ends with its embedding
                      */
    /* The body of /v1/rerank. Each document is a choice, which ends with its score. With an embedding model,
     * the query comes before them, and all end with embeddings of unit length. */
    YOKE_RERANK,
    /* A completion of one choice, whose caller samples. It gets the logits for each token of the reply, and
     * answers with yoke_resume. With `echo`, it first gets those that follow the prompt's earlier tokens. */
    YOKE_LOGITS,
} yoke_request_kind;

enum { YOKE_MAX_TOOLS = 1024, YOKE_MAX_CHOICES = 128, YOKE_MAX_INPUTS = 2048 };

/* Checks and tokenizes a request on the calling thread, and queues it. docs/reference/server.md lists the
 * fields. */
YOKE_API yoke_request *yoke_submit(yoke_engine *engine, yoke_request_kind kind, const char *json,
                                   size_t size);

/* The token ids of a request's first prompt, however long it is. Release them with yoke_free. */
YOKE_API int32_t *yoke_engine_tokenize(yoke_engine *engine, yoke_request_kind kind, const char *json,
                                       size_t size, size_t *count);

/* The text of a chat's prompt, as its template renders it. Release it with yoke_free. */
YOKE_API char *yoke_engine_render(yoke_engine *engine, const char *json, size_t size, size_t *text_size);

/* The text of token ids, with U+FFFD for bytes that are no UTF-8, and a NUL. Release it with yoke_free. */
YOKE_API char *yoke_engine_detokenize(yoke_engine *engine, const int32_t *tokens, size_t count, size_t *size);

typedef struct yoke_request_info {
    size_t prompt_count, choice_count; /* each prompt has an equal run of the choices */
    const size_t *prompt_tokens;       /* [prompt_count] */
    bool stream, logprobs;
    size_t top_logprobs;
    /* For an event loop: it becomes readable when there are events. Poll until YOKE_EVENT_NONE before waiting
     * for it again. */
    int descriptor;
} yoke_request_info;

YOKE_API const yoke_request_info *yoke_request_describe(const yoke_request *request);

/* How many tokens of the first prompt are prefilled or cached. */
YOKE_API size_t yoke_request_progress(const yoke_request *request);

typedef enum yoke_event_kind {
    YOKE_EVENT_REASONING, /* more of the reasoning, in whole characters */
    YOKE_EVENT_TEXT,      /* more of the answer */
    YOKE_EVENT_TOOL_CALL, /* a whole call: the tool's `name`, and its arguments as a JSON object in `text` */
    /* Only in a stream: more of a call's arguments. Then comes the whole call, or else word that it was
     * malformed or cut off. */
    YOKE_EVENT_TOOL_CALL_DELTA,
    YOKE_EVENT_TOOL_CALL_DROPPED,
    YOKE_EVENT_TOKEN,  /* a token, before its text. With `echo` and `logprobs`, the prompt's come first */
    YOKE_EVENT_FINISH, /* a choice has ended. `text` is the stop string, if there was one */
    YOKE_EVENT_NONE,   /* nothing came in time */
    YOKE_EVENT_DONE,   /* every choice has ended. This and the next repeat */
    YOKE_EVENT_ERROR,  /* the request has failed, with a `code` and the message in `text` */
    YOKE_EVENT_LOGITS, /* in `values` */
} yoke_event_kind;

typedef struct yoke_logprob {
    int32_t token;
    float value; /* NAN for a prompt's first token */
} yoke_logprob;

typedef struct yoke_event {
    yoke_event_kind kind;
    size_t choice;
    const char *text; /* ends with a NUL */
    size_t text_size;
    const char *name;

    int32_t token;                /* at a choice's end, its last, which may be a stop token */
    const yoke_logprob *logprobs; /* if they were asked for: the token's own, and then the likeliest */
    size_t logprob_count;

    const char *finish_reason;  /* "stop" or "length" */
    size_t completion_tokens;   /* with the stop token */
    size_t reasoning_tokens;    /* among those */
    size_t cached_tokens;       /* of the prompt */
    double first_token_seconds; /* since it was queued */
    double decode_seconds;      /* since then */

    yoke_code code;

    const float *values; /* logits, or when a choice ends, its embedding or score */
    size_t value_count;
} yoke_event;

/* Gives the next event, valid until the next call, and waits so many seconds for it at most, which may be 0
 * or INFINITY. Unless the request has `"stream": true`, only the end of a choice ends a wait early. */
YOKE_API const yoke_event *yoke_poll(yoke_request *request, double seconds);

/* For YOKE_LOGITS: gives the token that follows the latest logits. */
YOKE_API bool yoke_resume(yoke_request *request, int32_t token);

/* The two halves of the request's own sampling, on the calling thread. `tokens` are its prompt and its reply
 * so far. The first applies its biases and penalties in place, and the second does all the rest. */
YOKE_API bool yoke_process_logits(const yoke_request *request, float *logits, const int32_t *tokens,
                                  size_t count);
YOKE_API bool yoke_sample(const yoke_request *request, float *logits, const int32_t *tokens, size_t count,
                          int32_t *token);

/* Stops the request within a step. Unless it is done, it fails with YOKE_CANCELLED. */
YOKE_API void yoke_cancel(yoke_request *request);

/* Cancels it, and waits for the rest of the step. Takes NULL too. */
YOKE_API void yoke_request_free(yoke_request *request);

/* A token's bytes, which need not be whole characters, and a NUL. Release them with yoke_free. */
YOKE_API char *yoke_token_bytes(const yoke_engine *engine, int32_t token, size_t *size);

#ifdef __cplusplus
}
#endif

#endif
