#include "device/gpu/emulator/multiprocessor.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "device/gpu/emulator/emulator.h"
#include "device/gpu/emulator/fiber.h"
#include "device/gpu/emulator/launch_log.h"
#include "device/gpu/emulator/race_check.h"

/* The odd part keeps the lanes' stacks out of one another's cache sets. */
enum { STACK_BYTES = (64 << 10) + 448, MOST_SHARED_ARRAYS = 16, SHARED_GAP = 256 };

struct shared_array {
    size_t offset, size;
};

struct multiprocessor {
    struct emulator_block block;
    const struct gpu_launch *launch;
    struct accessor accessor;
    struct region stacks;
    void *scheduler, *fibers[MOST_BLOCK_THREADS];
    size_t prepared; /* how many of the fibers are at the start of their loop */
    enum emulator_stop reason;
    struct race_check races;
    struct launch_log *log;
    struct shared_array arrays[MOST_SHARED_ARRAYS]; /* by declaration */
    size_t shared_bytes, shared_end;
    alignas(16) char shared[MOST_SHARED_BYTES + MOST_SHARED_ARRAYS * SHARED_GAP];
};

static _Thread_local struct multiprocessor *starting;

/* With the thread's error. The fiber is never resumed. */
static void fault(struct multiprocessor *self)
{
    self->reason = STOP_FAULT;
    fiber_switch(&self->fibers[self->block.thread], self->scheduler);
}

static void stop(struct emulator_block *block, enum emulator_stop reason)
{
    struct multiprocessor *self = (struct multiprocessor *)block;
    unsigned thread = block->thread;
    if (thread % WARP_LANES != 0 && reason != self->reason) {
        error_set(
            "the lanes of its warp have not all come to the same barrier, shuffle or matrix instruction");
        fault(self);
    }
    self->reason = reason;
    bool last = thread % WARP_LANES == WARP_LANES - 1;
    block->thread += !last;
    fiber_switch(&self->fibers[thread], last ? self->scheduler : self->fibers[thread + 1]);
}

static void run_threads(void)
{
    for (struct multiprocessor *self = starting;;) {
        self->launch->kernel->entry(&self->block);
        stop(&self->block, STOP_END);
    }
}

static void *find_shared(struct emulator_block *block, unsigned declaration, unsigned long size)
{
    struct multiprocessor *self = (struct multiprocessor *)block;
    struct shared_array *array = &self->arrays[declaration % MOST_SHARED_ARRAYS];
    if (array->size == 0) {
        *array = (struct shared_array){self->shared_end, size};
        self->shared_bytes += size;
        self->shared_end += round_up(size, 16) + SHARED_GAP - 16;
    }
    if (declaration >= MOST_SHARED_ARRAYS || self->shared_bytes > MOST_SHARED_BYTES) {
        error_set("it has more than %d bytes or %d arrays of shared memory", MOST_SHARED_BYTES,
                  MOST_SHARED_ARRAYS);
        fault(self);
    }
    return self->shared + array->offset;
}

static bool lies_in(uintptr_t address, size_t size, uintptr_t start, size_t extent)
{
    return address >= start && address - start <= extent && size <= extent - (address - start);
}

static bool check_races(struct multiprocessor *self, uintptr_t address, size_t size, bool shared, bool writes)
{
    self->accessor.thread = self->block.thread;
    for (size_t offset = 0; offset < size; offset += sizeof(uint32_t))
        if (!race_check_access(&self->races, address + offset, shared, writes, self->accessor))
            return false;
    return true;
}

static bool is_allowed(struct multiprocessor *self, uintptr_t address, size_t size, bool writes)
{
    const struct gpu_launch *launch = self->launch;
    if (lies_in(address, size, (uintptr_t)&self->block, sizeof self->block))
        return true;
    for (const struct shared_array *array = self->arrays; array < self->arrays + MOST_SHARED_ARRAYS; array++)
        if (lies_in(address, size, (uintptr_t)self->shared + array->offset, array->size))
            return check_races(self, address, size, true, writes);
    for (size_t i = 0; i < (writes ? launch->outputs : MOST_KERNEL_BUFFERS); i++) {
        struct gpu_view view = launch->buffers[i];
        if (!view.buffer || !lies_in(address, size, view_address(view), view.size) ||
            !lies_in(address, size, view.buffer->address, view.buffer->committed))
            continue;
        if (self->log)
            launch_log_access(self->log, i, address, size, writes);
        return i >= launch->outputs || check_races(self, address, size, false, writes);
    }
    return failure("it %s %zu bytes out of bounds", writes ? "writes" : "reads", size);
}

