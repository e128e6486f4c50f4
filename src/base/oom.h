/* For a search that takes any failure for a "no", and so would hide a lack of memory. */
#pragma once

#include <stddef.h>

/* How many of this thread's calls of memory.h have failed. */
size_t oom_count(void);
