/* One of ggml's devices as ours. */
#pragma once

#include "device/backend.h"

struct gpu_wish {
    bool real;        /* none that is software */
    int number;       /* among the GPUs that ggml lists, or -1 */
    const char *name; /* ggml's for any of its devices, or NULL */
};

/* Whether this build and this machine may have a GPU. Finding out for sure takes loading the drivers. */
bool ggml_device_is_likely(void);

void ggml_device_list(struct buffer *lines); /* its GPUs, as in device_list */

struct device *ggml_device_create(const struct device_settings *settings, const struct device_traits *traits,
                                  const struct gpu_wish *wish);
