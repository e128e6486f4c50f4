/* The environment variables of huggingface_hub, and its token file. */
#pragma once

#include <stdbool.h>

/* In stall timeouts: how long a file may make no progress. */
enum { RETRY_PATIENCE = 4 };

struct hub_settings {
    char *endpoint;       /* without a final slash */
    char *cache, *slices; /* the Hugging Face cache, and our store for one version of its format */
    char *token;          /* NULL if there is none */
    bool token_expired;   /* by the record of `hf auth login`, or by the hub's word */
    const char *authority_file, *authority_folder; /* certificates to trust; NULL for the system's */
    bool offline;
    double answer_timeout, stall_timeout; /* seconds of silence: for a listing, and within a file */
};

/* Free the settings whether or not this succeeds. */
bool hub_settings_read(struct hub_settings *settings);
void hub_settings_free(struct hub_settings *settings);

/* The folder for what yoke itself keeps, which may not exist yet. Release it with free. */
char *hub_own_cache(void);
