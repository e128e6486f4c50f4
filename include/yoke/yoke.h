/* yoke runs language models, on one computer or across several.
 *
 * A program becomes a cluster by asking for `ranks` or `hosts`, or by being started with `yoke launch`. Then
 * every rank calls yoke_load. Rank 0 uses the model as if it were alone, and the others call yoke_follow.
 * examples/generate.c shows both.
 *
 * A call that fails returns false or NULL, and yoke_error says why. One thread at a time may use a model.
 * Text is UTF-8.
 *
 * Later versions add members at the ends of these structs. Start settings from their defaults function, which
 * records their size, and do not copy or allocate the structs that the library returns. */
#ifndef YOKE_YOKE_H
#define YOKE_YOKE_H

#include "yoke/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct yoke_model yoke_model;

typedef struct yoke_load_settings {
    size_t size;
    const char *model;    /* a folder, or a Hugging Face id, which is downloaded if need be */
    const char *quantize; /* "nvfp4", "mxfp4", "mxfp8" or "affine2" to "affine8"; NULL runs it as stored */
    const char
        *quantize_except; /* "PATTERN[=FORMAT],...": matrices that stay as stored, or get that format */
    bool precise;         /* F32 activations and cache */
    bool random_weights;  /* needs only config.json */
    size_t threads;       /* 0 shares a machine's cores among its ranks */
    size_t memory_limit;  /* bytes for this rank, the program included; 0 for the device's memory */
    size_t step_tokens;   /* the most that one step computes; 0 leaves it to yoke */
    /* Called on rank 0 while a file or a rank's share comes, the last time with `done` equal to `total`.
     * `file` says which, for people. May be NULL. */
    void (*on_download)(void *context, const char *file, uint64_t done, uint64_t total);
    void *context;
    /* How ranks share the model. Rank 0's settings decide, and NULL or 0 leaves a choice to yoke. */
    const char *split;   /* "auto", "pipeline" or "tensor" */
    size_t stages;       /* a pipeline of so many tensor groups */
    const char *shares;  /* a weight for each rank, such as "2,1,1" */
    const char *experts; /* in a tensor group: "auto", "whole" or "sliced" */

    size_t kv_bits; /* for each number of the cached keys and values: 16, 8 or 4. 0 is 16 */
    /* Loading fails unless a sequence of so many tokens fits. With 0, yoke_context tells what does. */
    size_t context_tokens;
    /* What computes on this rank. NULL stands for YOKE_DEVICE, or else "auto", which takes a real GPU if
     * there is one, and else the "cpu". "gpu" takes any GPU, "gpu:N" the Nth from 0, and "ggml:NAME" any
     * device of ggml's by its name. The "emulator" runs our GPU kernels on the host, for tests. */
    const char *device;
    /* What proposes draft tokens for speculative decoding: "auto", which NULL stands for, "off",
     * "lookup", "draft" or "mtp". On the CPU it never changes a reply. Rank 0's settings decide. */
    const char *speculate;
    const char *draft_model;  /* a DFlash or EAGLE draft, or a smaller model; may be NULL */
    size_t draft_tokens;      /* the most draft tokens in a step, of which at most 63 are used. 0 is 15 */
    const char *adapter_path; /* a folder with a LoRA adapter of mlx-lm or PEFT, or NULL. Rank 0's decides */
    /* Rank 0 holds the model's vision tower, unless it is `text_only` or the model does not fit with it. */
    bool text_only;
    size_t max_image_tokens; /* larger images are scaled down. 0 leaves it to the model's processor */

    /* A program that no launcher started may ask for a cluster, of which it is rank 0: so many ranks on this
     * machine, or `hosts` or a `hostfile` as for the commands, with this machine first. The other ranks run
     * the program `yoke`, are started again when they are lost, and end with this one. */
    size_t ranks;
    const char *hosts, *hostfile;
} yoke_load_settings;

YOKE_API void yoke_load_defaults(yoke_load_settings *settings, size_t size); /* size is sizeof *settings */

/* Joins the job's other ranks, if there are any, and loads the model across them. From then on, a rank that
 * ends or is silent for YOKE_TIMEOUT seconds, 10 by default, makes the others' calls fail. The settings and
 * their strings must stay valid until yoke_close. */
YOKE_API yoke_model *yoke_load(const yoke_load_settings *settings);

/* On rank 0 this also ends the other ranks' yoke_follow. Takes NULL too. */
YOKE_API void yoke_close(yoke_model *model);

YOKE_API int yoke_rank(const yoke_model *model);
YOKE_API int yoke_rank_count(const yoke_model *model);

/* For ranks other than 0: computes this rank's share until rank 0 closes the model. */
YOKE_API bool yoke_follow(yoke_model *model);

/* All that follows is for rank 0. */

YOKE_API size_t yoke_vocabulary(const yoke_model *model);

/* The most tokens that a prompt and its reply may have together. */
YOKE_API size_t yoke_context(const yoke_model *model);

/* What a person should know about this model's files, or NULL. */
YOKE_API const char *yoke_warning(const yoke_model *model);

/* These two give ids that stay valid until the next call of either. The first takes text as it is, and adds
 * what the tokenizer puts around it, such as BOS. The second takes JSON, a list of messages or the body of a
 * chat request, and applies the model's chat template. There, only the template and the assistant's messages
 * make control tokens. */
YOKE_API const int32_t *yoke_tokenize(yoke_model *model, const char *text, size_t size, size_t *count);
YOKE_API const int32_t *yoke_tokenize_chat(yoke_model *model, const char *json, size_t *count);

/* Hears how many are done of the prompt's tokens that were not cached: with 0 at first, and then after each
 * step. `seconds_left` allows for later tokens costing more, and is -1 for the first few steps. */
