/* An instruction set's file includes this, supplies what generic/plain.c does, and includes
 * kernels/install.h, or only those of this folder's files whose kernels it replaces. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdalign.h>

#include "device/cpu/kernels.h"

/* Called with constants, so that each caller gets its own copy with the loops unrolled into registers. */
#define SPECIALISED static inline __attribute__((always_inline))
#ifdef __clang__
/* Given a count, Clang would unroll by that before it knows the constants, and keep the sums in memory. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 24")
#endif

/* Keeps a short loop whole until the compiler has made it one vector operation. */
#define VECTORISED _Pragma("GCC unroll 1")

/* For each E2M1 code, twice its value plus E2M1_LIFT. */
#define LIFTED_E2M1 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

SPECIALISED uint32_t word_at(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}
