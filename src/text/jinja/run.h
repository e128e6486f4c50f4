/* One run of the parser or the renderer, and its limits.
 *
 * Nearly every operation can fail, as it can raise in Python, so a failure jumps straight out of the
 * run. That leaks nothing, because a run owns no memory but its arena. */
#pragma once

#include <setjmp.h>
#include <stdint.h>

#include "base/memory.h"
#include "text/jinja/jinja.h"

struct render_state {
    jmp_buf exit;
    struct arena arena;
    int line; /* of the template, for errors; 0 before the first */
    size_t steps, depth;
    struct value *arguments; /* [JINJA_ARGUMENT_LIMIT], a stack */
    size_t argument_count;
    struct jinja_scope *idle_scopes;
};

/* Calls `body` in the C locale, and returns whether it came to its end. */
bool run_guarded(struct render_state *run, void (*body)(struct render_state *, void *), void *context);

PRINTF_LIKE(2) _Noreturn void run_fail(struct render_state *run, const char *format, ...);

void *run_allocate(struct render_state *run, size_t count, size_t size);

/* Work that allocates is bounded by memory. All other work is counted here. */
static inline void run_spend(struct render_state *run, size_t steps)
{
    if ((run->steps += steps) > JINJA_STEP_LIMIT)
        run_fail(run, "the template takes more than the limit of %d steps", JINJA_STEP_LIMIT);
}

static inline void run_scan(struct render_state *run, size_t bytes)
{
    run_spend(run, 1 + bytes / 32);
}

/* Every recursion lies between these two. */
static inline void run_enter(struct render_state *run)
{
    run_spend(run, 1);
    if (++run->depth > JINJA_DEPTH_LIMIT)
        run_fail(run, "the template or its data nests deeper than the limit of %d", JINJA_DEPTH_LIMIT);
}

static inline void run_leave(struct render_state *run)
{
    run->depth--;
}
