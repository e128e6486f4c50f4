/* cmocka, with the headers that it needs first and assertions about our errors. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/error.h"

/* For a test that lacks software, which CI must have. */
#define skip_outside_ci(reason)                                                                              \
    do {                                                                                                     \
        if (getenv("YOKE_CI"))                                                                               \
            fail_msg("%s", reason);                                                                          \
        print_message("%s\n", reason);                                                                       \
        skip();                                                                                              \
    } while (0)

#define assert_ok(call)                                                                                      \
    do {                                                                                                     \
        if (!(call)) {                                                                                       \
            fail_msg("%s: %s", #call, error_message());                                                      \
            abort(); /* never reached, which cmocka does not declare */                                      \
        }                                                                                                    \
    } while (0)

#define assert_refused(call, words)                                                                          \
    do {                                                                                                     \
        assert_false(call);                                                                                  \
        if (!strstr(error_message(), words))                                                                 \
            fail_msg("\"%s\" does not say \"%s\"", error_message(), words);                                  \
    } while (0)
