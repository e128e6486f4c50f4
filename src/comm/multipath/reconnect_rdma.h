/* Sets a bond's RDMA cables up anew while they are down. */
#pragma once

#include "comm/multipath.h"
#include "comm/rdma.h"

/* The cables are the bond's first ways, and their devices' names outlive it. One rank is the `leader`. */
struct mender *reopen_mender(const struct rdma_cable *cables, int count, bool leader);
