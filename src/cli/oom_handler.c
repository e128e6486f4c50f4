#include "cli/oom_handler.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"

static struct {
    void (*undo)(void *context);
    void *context;
} pending;

static void give_up(void)
{
    temp_files_abandon();
    if (pending.undo)
        pending.undo(pending.context);
    fputs("yoke: out of memory for some JSON\n", stderr);
    _Exit(EXIT_FAILURE);
}

void exhaustion_watch(void)
{
    json_on_exhaustion(give_up);
}

void oom_set_cleanup(void (*undo)(void *context), void *context)
{
    pending.undo = undo;
    pending.context = context;
}
