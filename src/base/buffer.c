#include "base/buffer.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

void *buffer_extend(struct buffer *buffer, size_t size)
{
    size_t needed = size < SIZE_MAX - buffer->size ? buffer->size + size + 1 : SIZE_MAX;
    if (buffer->failed || !reserve(&buffer->data, &buffer->capacity, needed, 1)) {
        buffer->failed = true;
        return NULL;
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return added;
}

bool buffer_append(struct buffer *buffer, const void *data, size_t size)
{
    void *added = buffer_extend(buffer, size);
    if (added && size)
        memcpy(added, data, size);
    return added;
}

bool buffer_append_text(struct buffer *buffer, const char *text)
{
    return buffer_append(buffer, text, strlen(text));
}

bool buffer_print(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *added = buffer_extend(buffer, length);
    if (!added)
        return false;
    va_start(arguments, format);
    vsnprintf(added, length + 1, format, arguments);
    va_end(arguments);
    return true;
}

void buffer_truncate(struct buffer *buffer, size_t size)
{
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

void buffer_remove_front(struct buffer *buffer, size_t size)
{
    if (size == 0)
        return;
    memmove(buffer->data, buffer->data + size, buffer->size - size);
    buffer_truncate(buffer, buffer->size - size);
}

void buffer_free(struct buffer *buffer)
{
    deallocate(buffer->data);
    *buffer = (struct buffer){0};
}
