#include "text/jinja/run.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/system.h"

static bool reaches_end(struct render_state *run, void (*body)(struct render_state *, void *), void *context)
{
    if (setjmp(run->exit))
        return false;
    body(run, context);
    return true;
}

bool run_guarded(struct render_state *run, void (*body)(struct render_state *, void *), void *context)
{
    /* A host program's locale must not reach decimal points or the names of months. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return system_failure("cannot load the C locale");
    locale_t previous = uselocale(plain);
    bool ok = reaches_end(run, body, context);
    uselocale(previous);
    freelocale(plain);
    return ok;
}

void run_fail(struct render_state *run, const char *format, ...)
{
    char cause[ERROR_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set("%s", cause);
    if (run->line)
        error_add_context("line %d", run->line);
    longjmp(run->exit, 1);
}

void *run_allocate(struct render_state *run, size_t count, size_t size)
{
    if (count > JINJA_MEMORY_LIMIT / size || run->arena.size + count * size > JINJA_MEMORY_LIMIT)
        run_fail(run, "the template needs more than the limit of %d MiB of memory", JINJA_MEMORY_LIMIT >> 20);
    void *memory = arena_allocate(&run->arena, count, size);
    if (!memory)
        run_fail(run, "%s", error_message());
    return memory;
}
