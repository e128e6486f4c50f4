/* Links over RDMA: Thunderbolt between Macs, RoCE and InfiniBand. docs/internals/links.md describes the
 * protocol. */
#pragma once

#include <stdatomic.h>

#include "comm/link.h"

/* One end of a cable. */
struct rdma_cable {
    const char *device;
    double timeout;                /* the silence after which its link is lost */
    double trial;                  /* how long packets may take to cross it at first */
    int form;                      /* of addressing, as it last worked; or -1 */
    const atomic_bool *called_off; /* if it is there and becomes set, opening gives up */
};

struct rdma_cable rdma_cable(const char *device, double timeout);

/* The program runs this when it is started as `yoke rdma-proxy DEVICE`. It returns the exit status. */
#define RDMA_PROXY_COMMAND "rdma-proxy"
int rdma_proxy_main(const char *device);

/* For devices that may well have no cable between them. */
static const double RDMA_BRIEF_TRIAL = 0.3;

/* Both ends call it together, and talk over `side`. It succeeds at both, once packets have crossed each way,
 * or fails at both with a reason. `side` can still be used then, unless it is what failed. */
struct link *rdma_open(struct rdma_cable *cable, struct link *side, double deadline);
