/* A function that fails returns false or NULL and leaves the cause in its thread's message. */
#pragma once

#include "yoke/base.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

enum { ERROR_CAPACITY = 2048 };

PRINTF_LIKE(1) void error_set(const char *format, ...);
PRINTF_LIKE(1) void error_set_system(const char *format, ...);
PRINTF_LIKE(1) void error_add_context(const char *format, ...);

/* The first two calls above make the code YOKE_FAILED, and the third keeps it. */
void error_set_code(yoke_code code);

/* Valid until this thread's next failure. It may be an argument of the calls above. */
const char *error_message(void);

/* Keeps it for later, or for another thread. */
void error_copy(char copy[static ERROR_CAPACITY]);

/* The message with its code, which a clean-up puts back when it ends, or another thread takes over. */
struct saved_error {
    yoke_code code;
    char message[ERROR_CAPACITY];
};
struct saved_error error_save(void);
void error_restore(const struct saved_error *saved);

/* These are false, so that `return failure(...)` ends a function. As macros, analysers see that too. */
#define failure(...) (error_set(__VA_ARGS__), false)
#define failure_as(code, ...) (error_set(__VA_ARGS__), error_set_code(code), false)
#define system_failure(...) (error_set_system(__VA_ARGS__), false)  /* "...: what errno says" */
#define failure_within(...) (error_add_context(__VA_ARGS__), false) /* "...: the message so far" */
