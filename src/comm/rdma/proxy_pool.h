/* The proxies of this process. One whose port has closed is kept for the device's next port, since a Mac
 * needs a restart after too many protection domains.
 *
 * YOKE_RDMA_PROXY=1 or 0 says whether they are processes. Those run the yoke program that belongs to this
 * code, or the one that YOKE_PROGRAM names. */
#pragma once

#include <sys/types.h>

#include "comm/rdma/proxy.h"

struct proxy_handle {
    char *device;
    struct proxy_channel *channel;
    struct proxy own; /* unless it is a process */
    pid_t process;    /* or 0 */
    int socket;       /* to that */
    struct proxy_handle *next;
};

struct proxy_handle *proxy_pool_take(const char *device);

/* One that has crashed or hung is ended instead. */
void proxy_pool_give_back(struct proxy_handle *handle, bool works);

/* Ends all that were given back. That also happens at exit. */
void proxy_pool_clear(void);
