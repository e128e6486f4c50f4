/* Runs a kernel's blocks on one host thread, one at a time. Warps run from barrier to barrier, and the lanes
 * of a warp from one operation across it to the next. */
#pragma once

#include "device/gpu/runtime.h"

#include "device/gpu/emulator/emulator_abi.h"

struct gpu_kernel {
    char name[64];
    void *library;
    emulator_entry *entry;
    unsigned most_threads;
    struct gpu_kernel *next;
};

/* The log hears of the accesses of kernels that were compiled with checks, and may be NULL. */
struct launch_log;
struct multiprocessor *multiprocessor_create(struct launch_log *log);
void multiprocessor_free(struct multiprocessor *self); /* takes NULL too */

/* The launch must last until its blocks have run. */
void multiprocessor_begin(struct multiprocessor *self, const struct gpu_launch *launch);

/* Fails if the threads disagree about a barrier or a warp's operation, and in a kernel that was compiled with
 * checks, for an access out of bounds or a race. */
bool multiprocessor_run(struct multiprocessor *self, size_t block);
