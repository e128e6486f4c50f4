#include "comm/stream.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "comm/link.h"

struct backlog_piece {
    struct backlog_piece *next;
    size_t size, written;
    char data[];
};

void number_encode(uint8_t *bytes, uint32_t number)
{
    for (int i = 0; i < NUMBER_BYTES; i++)
        bytes[i] = (uint8_t)(number >> 8 * i);
}

uint32_t number_decode(const uint8_t *bytes)
{
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

bool backlog_add(struct backlog *backlog, const void *head, size_t head_size, const void *body,
                 size_t body_size)
{
    return backlog_add_parts(backlog, (struct iovec[]){{(void *)head, head_size}, {(void *)body, body_size}},
                             2);
}

bool backlog_add_parts(struct backlog *backlog, const struct iovec *parts, int count)
{
    struct backlog_piece *piece = allocate(1, sizeof *piece + parts_size(parts, count));
    if (!piece)
        return false;
    piece->size = parts_size(parts, count);
    parts_copy(piece->data, parts, count);
    *(backlog->first ? &backlog->last->next : &backlog->first) = piece;
    backlog->last = piece;
    backlog->size += piece->size;
    return true;
}

static void drop_first(struct backlog *backlog)
{
    struct backlog_piece *piece = backlog->first;
    backlog->first = piece->next;
    free(piece);
}

struct iovec backlog_front(const struct backlog *backlog)
{
    struct backlog_piece *piece = backlog->first;
    return (struct iovec){piece->data + piece->written, piece->size - piece->written};
}

void backlog_remove(struct backlog *backlog, size_t size)
{
    backlog->size -= size;
    if ((backlog->first->written += size) == backlog->first->size)
        drop_first(backlog);
}

bool backlog_write(struct backlog *backlog, int descriptor)
{
    while (backlog->first) {
        struct iovec front = backlog_front(backlog);
        ssize_t count = write(descriptor, front.iov_base, front.iov_len);
        if (count < 0)
            return descriptor_busy();
        backlog_remove(backlog, count);
        if ((size_t)count < front.iov_len)
            break;
    }
    return true;
}

void backlog_free(struct backlog *backlog)
{
    while (backlog->first)
        drop_first(backlog);
    *backlog = (struct backlog){0};
}
