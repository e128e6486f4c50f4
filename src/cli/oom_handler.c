#include "cli/oom_handler.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/oom.h"

static void give_up(void)
{
    temp_files_abandon();
    oom_run_cleanup();
    fputs("yoke: out of memory for some JSON\n", stderr);
    _Exit(EXIT_FAILURE);
}

void oom_handler_install(void)
{
    json_on_exhaustion(give_up);
}
