/* Finds a model: in a local folder, in the Hugging Face cache, or on the hub. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct store;

/* Called as `file` arrives, also while another process is the one fetching it. `done` equals `total`
 * once, when the file is whole and checked. Files that were cached already are not reported. */
typedef void hub_progress(void *context, const char *file, uint64_t done, uint64_t total);

enum hub_files {
    HUB_TEXT,  /* configs, tokenizer and template files */
    HUB_ALL,   /* those and the weights */
    HUB_DRAFT, /* the same, or else a draft head in Mistral's own format */
    HUB_COPY,  /* those of HUB_ALL, and all of HUB_COMPANION_FILES */
};

/* Where convert keeps an MTP layer, outside the index. mlx-lm would refuse its tensors, or take them as a
 * sign of norms that are not converted yet. */
#define HUB_MTP_FILE "mtp-layer.safetensors"

/* It keeps a vision tower apart too, with its tensors as they were. */
#define HUB_VISION_FILE "vision-tower.safetensors"

#define HUB_MODULES_FILE "modules.json" /* of sentence-transformers */
#define HUB_PROCESSOR_FILE "processor_config.json"
#define HUB_IMAGE_PROCESSOR_FILE "preprocessor_config.json"

#define MISTRAL_CONFIG "params.json"
#define MISTRAL_WEIGHTS "consolidated.safetensors"

/* Shell patterns for the files that a model's tokenizer, templates, processor and licence are in, for yoke or
 * transformers. It ends with NULL. */
extern const char *const HUB_COMPANION_FILES[];

/* The folder to load `model` from: `model` itself if it is a folder, else the cache's snapshot of
 * ORG/NAME or ORG/NAME@REVISION, after downloading what that lacks. Any number of processes may ask
 * at once. `progress` may be NULL. Release the result with free. */
char *hub_resolve(const char *model, enum hub_files files, hub_progress *progress, void *context);

/* The same, but HUB_ALL fetches no weights. For that and an id, and for any GGUF model, it also gives a store
 * of them, which the caller closes. That asks the hub for what is read before there is a plan. */
char *hub_open(const char *model, enum hub_files files, struct store **store, hub_progress *progress,
               void *context);

/* Brings all of such a store's files whole into the Hugging Face cache. */
bool hub_complete(struct store *store, hub_progress *progress, void *context);

/* Has `announce` called, from any thread, once for each window of the hub's rate limit that is waited out. */
void hub_on_rate_limit(void (*announce)(double seconds));
