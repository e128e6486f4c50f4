/* Brings each rank the bytes of its portion. docs/downloads.md tells what happens, and why. */
#pragma once

#include "engine/stage.h"

/* A rank's bytes: of its portion, of those that it lacked, and that it took from the hub for any rank. */
struct haul {
    uint64_t needed, added, downloaded;
};

/* The whole job calls it together, with assigned stages. `pulling` also verifies the slices that are there,
 * and prepares no loading. `hauls` is [ranks]. */
bool supply_run(struct stage *stage, bool pulling, struct haul *hauls);
