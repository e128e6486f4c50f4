/* NumPy's default generator, for models whose constants are defined as its output. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* default_rng(seed).integers(0, bound, count), for a bound above 2^32. */
void numpy_integers(uint32_t seed, uint64_t bound, size_t count, uint64_t *numbers);
