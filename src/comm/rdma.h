/* Links over RDMA: Thunderbolt between Macs, RoCE and InfiniBand. docs/rdma.md describes the protocol. */
#pragma once

#include "comm/link.h"

/* Opens one cable. Both ends call it together, each with its own device, and talk over `side`. It succeeds at
 * both, once packets have crossed each way, or fails at both with a reason. `side` can still be used then,
 * unless it is what failed. */
struct link *rdma_link(const char *device, struct link *side, double deadline);

/* The same for devices that may well have no cable between them. It gives up sooner. */
struct link *rdma_guess(const char *device, struct link *side, double deadline);

/* Hands a link from rdma_link the side link, once that has nothing more to carry; both ends must. It closes
 * when the peer's process dies, which the cable would show only by 10 s of silence. */
void rdma_watch(struct link *link, struct link *side);
