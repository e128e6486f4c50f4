/* What a thread at work shares with one that watches over it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/error.h"

struct vigil {
    _Atomic uint64_t progress; /* grows with every small piece of work */
    _Atomic uint64_t spoiled;  /* how often the work made something that is no number out of numbers */
    atomic_bool engaged;       /* it does work that should make progress, and runs no code of its caller's */
    atomic_bool called_off, stuck;
};

/* Notes progress, and fails if the work is no longer wanted. Takes NULL too. */
static inline bool vigil_advance(struct vigil *vigil)
{
    if (!vigil)
        return true;
    atomic_fetch_add_explicit(&vigil->progress, 1, memory_order_relaxed);
    return !vigil->called_off || failure("the work was called off");
}
