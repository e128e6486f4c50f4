#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[ERROR_CAPACITY];
static _Thread_local yoke_code latest_code;

/* Composes in a copy, because the cause or an argument may be the message itself. */
static void compose(const char *cause, const char *format, va_list arguments)
{
    int saved = errno;
    char text[ERROR_CAPACITY];
    int length = vsnprintf(text, sizeof text, format, arguments);
    if (cause && length >= 0 && (size_t)length < sizeof text)
        snprintf(text + length, sizeof text - length, ": %s", cause);
    memcpy(message, text, strlen(text) + 1);
    errno = saved;
}

void error_set(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(NULL, format, arguments);
    latest_code = YOKE_FAILED;
    va_end(arguments);
}

void error_set_system(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(strerror(errno), format, arguments);
    latest_code = YOKE_FAILED;
    va_end(arguments);
}

void error_add_context(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(message, format, arguments);
    va_end(arguments);
}

void error_set_code(yoke_code code)
{
    latest_code = code;
}

yoke_code yoke_error_code(void)
{
    return latest_code;
}

const char *error_message(void)
{
    return message;
}

void error_copy(char copy[static ERROR_CAPACITY])
{
    snprintf(copy, ERROR_CAPACITY, "%s", error_message());
}

struct saved_error error_save(void)
{
    struct saved_error saved = {.code = latest_code};
    error_copy(saved.message);
    return saved;
}

void error_restore(const struct saved_error *saved)
{
    memcpy(message, saved->message, sizeof message);
    latest_code = saved->code;
}
