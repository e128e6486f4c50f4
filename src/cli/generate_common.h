/* What `generate` and `chat` share: flags, the conversation, and streaming a reply. */
#pragma once

#include "cli/model_flags.h"
#include "cli/sampling.h"
#include "cli/saved_prompt.h"

struct reply_flags {
    struct sampling_flags sampling;
    int64_t seed;
    double xtc_probability, xtc_threshold;
    const char *system_prompt, *template_config, *cache_file;
    const char *schema; /* a command sets this itself */
    struct words stop_tokens, images;
    struct flag table[9];
};

/* Sets the defaults, and returns a table for `struct usage` that lives in `flags` and writes to it.
 * `flags->sampling.table` is another. */
const struct flag *reply_flags_table(struct reply_flags *flags);

/* Parses the command line, and goes on as run_model. A cache file may stand in for --model. */
int run_replying(const struct usage *usage, struct reply_flags *flags, struct model_flags *model, int argc,
                 char **argv, model_work *work, void *context);

/* A chat request that has the system prompt and the template's settings. */
json_t *start_conversation(const char *system_prompt, const char *template_config);
bool add_message(json_t *request, const char *role, const char *text, size_t size);

/* Adds a message from the user, after a list of images. The first one continues the saved prompt, if there is
 * one. */
bool add_user_message(json_t *request, const struct saved_prompt *saved, const json_t *images,
                      const char *text, size_t size);

/* Between these, Ctrl-C interrupts the model. */
void begin_interruptible(yoke_model *model);
void end_interruptible(void);

/* Answers `model->prompt`, and prints the text as it comes if `stream`. Ctrl-C ends the reply. */
const yoke_reply *reply_to_prompt(yoke_model *model, const struct reply_flags *flags, bool stream);
