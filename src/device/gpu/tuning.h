/* Choices among matmul kernels, which depend on the GPU. Only the last changes any bits. */
#pragma once

#include <stdbool.h>

/* A zeroed one has the defaults. */
struct gpu_tuning {
    unsigned decode_panels;  /* that a warp takes for up to 8 tokens: 1, 2 or 4 */
    unsigned prefill_panels; /* and for over 32: 1 or 2 */
    bool matvec;             /* one token takes no matrix instructions */
    bool accelerators;       /* prefill runs on the M5's Neural Accelerators */
};

/* The text is the four as numbers, between commas. */
enum { TUNING_TEXT_BYTES = 32 };
bool gpu_tuning_parse(const char *text, struct gpu_tuning *tuning);
void gpu_tuning_format(const struct gpu_tuning *tuning, char text[static TUNING_TEXT_BYTES]);

/* Times the choices, and leaves the fastest that agree with the defaults in the GPU's kernel table. */
struct gpu;
bool gpu_tune(struct gpu *gpu);
