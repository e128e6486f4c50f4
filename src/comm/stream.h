/* Numbers on the wire, and the bytes that a socket has yet to take. */
#pragma once

#include <stdint.h>
#include <sys/uio.h>

#include "base/descriptor.h"

/* Numbers travel as four bytes, lowest first. */
enum { NUMBER_BYTES = 4 };
void number_encode(uint8_t *bytes, uint32_t number);
uint32_t number_decode(const uint8_t *bytes);

/* Bytes that a descriptor could not take yet. A zeroed backlog is empty. */
struct backlog {
    struct backlog_piece *first, *last;
    size_t size;
};

/* Adds a copy of `head` and then `body`, or nothing. */
bool backlog_add(struct backlog *backlog, const void *head, size_t head_size, const void *body,
                 size_t body_size);
bool backlog_add_parts(struct backlog *backlog, const struct iovec *parts, int count);

/* The first bytes of a backlog that is not empty, and how to remove some of those. */
struct iovec backlog_front(const struct backlog *backlog);
void backlog_remove(struct backlog *backlog, size_t size);

/* Writes what fits now. On failure errno has the cause. */
bool backlog_write(struct backlog *backlog, int descriptor);

void backlog_free(struct backlog *backlog);
