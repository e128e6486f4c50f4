/* Makes every kernel from the vector operations of the file that includes this. */
#pragma once

#include "device/cpu/kernels/blocks.h"
#include "device/cpu/kernels/floats.h"
#include "device/cpu/kernels/prepare.h"
#include "device/cpu/kernels/recurrent.h"
#include "device/cpu/kernels/rows.h"

static void install_all(struct kernels *kernels)
{
    install_blocks(kernels);
    install_floats(kernels);
    install_prepare(kernels);
    install_recurrent(kernels);
    install_rows(kernels);
}
