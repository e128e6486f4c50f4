/* The hosts of a job, one for each rank, from a list or from a hostfile in mlx.launch's format. */
#pragma once

#include <stdbool.h>

#include "base/json.h"
#include "base/memory.h"
#include "comm/group.h"

enum { HOST_MOST_IPS = 16, LARGEST_HOSTFILE = 4 << 20 };

#define BACKEND_NAMES "auto|shm|ring|jaccl|jaccl-ring|mpi"

struct host {
    const char *name;          /* what ssh is given, or a paired machine's */
    bool local;                /* this computer, which needs no ssh */
    bool paired;               /* it is reached through its node */
    bool removed;              /* it is no longer paired */
    uint64_t surveyed_network; /* its REPORT_NETWORK when the links were surveyed, or 0 */
    int ip_count;              /* 0 if they are left to the launcher to find */
    const char *ips[HOST_MOST_IPS];
};

/* A zeroed set is empty. Free it after a failure too. */
struct hosts {
    int count;
    struct host items[GROUP_MOST_RANKS];
    const char *backend;    /* the hostfile's, or NULL, until hosts_settle */
    bool surveyed;          /* addresses and cables are found by link_survey.h */
    json_t *cables;         /* the hostfile's "rdma" rows (comm/rdma/cables.h), or NULL */
    const char **variables; /* NAME=VALUE */
    size_t variable_count, variable_capacity;
    struct arena arena;
};

bool hosts_add_list(struct hosts *hosts, const char *names, int repeats); /* "a,b" twice is a, a, b, b */
bool hosts_add_file(struct hosts *hosts, const char *path);
bool hosts_add_json(struct hosts *hosts, const json_t *file);

/* Takes NAME=VALUE, or NAME for an empty value. A later one beats an earlier. */
bool hosts_add_variable(struct hosts *hosts, const char *assignment);

/* Settles on `backend`, or if that is NULL the hostfile's, or else "auto", and checks that the hosts suit it.
 * A back end that has no use for RDMA cables drops them unread. */
bool hosts_settle(struct hosts *hosts, const char *backend);

bool hosts_use(const struct hosts *hosts, const char *backend); /* whether that is the one settled on */
bool hosts_need_rdma(const struct hosts *hosts);

void hosts_free(struct hosts *hosts);
