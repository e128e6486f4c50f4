/* Reads and writes a rank's shard of the KV cache, for what the leader saves or restores. */
#pragma once

#include "worker/protocol.h"
#include "worker/worker.h"

/* Both write a MESSAGE_RECORDS. The second is for a follower's MESSAGE_READ_CACHE or MESSAGE_WRITE_CACHE. */
bool kv_access_serve(const struct worker *worker, const struct cache_request *request, struct buffer *answer);
bool kv_access_answer(const struct worker *worker, const struct buffer *message, struct buffer *answer);
