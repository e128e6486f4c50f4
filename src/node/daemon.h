/* The node itself. It parses nothing from the network: it accepts connections, starts a process for each,
 * keeps its record current, advertises itself, and keeps any installed server running. */
#pragma once

#include <stdbool.h>

#define SYNC_FLAG "--sync" /* of `yoke node`, which runs pairing_sync */

enum { USUAL_NODE_PORT = 32320 };

struct node_settings {
    const char *name;   /* NULL keeps the last, and is the host's at first */
    const char *listen; /* NULL for every address */
    bool discovers;
    void (*log)(const char *line); /* from any thread */
};

/* Returns after SIGINT, SIGTERM or SIGHUP. SIGPIPE must be ignored. */
bool node_run(const struct node_settings *settings);
