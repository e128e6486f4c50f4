/* What yoke's other headers share.
 *
 * A call that fails returns false or NULL, and yoke_error says why. The library never prints or exits. */
#ifndef YOKE_BASE_H
#define YOKE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define YOKE_API __attribute__((visibility("default")))

/* Such as "0.1.0". */
YOKE_API const char *yoke_version(void);

/* The cause of this thread's latest failure. */
YOKE_API const char *yoke_error(void);

typedef enum yoke_code {
    YOKE_OK,
    YOKE_FAILED,         /* any cause that has no code of its own */
    YOKE_INVALID,        /* the request or a setting is wrong */
    YOKE_CONTEXT_LENGTH, /* the prompt leaves no room in the context */
    YOKE_TOO_LARGE,      /* the request needs more memory than one may hold */
    YOKE_BUSY,           /* other requests fill the queue or the memory; try again */
    YOKE_UNAVAILABLE,    /* ranks are lost or the engine is closing; try again */
    YOKE_CANCELLED,
    YOKE_EXISTS, /* something is where the output should go */
} yoke_code;

/* The kind of that failure, for a program to act on. */
YOKE_API yoke_code yoke_error_code(void);

/* For the strings that calls hand over. Takes NULL too. */
YOKE_API void yoke_free(void *memory);

#ifdef __cplusplus
}
#endif

#endif
