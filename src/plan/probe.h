/* Times a device on a few made-up layers, and a link, before any model is loaded. */
#pragma once

#include "device/device.h"
#include "models/model.h"
#include "plan/machines.h"

/* Kernels differ in speed by format and by width, so the layers resemble the model. */
struct probe {
    char formats[2]
                [16]; /* as format_name gives them: the one that a token reads most of, and another or "" */
    size_t width;
    size_t bytes;   /* about the most that the weights may take */
    double seconds; /* for each of a few timings */
};

/* Sets the formats and the width. */
void probe_resemble(struct probe *probe, const struct model *model);

/* Sets the speeds and the times. Makes a device of its own, and so keeps no memory. */
bool probe_run(const struct probe *probe, const struct device_settings *settings,
               struct machine_info *machine);

/* Both ranks call this, and one of them `leads`. No other messages may pass between them meanwhile. */
bool probe_link(yoke_group *group, int peer, bool leads, double deadline, struct link_info *link);
