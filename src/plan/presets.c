#include "plan/presets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

/* Fitted to Apple's table of decoding speeds, as is Thunderbolt's latency. bench/apple_table.py fits them. */
static const double BANDWIDTH_REACHED = 0.83, OPERATION_SECONDS = 1e-6;

enum { MOST_GIB = 1 << 20 };

static const struct {
    const char *name, *link;
    double gib, gpu_share, bandwidth, products, watts, synchronisation_seconds;
    enum device_kind kind;
} machines[] = {
    {"m3-ultra", "tb5", 512, 0.75, 819e9, 10e12, 200, 150e-6, DEVICE_GGML_WITHOUT_NVFP4},
    {"m5-ultra", "tb5", 512, 0.75, 1200e9, 46e12, 300, 150e-6, DEVICE_GGML_WITHOUT_NVFP4},
    {"dgx-spark", "10gbe", 128, 0.9, 273e9, 23e12, 140, 30e-6, DEVICE_NATIVE_GPU},
    {"strix-halo", "10gbe", 128, 0.75, 256e9, 8e12, 120, 100e-6, DEVICE_GGML},
};

static const struct {
    const char *name;
    struct link_info info;
} links[] = {
    {"tb5", {24e-6, 6.3e9, 6}},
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

bool preset_machine(const char *name, struct machine_info *machine, const char **link)
{
    for (size_t i = 0; i < COUNT_OF(machines); i++) {
        size_t length = strlen(machines[i].name);
        double gib = machines[i].gib, products = machines[i].products,
               bandwidth = machines[i].bandwidth * BANDWIDTH_REACHED;
        if (strncasecmp(name, machines[i].name, length) != 0 || !read_size(name + length, &gib))
            continue;
        *machine = (struct machine_info){
            .kind = machines[i].kind,
            .memory = gib * 0x1p30 * machines[i].gpu_share,
            .speeds = speeds_from(bandwidth, products),
            .operation_seconds = OPERATION_SECONDS,
            .synchronisation_seconds = machines[i].synchronisation_seconds,
            .watts = machines[i].watts,
        };
        snprintf(machine->name, sizeof machine->name, "%s-%.0f", machines[i].name, gib);
        *link = machines[i].link;
        return true;
    }
    return failure(
        "'%.80s' is no machine that yoke knows; these are, with a memory size in GB after them as in "
        "m5-ultra-256: m3-ultra, m5-ultra, dgx-spark, strix-halo",
        name);
}

bool preset_link(const char *name, struct link_info *link)
{
    for (size_t i = 0; i < COUNT_OF(links); i++)
        if (strcasecmp(name, links[i].name) == 0) {
            *link = links[i].info;
            return true;
        }
    return failure("'%.80s' is no link that yoke knows; these are: tb5, 10gbe, 1gbe", name);
}
