/* The text of a node's systemd unit or launchd property list. */
#pragma once

#include "base/buffer.h"

#define UNIT_MARK "Written by yoke node, which may replace or remove this file."
#define LAUNCHD_LABEL "yoke.node"

/* The lists end with NULL. */
struct service_unit {
    const char *const *command;
    const char *const *variables; /* NAME=VALUE */
    bool system_wide;
    const char *user; /* to run as, if that is not who loads it; or NULL */
    const char *log;  /* for launchd, which has no journal */
};

/* These fail for a control character, which neither format can hold everywhere. */
bool unit_for_systemd(const struct service_unit *unit, struct buffer *text);
bool unit_for_launchd(const struct service_unit *unit, struct buffer *text);