typedef void yoke_progress(void *context, size_t done, size_t total, double seconds_left);

/* For a count below, as NAN is for a number: what the model's generation_config.json says. */
#define YOKE_FROM_MODEL (SIZE_MAX - 1)

/* All that says how to sample starts as the model's own. The values here hold where that is silent. */
typedef struct yoke_generate_settings {
    size_t size;
    size_t max_tokens;        /* SIZE_MAX, which runs to a stop token or the end of the context */
    float temperature;        /* 0, which takes the likeliest token */
    float top_p, min_p;       /* 1 and 0, which keep all */
    float repetition_penalty; /* 1, which is none */
    float presence_penalty, frequency_penalty;
    size_t top_k;          /* 0, which keeps all */
    size_t penalty_tokens; /* 20: how far the penalties look back. The model's own see the whole context */
    uint64_t seed;
    const int32_t *stop_tokens; /* beside the model's own */
    size_t stop_token_count;
    /* Gets the reply as it grows, in whole characters. Returning false ends the reply. May be NULL. */
    bool (*on_text)(void *context, const char *text, size_t size);
    void *context;              /* for both callbacks */
    yoke_progress *on_progress; /* may be NULL */
    const char *json_schema; /* the reply is JSON that is valid under it, unless it is cut off; may be NULL */
    /* With this probability, XTC rules out the tokens above the threshold, but for the least likely. Both are
     * 0. */
    float xtc_probability, xtc_threshold;
} yoke_generate_settings;

YOKE_API void yoke_generate_defaults(yoke_generate_settings *settings, size_t size);

typedef struct yoke_reply {
    const char *text; /* ends with a NUL */
    size_t text_size;
    const int32_t *tokens; /* without the stop token */
    size_t token_count;
    const char *finish_reason; /* "stop", "length" or "interrupted" */
    size_t cached_tokens;      /* of the prompt: those that an earlier call had computed or restored */
    double first_token_seconds;
    double prompt_tps, generation_tps; /* tokens a second */
    size_t guessed_tokens,
        accepted_tokens; /* how many draft tokens were verified, and how many of them were accepted */
} yoke_reply;

/* The reply stays valid until the next call. */
YOKE_API const yoke_reply *yoke_generate(yoke_model *model, const int32_t *prompt, size_t count,
                                         const yoke_generate_settings *settings);

/* Ends a running yoke_generate or yoke_cache_prompt soon. Any thread, or a signal handler, may call it. */
YOKE_API void yoke_interrupt(yoke_model *model);

/* Calls `on_logits` for each token in turn, with the yoke_vocabulary logits that follow it. If that returns
 * false, so does this. */
YOKE_API bool yoke_logits(yoke_model *model, const int32_t *tokens, size_t count,
                          bool (*on_logits)(void *context, size_t position, const float *logits),
                          void *context);

/* A prompt cache is a file with the KV cache of some tokens, which spares computing them again. It can be
 * restored on any ranks and split, into the same model with the same `quantize`, `quantize_except`, `kv_bits`
 * and `precise`. */
typedef struct yoke_prompt_cache yoke_prompt_cache;

typedef struct yoke_cache_settings {
    size_t size;
    const char *path;
    const char *note;           /* any text to keep in the file; may be NULL */
    yoke_progress *on_progress; /* may be NULL */
    void *context;
} yoke_cache_settings;

YOKE_API void yoke_cache_defaults(yoke_cache_settings *settings, size_t size);

/* Computes those of the tokens that are not cached yet, and writes the file: whole, or not at all. */
YOKE_API bool yoke_cache_prompt(yoke_model *model, const int32_t *tokens, size_t count,
                                const yoke_cache_settings *settings);

/* Reads only the file's tokens and note, which stay valid until it is closed. */
YOKE_API yoke_prompt_cache *yoke_cache_open(const char *path);
YOKE_API void yoke_cache_close(yoke_prompt_cache *cache); /* takes NULL too */
YOKE_API const int32_t *yoke_cache_tokens(const yoke_prompt_cache *cache, size_t *count);
YOKE_API const char *yoke_cache_note(const yoke_prompt_cache *cache);

/* Replaces the model's cache with the file's. A prompt that starts with all of the file's tokens, and has at
 * least one more, then costs only the rest. The model stays usable if the file is refused. */
YOKE_API bool yoke_cache_restore(yoke_model *model, const yoke_prompt_cache *cache);

typedef struct yoke_rank_report {
    const char *host, *device;
    size_t first_layer, layer_count, threads;
    size_t weight_bytes, cache_bytes; /* the second is what was used so far */
    size_t peak_bytes;                /* of the rank's whole process */
    const char *experts;              /* "whole" or "sliced" where ranks share a layer's experts, else NULL */
    const char *const *links;         /* how it reaches each rank, as yoke_group_link says */
    /* On a GPU */
    size_t added_bytes;            /* by which its types are wider than the weights' own */
    double weight_error;           /* that they add: a root mean square, over that of the weights */
    size_t synchronisations;       /* how often the latest step waited for it */
    const char *fallbacks;         /* the operations that it left to the CPU, or NULL */
    const char *remark;            /* why a GPU, or yoke's own kernels for it, were passed over; or NULL */
    size_t total_synchronisations; /* since the model was loaded */
    size_t expired_waits; /* how often the GPU gave up waiting for a collective, and went on from it later */
} yoke_rank_report;

/* Asks a rank for its figures, which stay valid until the next call. */
YOKE_API const yoke_rank_report *yoke_report(yoke_model *model, int rank);

#ifdef __cplusplus
}
#endif

#endif
