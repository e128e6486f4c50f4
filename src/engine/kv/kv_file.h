/* A sequence's KV cache as a file, which is the same for any split. docs/internals/formats.md has its format.
 */
#pragma once

#include "engine/leader_executor.h"
#include "engine/scheduler.h"

/* A file that is open for reading. */
struct kv_file {
    const char *path;
    const char *model; /* as it was named to save the file, or NULL */
    const int32_t *tokens;
    size_t token_count;
    struct image_spans images; /* without pixels */
    const char *note;

    int descriptor;
    json_t *metadata;
    struct tensors tensors;
    struct arena arena;
};

static inline struct prompt kv_file_prompt(const struct kv_file *file)
{
    return (struct prompt){file->tokens, file->token_count, &file->images};
}

/* Fails if the file could not be made or would replace another kind, so that a person hears of it before a
 * long computation. */
bool kv_file_probe(const char *path);

/* Saves all of a sequence, which must be computed, with any text as a note. */
bool kv_file_save(const char *path, const char *note, const struct worker_settings *settings,
                  struct scheduler *scheduler, const struct sequence *sequence);

/* Reads all but the cache itself. Close the file after a failure too. */
bool kv_file_open(struct kv_file *file, const char *path);
void kv_file_close(struct kv_file *file);

/* Fails if the file is of another model, or of settings that compute another cache. */
bool kv_file_check(const struct kv_file *file, const struct worker_settings *settings,
                   const struct model *model);

/* Makes a sequence that of a checked file. A failure may leave it empty. */
bool kv_file_restore(const struct kv_file *file, struct scheduler *scheduler, struct sequence *sequence);
