/* Reads and writes KV cache as if a single rank held all of it. The leader works out from the plan which
 * heads each rank has, and asks for just those. */
#pragma once

#include "engine/leader_executor.h"
#include "engine/scheduler.h"

struct kv_transfer {
    struct scheduler *scheduler;
    struct kv_holder *holdings; /* in the order of the model's operations, and then the speculator's */
    size_t holding_count, holding_capacity;
    struct buffer share; /* one rank's records */
    bool open;
};

/* It serves until the plan changes. Free it after a failure too. */
bool kv_transfer_create(struct kv_transfer *transfer, struct scheduler *scheduler);
void kv_transfer_free(struct kv_transfer *transfer);

/* No step may be in flight from the first of these to the second, which must follow even a failure. */
bool kv_transfer_open(struct kv_transfer *transfer);
bool kv_transfer_close(struct kv_transfer *transfer, bool ok); /* returns whether all went well */

/* For one operation of the model's own graph. `records` is [count][cache_heads][device_record_bytes], for a
 * sequence's entries from `position` on. A recurrent state is like one entry. */
bool kv_transfer_read(struct kv_transfer *transfer, const struct sequence *sequence, const yoke_array *array,
                      size_t position, size_t count, void *records);
bool kv_transfer_write(struct kv_transfer *transfer, const struct sequence *sequence, const yoke_array *array,
                       size_t position, size_t count, const void *records);

/* For all that a page or slot holds: those records, operation after operation. */
size_t kv_transfer_page_bytes(const struct kv_transfer *transfer, struct pool_page page);
bool kv_transfer_page(struct kv_transfer *transfer, struct pool_page page, void *records, bool writes);
