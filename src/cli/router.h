/* `yoke server --models`: a router that starts and stops a `yoke server` for each model, as its catalog asks.
 * So a model's faults stay its own, and unloading it frees all of its memory on every rank. */
#pragma once

#include "cli/router_models.h"
#include "server/server.h"

/* It is set for the servers that a router starts. */
#define ROUTED_VARIABLE "YOKE_ROUTED"

/* A server's line on stderr once it listens and has loaded its model, with its name and its URL. */
#define SERVING_LINE "Serving %s at %s"

#define DRAINING_LINE "Finishing the requests under way; another signal ends them"

/* Returns the exit status. */
int run_router(const struct router_flags *flags, struct server_settings settings);
