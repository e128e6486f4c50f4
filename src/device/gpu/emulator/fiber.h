/* Stacks that take turns on one thread. swapcontext would make a system call for each of a warp's 32 turns at
 * every matrix instruction, which is most of what the emulator does. */
#pragma once

#include <stdbool.h>

/* Whether this processor has them. */
bool fibers_supported(void);

/* Readies a stack, so that switching to the result calls `body`, which must never return. */
void *fiber_prepare(void *stack_end, void (*body)(void));

/* Leaves its own place in `from`, and goes on at `to`. */
void fiber_switch(void **from, void *to) __asm__("yoke_fiber_switch");
