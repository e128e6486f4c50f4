/* Who is in a job, as a launcher tells each rank through its environment. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/address.h"
#include "base/json.h"
#include "comm/group.h"

/* The first two are mlx.launch's. */
#define RANK_VARIABLE "MLX_RANK"
#define ADDRESSES_VARIABLE "MLX_HOSTFILE" /* a file: [["ip:port", ...], ...] by rank; blank for one rank */
#define SIDE_VARIABLE                                                                                        \
    "YOKE_ADDRESSES" /* the same file under jaccl, where MLX would take the other name for TCP */
#define HOSTS_VARIABLE "YOKE_HOSTS" /* optional: names by rank, between commas */
#define SECRET_VARIABLE "YOKE_SECRET"
#define TIMEOUT_VARIABLE "YOKE_TIMEOUT"       /* optional: seconds */
#define ENCRYPTION_VARIABLE "YOKE_ENCRYPTION" /* optional: on or off */

static const double USUAL_TIMEOUT = 10, LEAST_TIMEOUT = 0.5, MOST_TIMEOUT = 86400;

enum { LONGEST_HOST_NAME = 255, KEY_BYTES = 32, JOB_ENV_MOST_ADDRESSES = 16 };

struct job_env {
    int rank, size;
    uint8_t key[KEY_BYTES];        /* a hash of the secret */
    json_t *cables;                /* as in rdma/cables.h, and checked; or NULL */
    bool coordinated;              /* at first, only this rank's address and rank 0's are known */
    double timeout;                /* the seconds for which a peer may be silent */
    bool plain;                    /* TCP between hosts goes unencrypted */
    const atomic_bool *called_off; /* if it is there and becomes set, joining gives up */
    struct {
        char host[LONGEST_HOST_NAME + 1];
        struct address addresses[JOB_ENV_MOST_ADDRESSES]; /* where it listens, one for each IP */
        int address_count;
    } ranks[GROUP_MOST_RANKS];
};

/* What the variables say, for a rank that joins a later job than the one it was started in. */
struct join_info {
    int rank;
    const char *hosts, *secret, *backend;
    json_t *addresses, *cables; /* the second may be NULL */
    const atomic_bool *called_off;
};

/* Whether a launcher started this process as a rank. */
bool job_env_launched(void);

/* These two take a zeroed job environment, which must be freed. */
void job_env_of_one(struct job_env *job_env);

/* From the join info if there is one. Otherwise, and without a launcher, gives a job environment of one. */
bool job_env_read(struct job_env *job_env, const struct join_info *join_info);
void job_env_free(struct job_env *job_env);

/* This rank's variables and their files, as the members of a join_info. */
json_t *job_env_describe(void);

/* What TIMEOUT_VARIABLE says, or the usual. */
bool job_env_read_timeout(double *seconds);

/* Skips an IP that the rank has already. Its first one names a rank that has no name. */
bool job_env_add_address(struct job_env *job_env, int rank, const char *text);

/* Whether `rank` is on this rank's host, and how many of the ranks below `end` are. */
bool job_env_is_local(const struct job_env *job_env, int rank);
int job_env_count_local(const struct job_env *job_env, int end);
