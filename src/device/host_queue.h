/* The programs of device.h for a device that has host programs. Submitting does all the work, and the host
 * samples.
 *
 * A long step goes as two halves that take turns: while one computes, another thread runs the other's
 * collective. That changes no bit, as a token's result does not depend on how steps are cut. */
#pragma once

#include "device/host_program.h"

/* Each half reads all weights, which fewer rows than this would not pay for. Kernels like its multiples. */
enum { HALF_UNIT = 64 };

extern const struct program_backend HOST_QUEUE_BACKEND;

/* The most rows in the second half of a part's step, or 0 if there never is one. */
size_t half_capacity(const struct subgraph *part, size_t rows);
