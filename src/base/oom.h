/* For a search that takes any failure for a "no", and so would hide a lack of memory. */
#pragma once

#include <stddef.h>

/* How many of this thread's calls of memory.h have failed. */
size_t oom_count(void);

/* What this thread must undo if the program gives up for lack of memory. It must not allocate, and NULL takes
 * it back. */
void oom_set_cleanup(void (*cleanup)(void *context), void *context);
void oom_run_cleanup(void);
