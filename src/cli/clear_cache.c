#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/kv/disk_store.h"

int command_clear_cache(int argc, char **argv)
{
    bool json = false;
    const struct flag own[] = {{"--json", NULL, "Print one object", .on = &json}, {0}};
    const struct usage usage = {
        "clear_cache", "[flags]",
        "Deletes the prefix cache that servers have kept on this machine's disk. Models stay;\n"
        "`yoke pull --remove` deletes those.\n",
        (const struct flag *const[]){own, NULL}, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    uint64_t bytes;
    bool ok = disk_store_clear(&bytes) &&
              (!json || print_json(json_pack("{s:I}", "removed_bytes", (json_int_t)bytes)));
    if (ok && !json)
        printf("Removed %.3g GB.\n", (double)bytes / 1e9);
    return ok ? EXIT_SUCCESS : report_failure();
}
