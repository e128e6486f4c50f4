/* Reads and writes one sequence's KV cache as if a single rank held all of it. The leader works out from the
 * plan which heads each rank has, and asks for just those. */
#pragma once

#include "engine/leader_executor.h"
#include "engine/scheduler.h"

struct kv_transfer {
    struct scheduler *scheduler;
    const struct sequence *sequence;
    struct kv_holder *holdings;
    size_t holding_count, holding_capacity;
    struct buffer share; /* one rank's records */
    bool open;
};

/* No step may be in flight from the first of these to the second, which must follow even a failure. */
bool kv_transfer_open(struct kv_transfer *transfer, struct scheduler *scheduler,
                      const struct sequence *sequence);
bool kv_transfer_close(struct kv_transfer *transfer, bool ok); /* returns whether all went well */

/* `array` is of the model's own graph. `records` is [count][cache_heads][device_record_bytes], for the
 * entries from `position` on. A recurrent state is like one entry. */
bool kv_transfer_read(struct kv_transfer *transfer, const yoke_array *array, size_t position, size_t count,
                      void *records);
bool kv_transfer_write(struct kv_transfer *transfer, const yoke_array *array, size_t position, size_t count,
                       const void *records);
