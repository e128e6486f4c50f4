/* Who is in a job, as a launcher tells each rank through its environment. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/json.h"
#include "comm/address.h"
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

enum { LONGEST_HOST_NAME = 255, KEY_BYTES = 32, ROSTER_MOST_ADDRESSES = 16 };

struct roster {
    int rank, size;
    uint8_t key[KEY_BYTES];        /* a hash of the secret */
    json_t *cables;                /* as in rdma/cables.h, and checked; or NULL */
    bool coordinated;              /* at first, only this rank's address and rank 0's are known */
    double timeout;                /* the seconds for which a peer may be silent */
    bool plain;                    /* TCP between hosts goes unencrypted */
    const atomic_bool *called_off; /* if it is there and becomes set, joining gives up */
    struct {
        char host[LONGEST_HOST_NAME + 1];
        struct address addresses[ROSTER_MOST_ADDRESSES]; /* where it listens, one for each IP */
        int address_count;
    } ranks[GROUP_MOST_RANKS];
};

/* What the variables say, for a rank 0 that joins a later job than the one it was started in. */
struct invitation {
    const char *hosts, *secret, *backend;
    json_t *addresses, *cables; /* the second may be NULL */
    const atomic_bool *called_off;
};

/* Whether a launcher started this process as a rank. */
bool roster_launched(void);

/* These two take a zeroed roster, which must be freed. */
void roster_of_one(struct roster *roster);

/* From the invitation if there is one. Otherwise, and without a launcher, gives a roster of one. */
bool roster_read(struct roster *roster, const struct invitation *invitation);
void roster_free(struct roster *roster);

/* What TIMEOUT_VARIABLE says, or the usual. */
bool roster_read_timeout(double *seconds);

/* Skips an IP that the rank has already. Its first one names a rank that has no name. */
bool roster_add_address(struct roster *roster, int rank, const char *text);

/* Whether `rank` is on this rank's host, and how many of the ranks below `end` are. */
bool roster_is_local(const struct roster *roster, int rank);
int roster_count_local(const struct roster *roster, int end);
