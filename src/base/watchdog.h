/* What a thread at work shares with one that watches over it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/error.h"

struct watchdog {
    _Atomic uint64_t progress; /* grows with every small piece of work */
    _Atomic uint64_t
        nonfinite;     /* how often the work made something that is NaN or Inf out of finite values */
    atomic_bool armed; /* it does work that should make progress, and runs no code of its caller's */
    atomic_bool called_off, stuck;
    atomic_bool finishes_loading; /* even if it is called off, since the next job can use the weights */
};

/* Notes progress, and fails if the work is no longer wanted. Takes NULL too. */
static inline bool watchdog_advance(struct watchdog *watchdog)
{
    if (!watchdog)
        return true;
    atomic_fetch_add_explicit(&watchdog->progress, 1, memory_order_relaxed);
    return !watchdog->called_off || watchdog->finishes_loading || failure("the work was called off");
}
