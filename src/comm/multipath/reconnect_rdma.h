/* Sets a multipath's RDMA cables up anew while they are down. */
#pragma once

#include "comm/multipath.h"
#include "comm/rdma.h"

/* The cables are the multipath's first paths, and their devices' names outlive it. One rank is the `leader`.
 */
struct reconnector *rdma_reconnector_create(const struct rdma_cable *cables, int count, bool leader);
