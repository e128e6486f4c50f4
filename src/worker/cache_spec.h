/* What a model's layers keep of a sequence, and the pools of pages and slots that hold it. */
#pragma once

#include <stdbool.h>

#include "graph/step.h"

/* Beside a pool of pages for each cache group, there is one of slots for recurrent states. */
enum { POOL_SLOTS = CACHE_GROUPS, POOLS };

struct cache_spec {
    bool sees_all, recurrent;
    size_t window;
};
