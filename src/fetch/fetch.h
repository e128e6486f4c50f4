/* Brings each rank the bytes of its portion. docs/downloads.md tells what happens, and why. */
#pragma once

#include "comm/group.h"
#include "hub/hub.h"
#include "plan/plan.h"

/* A rank's bytes: of its portion, of those that it lacked, and that it took from the hub for any rank. */
struct haul {
    uint64_t needed, added, downloaded;
};

/* One rank's view. */
struct supply_settings {
    yoke_group *job;
    struct model *model;
    const struct portion *portion;
    size_t tp_size, threads;
    bool pulling; /* also verifies the slices that are there, and prepares no loading */
    hub_progress *progress;
    void *context;
};

/* The whole job calls it together. `hauls` is [ranks]. */
bool supply_run(const struct supply_settings *settings, struct haul *hauls);
