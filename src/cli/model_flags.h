/* What the commands that run a model share: their flags, starting the ranks, and figures about them. */
#pragma once

#include "api/model.h"
#include "cli/ranks.h"

enum { LARGEST_TEXT = 256 << 20 };

struct model_flags {
    yoke_load_settings settings;
    int64_t threads, step_tokens, stages, kv_bits, context, restarts, drafts, image_tokens;
    const char *devices, *memory_limits;
    bool pipeline, replan, always_draft, trusts_slices;
    bool metered, serving;      /* as in worker_settings; a command sets these five itself */
    bool routed;                /* a router has started this server, so requests wait for it to load */
    bool imagined;              /* the memory limits are not for the ranks that run */
    bool speculates_by_default; /* whether --speculate is auto by default */
    size_t profile_events;      /* for all ranks together */
    struct rank_flags ranks;
    struct flag table[24], speculation_table[5];
};

/* Sets the defaults, and returns a table for `struct usage` that lives in `flags` and writes to it.
 * `flags->ranks.table` is another. */
const struct flag *model_flags_table(struct model_flags *flags);

/* One more, for commands that decode. Without it they never speculate, and with it, they do unless `plain`.
 */
const struct flag *speculation_flags_table(struct model_flags *flags, bool plain);

/* Parses the command line, and checks the flags above. Returns KEEP_GOING, or the exit status. */
int parse_model_flags(const struct usage *usage, struct model_flags *flags, int argc, char **argv);
int settle_model_flags(const char *command, struct model_flags *flags); /* its second half */

/* How many values --memory-limit has. */
size_t memory_limit_count(const struct model_flags *flags);

/* A rank's own --memory-limit, or 0. Fails if that is a list for another count of ranks. */
bool memory_limit_of(const struct model_flags *flags, size_t rank, size_t ranks, size_t *bytes);

/* The text of a flag such as --prompt, or stdin for "-". */
bool read_prompt(const char *flag, struct buffer *text);

/* Gets a model that is open but not loaded, so that it can check its input first. */
typedef bool model_work(yoke_model *model, void *context);

/* Starts the ranks that the flags ask for, does `work` on rank 0, and returns the exit status. */
int run_model(const struct model_flags *flags, int argc, char **argv, model_work *work, void *context);

/* A line on stderr, if there were any. */
void print_speculation(size_t drafted, size_t accepted);

/* Describes on stderr the ranks of a loaded model and their devices. */
void announce_ranks(yoke_model *model);

/* Adds `ranks`, `peak_memory` and `random_weights` to a result, which may be NULL after a failure. Prints the
 * result as JSON, or else the ranks' figures on stderr. Takes the reference. */
bool finish_result(yoke_model *model, json_t *result, bool as_json);
