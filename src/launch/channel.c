#include "launch/channel.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { HEADER_BYTES = 1 + NUMBER_BYTES };

void channel_send(struct channel *channel, enum frame_kind kind, const void *data, size_t size)
{
    uint8_t header[HEADER_BYTES] = {kind};
    number_encode(header + 1, (uint32_t)size);
    if (!backlog_add(&channel->outgoing, header, sizeof header, data, size))
        channel->failed = true;
}

void channel_print(struct channel *channel, enum frame_kind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) {
        channel->failed = true;
        return;
    }
    channel_send(channel, kind, text, length);
    free(text);
}

const struct frame *channel_next(struct channel *channel)
{
    struct buffer *incoming = &channel->incoming;
    channel->failed = channel->failed || incoming->failed;
    if (channel->failed || incoming->size < HEADER_BYTES)
        return NULL;
    const uint8_t *header = (const uint8_t *)incoming->data;
    size_t size = number_decode(header + 1);
    channel->failed = header[0] > REPORT_FAILED || size > LARGEST_FRAME;
    if (channel->failed || incoming->size - HEADER_BYTES < size)
        return NULL;
    channel->frame.kind = header[0];
    buffer_truncate(&channel->frame.body, 0);
    channel->failed = !buffer_append(&channel->frame.body, header + HEADER_BYTES, size);
    buffer_remove_front(incoming, HEADER_BYTES + size);
    return channel->failed ? NULL : &channel->frame;
}

void channel_free(struct channel *channel)
{
    backlog_free(&channel->outgoing);
    buffer_free(&channel->incoming);
    buffer_free(&channel->frame.body);
}

bool channel_read(int *descriptor, struct buffer *buffer)
{
    if (*descriptor < 0)
        return false;
    char piece[CHANNEL_PIECE];
    ssize_t count = read(*descriptor, piece, sizeof piece);
    if (count > 0 && buffer_append(buffer, piece, count))
        return true;
    if (count >= 0 || !descriptor_busy())
        descriptor_close(descriptor);
    return false;
}
