/* What `convert` and `fuse` share: writing a model's folder, and the flags that choose its formats. */
#pragma once

#include "cli/options.h"

struct conversion {
    const char *source, *adapter, *target;
    const char *source_flag, *target_flag; /* for messages */
    /* The rest is for run_conversion. */
    const char *mode, *recipe, *exceptions, *dtype, *dialect;
    int64_t bits, group;
    bool quantize, dequantize, json;
    char format[32];
    uint64_t bytes;
};

/* Parses the usage's one table of flags and the shared ones, converts, and returns the exit status. */
int run_conversion(struct conversion *self, struct usage usage, int argc, char **argv);
