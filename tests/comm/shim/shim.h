/* A stand-in for Apple's Thunderbolt verbs, across the processes of one computer. A call outside Apple's
 * rules aborts the program with the rule on stderr and in the file `violation`, so that no fallback can hide
 * it. tests/comm/rdma_shim.py sets it up, and lists its variables.
 *
 * Device rdma_A_B_K is rank A's end of cable K to rank B. With SHIM_HOST, a process has only that rank's,
 * which are then called rdma_en2 and so on. A pair's cables cross, so that names give no clue. */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"

enum { FRAME = 4096, MOST_FRAMES = 4095, MOST_PAIRS = 10, MOST_REGIONS = 100, GIDS = 3, MOST_DOMAINS = 64 };

/* A file named after the device, which tests read and write. */
struct meter {
    _Atomic uint64_t fault; /* an enum fault */
    _Atomic uint64_t packets, bytes, dropped, damaged;
    _Atomic uint64_t domains; /* that any process has ever made */
};

enum fault {
    FAULT_NONE,
    FAULT_CUT,        /* packets vanish */
    FAULT_BROKEN,     /* sends complete with an error */
    FAULT_DOWN,       /* the port is down, and a queue pair that sends meanwhile never delivers again */
    FAULT_UNPLUGGED,  /* so, and a post crashes its process */
    FAULT_POWER_LOST, /* at the peer: the port is down, and releasing anything would deadlock the kernel */
    FAULT_HUNG,       /* a post never returns */
};

struct device {
    struct ibv_device verbs;
    int rank, peer, cable;
    struct meter *meter;
    atomic_int pairs, domains, regions_made, destroying;
    _Atomic(struct ibv_mr *) regions[MOST_REGIONS];
};

struct context {
    struct ibv_context verbs;
    atomic_int objects; /* that must be destroyed before it is */
};

static inline struct device *device_of(const struct ibv_context *context)
{
    return (struct device *)context->device;
}

#define require(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))
PRINTF_LIKE(1) _Noreturn void violation(const char *format, ...);

double setting(const char *variable); /* 0 if it is not set */
bool quirk(const char *name);

/* In the folder that the ranks share. The result lasts until this thread's next call. */
PRINTF_LIKE(1) const char *shared_path(const char *format, ...);
void *map_file(const char *path, size_t size, bool create); /* NULL if it is not there */

bool is_down(const struct device *device);
int active_port(void);
void require_peer_alive(const struct ibv_context *context);

union ibv_gid gid_of(int rank, int peer, int cable, int index);
bool access_suits(int access);
void count_object(struct ibv_context *context, int change);
void require_registered(const struct ibv_pd *domain, const struct ibv_sge *place);

extern const struct ibv_context_ops operations;
