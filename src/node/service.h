/* Has systemd or launchd run a node, from the start of the machine on. For root that is a system service,
 * which under sudo runs as the user who called that. For anyone else it is a service of their own. */
#pragma once

#include <stdbool.h>

struct service {
    const char *manager;      /* "systemd" or "launchd" */
    const char *const *flags; /* of `yoke node`, up to a NULL */
    void (*note)(const char *line);
};

/* These replace or remove only a unit that yoke wrote. */
bool service_install(const struct service *service);
bool service_uninstall(const struct service *service);
