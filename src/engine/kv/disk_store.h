/* The prefix cache's files, one for each page or slot. docs/internals/formats.md has the format. Several
 * processes may use the folder at once. Whatever fails here is a miss. */
#pragma once

#include "base/buffer.h"
#include "engine/kv/prefix_cache.h"

/* Set the first three members and zero the rest. One thread may write while others read. */
struct disk_store {
    char *folder;
    struct page_digest model; /* all that the KV cache depends on beside the tokens */
    uint64_t limit;
    uint64_t room, files_left; /* to write before the folder is next looked through */
    double retry_time;
};

/* The plan that reads or writes. Any plan uses the shared files. A degraded one writes files for its own
 * rounding instead, so that a host's absence cannot change the replies after its return. */
struct disk_user {
    uint64_t rounding; /* as plan_rounding gives it */
    bool degraded;
};

struct disk_key {
    struct page_digest digest;
    size_t pool, index;
    struct disk_user user;
};

/* It may not exist yet. Release it with free. */
char *disk_store_folder(void);

bool disk_store_has(const struct disk_store *store, const struct disk_key *key);

/* Replaces `records`. A damaged file is removed. */
bool disk_store_read(const struct disk_store *store, const struct disk_key *key, struct buffer *records);
bool disk_store_write(struct disk_store *store, const struct disk_key *key, const struct buffer *records);

void disk_store_touch(const struct disk_store *store, const struct disk_key *key);
void disk_store_remove(const struct disk_store *store, const struct disk_key *key);

/* Removes every model's files, and gives their bytes. */
bool disk_store_clear(uint64_t *bytes);
