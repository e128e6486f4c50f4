#include "comm/sealed.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/memory.h"

enum { LARGEST_RECORD = RECORD_HEADER + RECORD_MOST_DATA + RECORD_MOST_TAG };

struct sealed {
    struct pipe pipe;
    struct pipe *carrier;
    struct ciphers ciphers;

    /* The record being written. Its data counts as written only with its last byte, so that the writer
     * keeps coming back until then. */
    size_t data_size, written;
    uint8_t outgoing[LARGEST_RECORD];

    size_t start, end; /* of the bytes in `incoming` that are not opened yet */
    uint8_t *unread;   /* data that was opened in place */
    size_t unread_size;
    uint8_t incoming[2 * LARGEST_RECORD];
};

static struct pipe *carrier_of(const struct pipe *pipe)
{
    return ((const struct sealed *)pipe)->carrier;
}

static void seal(struct sealed *self, const struct iovec *parts, int count, size_t start)
{
    struct iovec slice[PIPE_MOST_PARTS];
    int used = parts_slice(parts, count, start, RECORD_MOST_DATA, slice);
    uint8_t *data = used == 1 ? slice->iov_base : self->outgoing + RECORD_HEADER;
    if (used > 1)
        parts_copy((char *)data, slice, used);
    self->data_size = parts_size(slice, used);
    self->written = 0;
    cipher_seal(&self->ciphers.out, self->outgoing, data, self->data_size);
}

static ssize_t sealed_write(struct pipe *pipe, const struct iovec *parts, int count)
{
    struct sealed *self = (struct sealed *)pipe;
    size_t done = 0;
    for (size_t size = parts_size(parts, count); done < size;) {
        if (self->data_size == 0)
            seal(self, parts, count, done);
        struct iovec rest = {self->outgoing + self->written,
                             cipher_record_size(&self->ciphers.out, self->data_size) - self->written};
        ssize_t written = self->carrier->write(self->carrier, &rest, 1);
        if (written < 0)
            return written;
        self->written += written;
        if ((size_t)written < rest.iov_len)
            break;
        done += self->data_size;
        self->data_size = 0;
    }
    return (ssize_t)done;
}

/* Returns as a read does, and more than 0 once `wanted` bytes are there. */
static ssize_t fill(struct sealed *self, size_t wanted)
{
    if (self->start == self->end || self->start + wanted > sizeof self->incoming) {
        memmove(self->incoming, self->incoming + self->start, self->end - self->start);
        self->end -= self->start;
        self->start = 0;
    }
    while (self->end - self->start < wanted) {
        /* With the next header, but no more, which would often have to be moved. */
        size_t limit = smaller(self->start + larger(wanted + RECORD_HEADER, 4096), sizeof self->incoming);
        ssize_t count = self->carrier->read(self->carrier, self->incoming + self->end, limit - self->end);
        if (count <= 0)
            return count == -EPIPE && self->end > self->start ? -EPROTO : count;
        self->end += count;
    }
    return 1;
}

static ssize_t take_unread(struct sealed *self, void *data, size_t size)
{
    size = smaller(size, self->unread_size);
    memcpy(data, self->unread, size);
    self->unread += size;
    self->unread_size -= size;
    return (ssize_t)size;
}

static ssize_t sealed_read(struct pipe *pipe, void *data, size_t size)
{
    struct sealed *self = (struct sealed *)pipe;
    struct cipher *cipher = &self->ciphers.in;
    if (self->unread_size)
        return take_unread(self, data, size);
    size_t data_size;
    ssize_t filled = fill(self, RECORD_HEADER);
    if (filled <= 0)
        return filled;
    if (!cipher_read_header(cipher, self->incoming + self->start, &data_size))
        return -EBADMSG;
    if ((filled = fill(self, cipher_record_size(cipher, data_size))) <= 0)
        return filled;
    uint8_t *record = self->incoming + self->start;
    bool fits = data_size <= size;
    if (!cipher_open(cipher, record, fits ? data : record + RECORD_HEADER, data_size))
        return -EBADMSG;
    self->start += cipher_record_size(cipher, data_size);
    if (fits)
        return (ssize_t)data_size;
    self->unread = record + RECORD_HEADER;
    self->unread_size = data_size;
    return take_unread(self, data, size);
}

static void sealed_await_room(struct pipe *pipe, int tries)
{
    carrier_of(pipe)->await_room(carrier_of(pipe), tries);
}

static int sealed_await_data(struct pipe *pipe, double deadline)
{
    return carrier_of(pipe)->await_data(carrier_of(pipe), deadline);
}

static bool sealed_delivered(struct pipe *pipe)
{
    return carrier_of(pipe)->delivered(carrier_of(pipe));
}

static void sealed_stop(struct pipe *pipe)
{
    carrier_of(pipe)->stop(carrier_of(pipe));
}

static void sealed_close(struct pipe *pipe)
{
    struct sealed *self = (struct sealed *)pipe;
    self->carrier->close(self->carrier);
    sodium_memzero(&self->ciphers, sizeof self->ciphers);
    free(self);
}

struct pipe *sealed_pipe(struct pipe *carrier, const struct ciphers *ciphers)
{
    struct sealed *self = allocate(1, sizeof *self);
    if (!self) {
        carrier->close(carrier);
        return NULL;
    }
    self->pipe = (struct pipe){sealed_write,     sealed_read, sealed_await_room, sealed_await_data,
                               sealed_delivered, sealed_stop, sealed_close};
    self->carrier = carrier;
    self->ciphers = *ciphers;
    return &self->pipe;
}
