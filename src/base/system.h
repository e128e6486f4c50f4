/* What differs between operating systems. system.c has what they share, and system_linux.c and system_macos.c
 * the rest. No other file asks which system it is on. */
#pragma once

#include <locale.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "base/error.h"

#ifdef __APPLE__
#include <xlocale.h> /* for uselocale */

#define SYSTEM_CLOCK CLOCK_UPTIME_RAW /* its CLOCK_MONOTONIC has only microseconds, and runs during sleep */
#define SYSTEM_DNS_SD_LIBRARY "/usr/lib/libSystem.B.dylib"
#define SYSTEM_SERVICE_MANAGER "launchd"
#define SYSTEM_VERBS_LIBRARY "librdma.dylib"
#define SYSTEM_VERBS_CRASH true /* when a cable is pulled */
#define SYSTEM_VERBS_LIBRARY_ADVICE "RDMA needs macOS 26.2 or later"
#define SYSTEM_VERBS_DEVICE_ADVICE "it takes Thunderbolt 5, and `rdma_ctl enable` in Recovery"
#define SYSTEM_MPI_LIBRARIES "libmpi.dylib", "/opt/homebrew/lib/libmpi.dylib"
/* Without CoreGraphics, Metal has no default device. */
#define SYSTEM_METAL_LIBRARIES                                                                               \
    "/System/Library/Frameworks/CoreGraphics.framework/CoreGraphics",                                        \
        "/System/Library/Frameworks/Metal.framework/Metal", NULL
#define SYSTEM_UNREACHABLE_ADVICE                                                                            \
    "; if ping reaches it, allow the app that started yoke in System Settings, Privacy & Security, Local "   \
    "Network"
#else
#define SYSTEM_DNS_SD_LIBRARY NULL /* Avahi serves */
#define SYSTEM_SERVICE_MANAGER "systemd"
#define SYSTEM_METAL_LIBRARIES NULL
#define SYSTEM_UNREACHABLE_ADVICE ""
#define SYSTEM_CLOCK CLOCK_MONOTONIC
#define SYSTEM_VERBS_LIBRARY "libibverbs.so.1"
#define SYSTEM_VERBS_CRASH false
#define SYSTEM_VERBS_LIBRARY_ADVICE "install rdma-core"
#define SYSTEM_VERBS_DEVICE_ADVICE "see what `ibv_devices` says"
#define SYSTEM_MPI_LIBRARIES "libmpi.so.40"
/* mlx looks for libmpi.so, which Linux has only with the development package. */
#define SYSTEM_MPI_LIBRARY_FOR_MLX SYSTEM_MPI_LIBRARIES
#endif

struct sockaddr;
struct stat;

/* Seconds on a clock that never goes back, and rests while the machine sleeps. Deadlines are times on it. */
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

/* The core that runs the calling thread, or -1 if the system does not say. */
int system_current_core(void);

enum arm_extension { ARM_DOT_PRODUCT, ARM_I8MM, ARM_BF16 };
bool system_has_extension(enum arm_extension extension); /* false on other processors */

/* Whether the system has a GPU's driver. */
bool system_may_have_gpu(void);

/* Bytes of memory: in the machine, in the machine or its quota, and the most that this process has held. */
size_t system_installed_memory(void);
size_t system_memory(void);
size_t system_peak_memory(void);

/* What a new program could have without swapping. Returns false if the system does not say. */
bool system_available_memory(size_t *bytes);

/* Whether this process may lock more memory than its RLIMIT_MEMLOCK. */
bool system_may_lock_any_memory(void);

/* Two hints: about a mapping that is still untouched, and to give what was freed back to the system. */
void system_prefer_large_pages(void *memory, size_t size);
void system_trim_heap(void);

/* The usable bytes of a block from malloc. */
size_t system_block_size(void *block);

/* For a program with many threads and a memory limit: has malloc give large blocks back at once, and map
 * little for each thread. */
void system_bound_heap(void);

/* The bytes that this process may map, as `ulimit -v` sets them, or SIZE_MAX. */
size_t system_address_space(void);

/* Gives a new object of shm_open its size, once. Sets errno. */
bool system_size_shared_memory(int descriptor, size_t size);

/* The first line of one of the kernel's files, whose path the format gives. A long one is cut. */
PRINTF_LIKE(3) bool system_read_line(char *line, size_t capacity, const char *format, ...);

/* Asks the disk for some bytes of a file, and does not wait for them. It is only a hint. */
void system_read_ahead(const char *path, uint64_t offset, size_t size);

/* Sees to it that a file's bytes reach the disk before whatever is done next, such as a rename. Sets errno.
 */
bool system_sync(int descriptor);

struct timespec system_modified_time(const struct stat *status);
struct timespec system_changed_time(const struct stat *status); /* which no program can set */

/* As poll, for any kind of descriptor. */
int system_poll(struct pollfd *watches, size_t count, int milliseconds);

/* How many bytes of an interface's netmask are stored, or SIZE_MAX for all. The rest are zeros. */
size_t system_netmask_size(const struct sockaddr *mask);

/* Has keepalive begin after `idle` seconds, and asks for the end of a connection whose data stays
 * unacknowledged for `timeout`. Where the system cannot do that, system_tcp_is_silent tells when to give up.
 * Sets errno. */
bool system_tcp_set_patience(int socket, int idle, int timeout);
bool system_tcp_is_silent(int socket, double timeout);
size_t system_tcp_unacknowledged(int socket); /* bytes */

/* A busy rank's kernel still answers probes, but not each of several that come close together. */
enum { SYSTEM_TCP_FEWEST_PROBES = 3 };

/* The absolute path of the running program. Release it with free. */
char *system_program_path(void);

/* What is for a program to decide, and not for a library. On macOS the first gives the calling thread the
 * priority of our other threads and raises the limit of 256 open files, and the second keeps the machine from
 * idle sleep until the process ends. Linux needs neither, and a refusal is no error. */
void system_prepare_program(void);
void system_stay_awake(const char *reason);

/* For a child between fork and exec, with all signals blocked: it will be killed when its parent ends. */
void system_end_with_parent(void);

/* Starts a thread that takes no signals, which belong to the program's own threads. */
bool system_start_thread(pthread_t *thread, void *(*body)(void *), void *argument);

/* Has the calling thread give way to those that compute. A refusal is no error. */
void system_lower_priority(void);

/* Its part that differs: pthread_create, with a stack and a priority that are fit for computing. */
int system_create_thread(pthread_t *thread, void *(*body)(void *), void *argument);

/* One turn of a busy wait. */
static inline void system_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
