/* Extends the prefix cache to the disk. Between steps, it copies new pages from the ranks for a thread to
 * write, and copies to the ranks what a thread has read for a new sequence. docs/reference/kv-cache.md has
 * the rules. */
#pragma once

#include "engine/scheduler.h"

/* For a scheduler over real ranks, with a prefix cache. */
struct disk_cache *disk_cache_open(struct scheduler *scheduler, uint64_t limit);
void disk_cache_close(struct disk_cache *self); /* takes NULL too */

/* Does what is due. If that needs the steps in flight to end first, it sets the scheduler's `paused`. It
 * fails only for a fault. */
bool disk_cache_tend(struct disk_cache *self);

/* Whether it has pages to copy now, for an engine that is idle. Takes NULL too. */
bool disk_cache_has_work(struct disk_cache *self);

/* Removes a sequence's pages, which may hold NaN or Inf. */
void disk_cache_forget(struct disk_cache *self, struct sequence *sequence);

uint64_t disk_cache_tokens_read(const struct disk_cache *self);
