#include "plan/presets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "device/backend.h"

/* Fitted to Apple's table of decoding speeds, as is Thunderbolt's latency. bench/apple_table.py fits them. */
static const double BANDWIDTH_REACHED = 0.83, OPERATION_SECONDS = 1e-6;

enum { MOST_GIB = 1 << 20 };

/* Each has the most memory and the largest GPU with which it is sold. docs/reference/planning.md has the
 * sources. */
static const struct preset {
    const char *name, *link;
    enum maker { APPLE, NVIDIA_CARD, NVIDIA_SHARED, AMD_SHARED } maker;
    double gib, gb_s, tflops, watts;
} machines[] = {
    {"m1", "tb4", APPLE, 16, 68, 2, 30},
    {"m1-pro", "tb4", APPLE, 32, 200, 4, 50},
    {"m1-max", "tb4", APPLE, 64, 400, 8, 90},
    {"m1-ultra", "tb4", APPLE, 128, 800, 16, 180},
    {"m2", "tb4", APPLE, 24, 100, 2.5, 30},
    {"m2-pro", "tb4", APPLE, 32, 200, 4.75, 50},
    {"m2-max", "tb4", APPLE, 96, 400, 9.5, 100},
    {"m2-ultra", "tb4", APPLE, 192, 800, 19, 200},
    {"m3", "tb4", APPLE, 24, 100, 2.5, 30},
    {"m3-pro", "tb4", APPLE, 36, 150, 4.5, 50},
    {"m3-max", "tb4", APPLE, 128, 400, 10, 100},
    {"m3-ultra", "tb5", APPLE, 512, 819, 20, 200},
    {"m4", "tb4", APPLE, 32, 120, 3, 30},
    {"m4-pro", "tb5", APPLE, 64, 273, 6, 70},
    {"m4-max", "tb5", APPLE, 128, 546, 12, 120},
    {"m5", "tb4", APPLE, 32, 153, 11.5, 40},
    {"m5-pro", "tb5", APPLE, 64, 307, 23, 80},
    {"m5-max", "tb5", APPLE, 128, 614, 46, 150},
    {"m5-ultra", "tb5", APPLE, 512, 1200, 92, 300},
    {"rtx-3090", "10gbe", NVIDIA_CARD, 24, 936, 36, 350},
    {"rtx-4090", "10gbe", NVIDIA_CARD, 24, 1008, 83, 450},
    {"rtx-5090", "10gbe", NVIDIA_CARD, 32, 1792, 105, 575},
    {"rtx-pro-6000", "10gbe", NVIDIA_CARD, 96, 1792, 250, 600},
    {"a100", "10gbe", NVIDIA_CARD, 80, 2039, 156, 400},
    {"h100", "10gbe", NVIDIA_CARD, 80, 3350, 495, 700},
    {"h200", "10gbe", NVIDIA_CARD, 140, 4800, 495, 700},
    {"dgx-spark", "10gbe", NVIDIA_SHARED, 128, 273, 46, 140},
    {"strix-halo", "10gbe", AMD_SHARED, 128, 256, 16, 120},
};

static const double HOST_WAIT_SECONDS[] = {
    [APPLE] = 150e-6, [NVIDIA_CARD] = 30e-6, [NVIDIA_SHARED] = 30e-6, [AMD_SHARED] = 100e-6};

static const struct {
    const char *name;
    struct link_info info;
} links[] = {
    {"tb5", {24e-6, 6.3e9, 6}},
    {"tb4", {100e-6, 2e9, 3}},
    {"10gbe", {100e-6, 1.17e9, 1}},
    {"1gbe", {150e-6, 0.117e9, 1}},
};

/* "-512", "-512gb", or nothing. Memory is sold in GiB. */
static bool read_size(const char *text, double *gib)
{
    if (!*text)
        return true;
    char *unit;
    long size = strtol(text + 1, &unit, 10);
    *gib = (double)size;
    return *text == '-' && size > 0 && size <= MOST_GIB && (!*unit || strcasecmp(unit, "gb") == 0);
}

/* Metal's recommendedMaxWorkingSetSize is reported as 464 of 512 GiB, 107.5 of 128, and about three quarters
 * of less. */
static double usable_memory(enum maker maker, double gib)
{
    if (maker == NVIDIA_SHARED || maker == AMD_SHARED)
        return gib * 0x1p30 * (maker == AMD_SHARED ? 0.75 : 0.9);
    double share = maker == NVIDIA_CARD ? 1 : gib >= 512 ? 464.0 / 512 : gib >= 128 ? 107.5 / 128 : 0.75;
    size_t offered = (size_t)(gib * 0x1p30 * share);
    return (double)gpu_usable_memory(offered, offered, 1);
}

static bool has_name(const struct preset *preset, const char *name, double *gib)
{
    size_t length = strlen(preset->name);
    if (strncasecmp(name, preset->name, length) != 0)
        return false;
    *gib = preset->gib;
    bool is_mini = preset->maker == APPLE && strncasecmp(name + length, "-mini", 5) == 0;
    return read_size(name + length + (is_mini ? 5 : 0), gib);
}

bool preset_machine(const char *name, struct machine_info *machine, const char **link)
{
    double gib;
    for (const struct preset *preset = machines; preset < machines + COUNT_OF(machines); preset++) {
        if (!has_name(preset, name, &gib))
            continue;
        *machine = (struct machine_info){
            .kind = preset->maker == AMD_SHARED ? DEVICE_GGML : DEVICE_NATIVE_GPU,
            .memory = usable_memory(preset->maker, gib),
            .installed_memory = preset->maker == APPLE ? gib * 0x1p30 : 0,
            .speeds = speeds_from(preset->gb_s * 1e9 * BANDWIDTH_REACHED, preset->tflops * 0.5e12),
            .operation_seconds = OPERATION_SECONDS,
            .synchronisation_seconds = HOST_WAIT_SECONDS[preset->maker],
            .watts = preset->watts,
        };
        snprintf(machine->name, sizeof machine->name, "%s-%.0f", preset->name, gib);
        *link = preset->link;
        return true;
    }
    struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(machines); i++)
        buffer_print(&names, "%s%s", i ? ", " : "", machines[i].name);
    error_set("'%.80s' is no machine that yoke knows; these are, with a memory size in GB after them as in "
              "m5-ultra-256: %s",
              name, names.data ? names.data : "");
    buffer_free(&names);
    return false;
}

bool preset_link(const char *name, struct link_info *link)
{
    for (size_t i = 0; i < COUNT_OF(links); i++)
        if (strcasecmp(name, links[i].name) == 0) {
            *link = links[i].info;
            return true;
        }
    return failure("'%.80s' is no link that yoke knows; these are: tb5, tb4, 10gbe, 1gbe", name);
}
