/* A link over a stream of bytes in each direction, such as a socket. */
#pragma once

#include <sys/types.h>

#include "comm/link.h"

enum { PIPE_MOST_PARTS = 1 + LINK_MOST_PARTS };

/* One thread at a time writes, and one reads. Each kind of pipe starts its own struct with this one. */
struct pipe {
    /* These never wait. They return the bytes moved, or 0 if none can be yet, or minus an errno: EBADMSG
     * for bytes that were tampered with, and EPROTO for an end in the middle of a record. What a write does
     * not take must come first in the next. */
    ssize_t (*write)(struct pipe *pipe, const struct iovec *parts, int count);
    ssize_t (*read)(struct pipe *pipe, void *data, size_t size);

    /* These may return early. The first has been called `tries` times since the last write that moved
     * something, and returns soon after `stop`. The second returns 0, or an errno if the peer is gone. */
    void (*await_room)(struct pipe *pipe, int tries);
    int (*await_data)(struct pipe *pipe, double deadline);

    bool (*delivered)(struct pipe *pipe); /* whether what was written would survive closing */
    void (*stop)(struct pipe *pipe);      /* ends the bytes in this direction */
    void (*close)(struct pipe *pipe);
};

/* Takes over the pipe, unless it fails. `timeout` is the silence that the pipe reports as ETIMEDOUT. */
struct link *pipe_link(struct pipe *pipe, double timeout);
