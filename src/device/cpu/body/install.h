/* Makes every kernel from the vector operations of the file that includes this. */
#pragma once

#include "device/cpu/body/blocks.h"
#include "device/cpu/body/floats.h"
#include "device/cpu/body/prepare.h"
#include "device/cpu/body/recurrent.h"
#include "device/cpu/body/rows.h"

static void install_all(struct kernels *kernels)
{
    install_blocks(kernels);
    install_floats(kernels);
    install_prepare(kernels);
    install_recurrent(kernels);
    install_rows(kernels);
}
