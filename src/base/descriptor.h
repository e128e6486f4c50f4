/* File descriptors that never block. */
#pragma once

#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>

/* After a failed read or write: whether to try again later. */
static inline bool descriptor_busy(void)
{
    return errno == EAGAIN || errno == EINTR;
}

/* Polls until something happens, a signal arrives or `deadline` passes, and for a second at most. */
void descriptors_wait(struct pollfd *watches, size_t count, double deadline);

/* Closes `*descriptor` unless it is -1, and makes it so. */
void descriptor_close(int *descriptor);

/* A pipe by which one thread wakes another. Both ends are closed on exec. */
bool descriptor_pipe(int ends[2]);
