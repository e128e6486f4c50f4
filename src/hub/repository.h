/* One model: its name, its place in the cache, and its address on the hub. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "base/error.h"
#include "base/folder.h"
#include "base/json.h"
#include "hub/checksum.h"
#include "hub/http.h"
#include "hub/hub.h"
#include "hub/settings.h"

enum { LONGEST_ID = 200 };

struct repository {
    char id[LONGEST_ID + 1];      /* ORG/NAME */
    char folder[LONGEST_ID + 16]; /* models--ORG--NAME */
    const char *revision;
    char revision_in_url[LONGEST_ID + 1];
    char *name, *variant; /* what the user gave, in two. The second chooses GGUF files, and may be NULL */
    char commit[SHA1_DIGITS + 1];
    json_t *listing;   /* that commit's files; see listing.h */
    bool by_name;      /* the hub cannot list them, so the listing holds just those looked up */
    long refusal;      /* 401, 403 or 404 if the hub said no to the last request, else 0 */
    bool rate_limited; /* the last request ended with 429 */
    struct hub_settings settings;
    struct http http;
    hub_progress *progress;
    void *context;
};

/* `model` is ORG/NAME, ORG/NAME@REVISION or the address of its page, with any :VARIANT, and is known not to
 * be a folder. Close the repository whether or not this succeeds. */
bool repository_open(struct repository *repository, const char *model);
void repository_close(struct repository *repository);

/* A path inside the model's folder in the cache. */
PRINTF_LIKE(3)
bool repository_path(const struct repository *repository, char path[PATH_MAX], const char *format, ...);

/* The address of a file at `revision`. Release it with free. */
char *repository_file_url(const struct repository *repository, const char *revision, const char *name);

/* http_get, with the hub's refusals put in terms of the model and the token. */
bool repository_get(struct repository *repository, struct http_request *request);

/* Whether `name` is a relative path that stays inside its folder and is safe to print. */
bool is_plain_path(const char *name);
