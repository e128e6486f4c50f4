/* Makes every kernel from the vector operations of the file that includes this. */
#pragma once

#include "device/cpu/body/blocks.h"
#include "device/cpu/body/floats.h"
#include "device/cpu/body/limits.h"
#include "device/cpu/body/rows.h"

#define KERNEL_TABLE(set_name)                                                                               \
    {                                                                                                        \
        .name = (set_name), .multiply_blocks = multiply_blocks, .multiply_floats = multiply_floats,          \
        .multiply_transposed = multiply_transposed, .expand = expand, .quantize = quantize,                  \
        .narrow = narrow, .weigh = weigh, .delta_rule = delta_rule, .apply = apply, .combine = combine,      \
        .rms_norm = rms_norm, .softmax = softmax, .rotate = rotate, .read_memory = read_memory,              \
        .multiply_only = multiply_only,                                                                      \
    }
