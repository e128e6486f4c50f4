/* What differs between operating systems. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Seconds on a clock that never goes back. Deadlines are times on it. */
double clock_now(void);

/* As pthread_cond_wait, but it also returns at `deadline`, and after a second at most. */
void clock_await(pthread_cond_t *condition, pthread_mutex_t *lock, double deadline);

/* The part of the machine that this process may run on. Release it with hwloc_topology_destroy. */
struct hwloc_topology *system_topology(void);

/* How many cores this process's control groups let it keep busy: at least 1, and SIZE_MAX without a limit.
 * `root` goes before /proc and /sys. */
size_t system_quota(const char *root);
size_t system_memory_quota(const char *root); /* the same for bytes */

/* Physical cores that this process may run on and keep busy. */
size_t system_cores(void);

/* Bytes of memory in the machine or its quota, and the most that this process has held. */
size_t system_memory(void);
size_t system_peak_memory(void);

/* The first line of one of the kernel's files, whose path the format gives. A long one is cut. */
PRINTF_LIKE(3) bool system_read_line(char *line, size_t capacity, const char *format, ...);

/* Asks the disk for some bytes of a file, and does not wait for them. It is only a hint. */
void system_read_ahead(const char *path, uint64_t offset, size_t size);

/* The absolute path of the running program. Release it with free. */
char *system_program_path(void);

/* Starts a thread that takes no signals, which belong to the program's own threads. */
bool system_start_thread(pthread_t *thread, void *(*body)(void *), void *argument);

/* One turn of a busy wait. */
static inline void system_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