static void check_access(struct emulator_block *block, const void *address, unsigned long size, int writes)
{
    struct multiprocessor *self = (struct multiprocessor *)block;
    uintptr_t stack = (uintptr_t)self->stacks.data + block->thread * (size_t)STACK_BYTES;
    if (!lies_in((uintptr_t)address, size, stack, STACK_BYTES) &&
        !is_allowed(self, (uintptr_t)address, size, writes))
        fault(self);
}

void emulator_pause(void)
{
    nanosleep(&(struct timespec){.tv_nsec = EMULATOR_PAUSE_NANOSECONDS}, NULL);
}

struct multiprocessor *multiprocessor_create(struct launch_log *log)
{
    struct multiprocessor *self = allocate(1, sizeof *self);
    if (!self || !region_map(&self->stacks, (size_t)MOST_BLOCK_THREADS * STACK_BYTES, false)) {
        free(self);
        return NULL;
    }
    self->log = log;
    self->block = (struct emulator_block){
        .stop = stop, .shared = find_shared, .access = check_access, .pause = emulator_pause};
    return self;
}

void multiprocessor_free(struct multiprocessor *self)
{
    if (!self)
        return;
    race_check_free(&self->races);
    region_unmap(&self->stacks);
    free(self);
}

void multiprocessor_begin(struct multiprocessor *self, const struct gpu_launch *launch)
{
    self->launch = launch;
    self->block.threads = launch->threads;
    for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++)
        self->block.buffers[i] = emulator_memory(launch->buffers[i]);
    memcpy(self->block.arguments, launch->arguments, sizeof launch->arguments);
    memset(self->arrays, 0, sizeof self->arrays);
    self->shared_bytes = self->shared_end = 0;
    race_check_next_launch(&self->races);
    for (char *stacks = self->stacks.data; self->prepared < launch->threads; self->prepared++)
        self->fibers[self->prepared] =
            fiber_prepare(stacks + (self->prepared + 1) * STACK_BYTES, run_threads);
}

/* Gives STOP_END, STOP_BARRIER or STOP_FAULT. */
static enum emulator_stop run_warp(struct multiprocessor *self, unsigned first_thread)
{
    do {
        self->block.thread = first_thread;
        fiber_switch(&self->scheduler, self->fibers[first_thread]);
    } while (self->reason != STOP_END && self->reason != STOP_BARRIER && self->reason != STOP_FAULT);
    return self->reason;
}

static bool run_phase(struct multiprocessor *self, bool *ended)
{
    for (unsigned first = 0; first < self->block.threads; first += WARP_LANES) {
        enum emulator_stop reason = run_warp(self, first);
        if (reason == STOP_FAULT)
            return false;
        if (first > 0 && *ended != (reason == STOP_END))
            return failure("some warps wait at a barrier that others never come to");
        *ended = reason == STOP_END;
    }
    return true;
}

bool multiprocessor_run(struct multiprocessor *self, size_t block)
{
    const uint32_t *grid = self->launch->grid;
    unsigned *index = self->block.index;
    index[0] = block % grid[0];
    index[1] = block / grid[0] % grid[1];
    index[2] = block / grid[0] / grid[1];
    starting = self;
    self->accessor = (struct accessor){.block = block + 1};
    for (bool ended = false; !ended; self->accessor.phase++)
        if (!run_phase(self, &ended)) {
            self->prepared = 0;
            return failure_within("kernel %s, block (%u, %u, %u), thread %u", self->launch->kernel->name,
                                  index[0], index[1], index[2], self->block.thread);
        }
    return true;
}
