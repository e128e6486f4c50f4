/* A few threads for work that waits on a network or a disk. Unlike a pool's, they never spin. */
#pragma once

#include "base/pool.h"

enum { IO_POOL_THREADS = 4 };

/* As pool_try. Items start in order. */
bool io_pool_try(size_t count, pool_attempt *attempt, void *context);
