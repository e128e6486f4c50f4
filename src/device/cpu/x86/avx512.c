#include "device/cpu/x86/avx512.h"

#include "device/cpu/kernels/install.h"

void install_avx512(struct kernels *kernels)
{
    install_all(kernels);
}
