/* What `yoke server --models` does before it listens: it plans each model, divides the memory among them, and
 * downloads their weights. */
#pragma once

#include "cli/model_flags.h"
#include "server/catalog.h"

/* What the server's command line says. */
struct router_flags {
    const struct usage *usage;
    char **argv;
    const struct model_flags *model;
    const char *name, *list; /* of the default model, and --models */
    double idle_seconds, drain_seconds;
    size_t max_queue;
};

/* Zeroed, it is empty. */
struct router_models {
    struct catalog catalog;
    struct words commands[MOST_MODELS]; /* that start their servers */
    size_t request_bytes;               /* for the requests that the router itself holds */
    struct arena arena;
};

/* Returns KEEP_GOING, or the exit status. */
int router_models_prepare(struct router_models *models, const struct router_flags *flags);
void router_models_free(struct router_models *self);
