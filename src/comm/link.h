/* An ordered, reliable stream of messages to and from one peer. Each kind of link starts its own struct with
 * this one. Errors give only the cause: the group adds the peer's name. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

#include "base/buffer.h"

/* A message may be a little larger than a group's largest, for the labels that are added to its end. */
enum { LINK_MOST_PARTS = 4, LINK_LARGEST_MESSAGE = (1 << 30) + 256 };

enum arrival { ARRIVED, LATE, LOST };

struct link {
    /* Sends the parts, some of which may be empty, as one message. Any thread may call it, and it never
     * waits: what the peer cannot take yet is copied, and follows without further calls. Fails if the peer is
     * gone, or if 2 GiB would be waiting for it. */
    bool (*send)(struct link *link, const struct iovec *parts, int count);

    /* Replaces `message`, whose data may move, with the next one. One thread at a time calls it. It sleeps
     * until `deadline`, a time on clock_now, and need not spin: callers do that, with a deadline of 0, so
     * such a call should be cheap. LATE loses nothing. LOST comes after all that did arrive, and stays. */
    enum arrival (*receive)(struct link *link, struct buffer *message, double deadline);

    /* Discards what has come in, and says whether closing now would lose nothing sent. Never waits. */
    bool (*settle)(struct link *link);

    void (*close)(struct link *link);

    /* For a link over one cable: a count that grows whenever anything comes in. Any thread may call it. */
    uint64_t (*heard)(struct link *link);
};

/* How a link's error begins when the other end ended it. */
#define LINK_CLOSED "it closed the connection"

static inline bool link_was_closed(const char *error)
{
    return strncmp(error, LINK_CLOSED, sizeof LINK_CLOSED - 1) == 0;
}

static inline bool link_send(struct link *link, const void *data, size_t size)
{
    return link->send(link, &(struct iovec){(void *)data, size}, 1);
}

/* For a send: whether a message may join the bytes that are `waiting` for the peer. */
static inline bool link_has_room(size_t waiting, size_t size)
{
    return waiting + size < (size_t)2 << 30 || failure("2 GiB would be waiting for it");
}

/* For when a late message is a failure. */
static inline bool link_receive(struct link *link, struct buffer *message, double deadline)
{
    enum arrival arrival = link->receive(link, message, deadline);
    return arrival == LATE ? failure("it did not answer in time") : arrival == ARRIVED;
}

/* For a receive: `message` gets what has come, and its old buffer takes the next, so that a steady exchange
 * copies and allocates nothing. */
static inline void link_hand_over(struct buffer *incoming, struct buffer *message)
{
    struct buffer spare = {.data = message->data, .capacity = message->capacity};
    *message = *incoming;
    *incoming = spare;
}

/* Skips NULLs. */
static inline void links_close(struct link *const *links, int count)
{
    for (int i = 0; i < count; i++)
        if (links[i])
            links[i]->close(links[i]);
}

/* For setting up, at both ends. One trades `size` bytes. The other fails at both ends unless both are `ok`,
 * with the error of one that is not. */
bool link_swap(struct link *link, const void *ours, void *theirs, size_t size, double deadline);
bool link_agree(struct link *link, bool ok, double deadline);

static inline size_t parts_size(const struct iovec *parts, int count)
{
    size_t size = 0;
    for (int i = 0; i < count; i++)
        size += parts[i].iov_len;
    return size;
}

static inline void parts_copy(char *out, const struct iovec *parts, int count)
{
    for (int i = 0; i < count; out += parts[i++].iov_len)
        if (parts[i].iov_len)
            memcpy(out, parts[i].iov_base, parts[i].iov_len);
}

/* Describes `size` bytes of the parts, from `start`, in at most `count` others. Returns how many. */
static inline int parts_slice(const struct iovec *parts, int count, size_t start, size_t size,
                              struct iovec *slice)
{
    int used = 0;
    for (int i = 0; i < count && size > 0; i++) {
        if (start >= parts[i].iov_len) {
            start -= parts[i].iov_len;
            continue;
        }
        size_t length = parts[i].iov_len - start < size ? parts[i].iov_len - start : size;
        slice[used++] = (struct iovec){(char *)parts[i].iov_base + start, length};
        size -= length;
        start = 0;
    }
    return used;
}
