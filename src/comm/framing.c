/* A message is its size and then its bytes. The sending thread writes what the pipe takes, so a small
 * message is handed to nobody; a sender thread delivers the rest. */
#include "comm/framing.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/stream.h"

/* How often a caller that never waits is made to look whether the peer is still there. */
static const double CHECK_SECONDS = 0.01;

struct piped {
    struct link link;
    struct pipe *pipe;
    double timeout;
    _Atomic uint64_t heard; /* bytes */

    pthread_mutex_t lock; /* guards this paragraph */
    pthread_cond_t changed;
    pthread_t sender;
    bool has_sender, closing;
    int send_error; /* an errno that stays */
    struct backlog backlog;

    uint8_t header[NUMBER_BYTES]; /* this paragraph belongs to the receiving thread */
    size_t received;              /* bytes of the next message, its header included */
    struct buffer incoming;
    int receive_error;
    double next_check;
};

static bool broken(const struct piped *self, int cause)
{
    if (cause == EPIPE || cause == ECONNRESET)
        return failure(LINK_CLOSED);
    if (cause == EPROTO)
        return failure(LINK_CLOSED " in the middle of an encrypted record");
    if (cause == EBADMSG)
        return failure("what came from it was changed, repeated or left out on the way; check that network");
    if (cause == ETIMEDOUT)
        return failure("its host has not answered for %g s", self->timeout);
    return failure("%s", strerror(cause));
}

/* Call it with the lock held. What has arrived can still be received. */
static void stop_sending(struct piped *self, int cause)
{
    if (!self->send_error)
        self->send_error = cause;
    backlog_free(&self->backlog);
    self->pipe->stop(self->pipe);
}

static void *deliver(void *argument)
{
    struct piped *self = argument;
    pthread_mutex_lock(&self->lock);
    for (int tries = 0; !self->closing;) {
        if (self->backlog.size == 0) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        struct iovec front = backlog_front(&self->backlog);
        ssize_t count = self->pipe->write(self->pipe, &front, 1);
        if (count < 0)
            stop_sending(self, (int)-count);
        else
            backlog_remove(&self->backlog, count);
        tries = count == 0 ? tries + 1 : 0;
        pthread_mutex_unlock(&self->lock);
        if (count == 0)
            self->pipe->await_room(self->pipe, tries - 1);
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* Returns 0 or an errno. */
static int wake_sender(struct piped *self)
{
    if (self->has_sender)
        return pthread_cond_signal(&self->changed);
    self->has_sender = system_start_thread(&self->sender, deliver, self);
    return self->has_sender ? 0 : EAGAIN;
}

/* Returns 0 or an errno. */
static int write_or_queue(struct piped *self, const struct iovec *parts, int count, size_t size)
{
    uint8_t header[NUMBER_BYTES];
    number_encode(header, (uint32_t)size);
    struct iovec all[PIPE_MOST_PARTS] = {{header, sizeof header}}, rest[PIPE_MOST_PARTS];
    memcpy(all + 1, parts, count * sizeof *parts);
    ssize_t written = self->backlog.size == 0 ? self->pipe->write(self->pipe, all, 1 + count) : 0;
    if (written < 0)
        return (int)-written;
    int left = parts_slice(all, 1 + count, written, SIZE_MAX, rest);
    if (left == 0)
        return 0;
    return backlog_add_parts(&self->backlog, rest, left) ? wake_sender(self) : ENOMEM;
}

static bool send_message(struct link *link, const struct iovec *parts, int count)
{
    struct piped *self = (struct piped *)link;
    size_t size = parts_size(parts, count);
    pthread_mutex_lock(&self->lock);
    bool room = link_has_room(self->backlog.size, size);
    int cause = self->send_error;
    if (!cause && room && (cause = write_or_queue(self, parts, count, size)))
        stop_sending(self, cause);
    pthread_mutex_unlock(&self->lock);
    return cause ? broken(self, cause) : room;
}

/* Reads what has come of the next message. Returns 0 once it is whole, or else an errno. */
static int read_message(struct piped *self)
{
    for (;;) {
        bool in_header = self->received < NUMBER_BYTES;
        size_t wanted = NUMBER_BYTES + (in_header ? 0 : self->incoming.size) - self->received;
        if (wanted == 0)
            return 0;
        void *place = in_header ? (void *)(self->header + self->received)
                                : self->incoming.data + (self->received - NUMBER_BYTES);
        ssize_t count = self->pipe->read(self->pipe, place, wanted);
        if (count <= 0)
            return count == 0 ? EAGAIN : (int)-count;
        self->received += count;
        atomic_fetch_add_explicit(&self->heard, count, memory_order_relaxed);
        if (self->received == NUMBER_BYTES) {
            size_t size = number_decode(self->header);
            if (size > LINK_LARGEST_MESSAGE)
                return EMSGSIZE;
            if (!buffer_extend(&self->incoming, size))
                return ENOMEM;
        }
    }
}

/* Returns 0, EAGAIN at the deadline, or another errno. */
static int await_message(struct piped *self, double deadline)
{
    for (;;) {
        int cause = read_message(self);
        if (cause != EAGAIN)
            return cause;
        double now = clock_now();
        if (now >= deadline && now < self->next_check)
            return EAGAIN;
        self->next_check = now + CHECK_SECONDS;
        if ((cause = self->pipe->await_data(self->pipe, deadline)))
            return cause;
    }
}

static enum arrival receive_message(struct link *link, struct buffer *message, double deadline)
{
    struct piped *self = (struct piped *)link;
    int cause = self->receive_error ? self->receive_error : await_message(self, deadline);
    if (cause == EAGAIN)
        return LATE;
    if (cause) {
        pthread_mutex_lock(&self->lock);
        stop_sending(self, cause);
        /* A socket tells its error once, so a sender may have got the real one. */
        self->receive_error = cause == EPIPE ? self->send_error : cause;
        pthread_mutex_unlock(&self->lock);
        broken(self, self->receive_error);
        return LOST;
    }
    link_hand_over(&self->incoming, message);
    self->received = 0;
    return ARRIVED;
}

static bool settle(struct link *link)
{
    struct piped *self = (struct piped *)link;
    char unwanted[1 << 16];
    ssize_t count = 1;
    for (int turn = 0; turn < 64 && count > 0; turn++)
        count = self->pipe->read(self->pipe, unwanted, sizeof unwanted);
    if (count < 0 || self->pipe->await_data(self->pipe, 0))
        return true;
    pthread_mutex_lock(&self->lock);
    bool done = self->send_error || (self->backlog.size == 0 && self->pipe->delivered(self->pipe));
    pthread_mutex_unlock(&self->lock);
    return done;
}

static void close_link(struct link *link)
{
    struct piped *self = (struct piped *)link;
    pthread_mutex_lock(&self->lock);
    self->closing = true;
    stop_sending(self, EPIPE);
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (self->has_sender)
        pthread_join(self->sender, NULL);
    self->pipe->close(self->pipe);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    buffer_free(&self->incoming);
    free(self);
}

static uint64_t heard(struct link *link)
{
    return ((struct piped *)link)->heard;
}

struct link *pipe_link(struct pipe *pipe, double timeout)
{
    struct piped *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->link = (struct link){send_message, receive_message, settle, close_link, heard};
    self->timeout = timeout;
    self->pipe = pipe;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    return &self->link;
}
