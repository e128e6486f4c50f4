/* Brings each rank the bytes of its shard. docs/reference/downloads.md tells what happens, and why. */
#pragma once

#include "comm/group.h"
#include "hub/hub.h"
#include "plan/plan.h"

/* A rank's bytes: of its shard, of those that it lacked, and that it took from the hub for any rank. */
struct fetch_stats {
    uint64_t needed, added, downloaded;
};

/* One rank's view. */
struct fetch_settings {
    yoke_group *job;
    struct model *model;
    const struct rank_shard *rank_shard;
    size_t tp_size, threads;
    bool pulling;  /* prepares no loading */
    bool verifies; /* the slices that are there */
    hub_progress *progress;
    void *context;
};

/* The whole job calls it together. `fetches` is [ranks]. */
bool fetch_run(const struct fetch_settings *settings, struct fetch_stats *fetches);
