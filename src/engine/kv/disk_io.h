/* The two threads that read and write a disk_store, so that no step waits for a disk. One other thread calls
 * these.
 */
#pragma once

#include "engine/kv/disk_store.h"

/* A page's records on their way. Release it with disk_item_free. */
struct disk_item {
    struct disk_item *next;
    struct disk_key key;
    struct buffer records;

    /* To touch or remove, the writer takes a prefix's digests, and of the key only its user. */
    enum { DISK_WRITE, DISK_TOUCH, DISK_REMOVE } action;
    struct page_digest *digests;
    size_t count;
};

void disk_item_free(struct disk_item *item);

/* Takes the store's folder. Each direction holds up to `buffer_bytes`, and at least one item. */
struct disk_io *disk_io_start(struct disk_store store, size_t buffer_bytes);

/* Waits a little for the writer. A thread that a disk holds up for longer is left to free what it shares. */
void disk_io_stop(struct disk_io *io);

bool disk_io_can_write(struct disk_io *io);
void disk_io_write(struct disk_io *io, struct disk_item *item); /* takes it */

/* Looks for the furthest end of a page beyond `first` from which a sequence can go on, and reads what that
 * takes: the pages that see all tokens, then the window's, then the state. It replaces any earlier search,
 * and takes the digests. */
void disk_io_search(struct disk_io *io, struct page_digest *digests, size_t first, size_t count,
                    struct cache_spec cache_spec, struct disk_user user);
void disk_io_cancel(struct disk_io *io);

struct disk_progress {
    size_t end;  /* the page after the last that is being read, or 0 */
    bool ready;  /* the buffer is full */
    bool over;   /* no more will come, beyond what is in the buffer */
    bool failed; /* some of it could not be read */
    size_t items;
};

/* Waits until it is ready or over, but not beyond a time on clock_now. */
struct disk_progress disk_io_await(struct disk_io *io, double deadline);
struct disk_item *disk_io_take(struct disk_io *io); /* or NULL */
