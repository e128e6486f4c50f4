/* Has every two hosts call each other, try the RDMA devices that might join them, and measure what works. */
#pragma once

#include "doctor/probe_pool.h"
#include "doctor/topology.h"

/* Fills the topology's pairs. `key`, in hexadecimal, lets the hosts know each other's calls. */
void pair_tests_run(struct topology *topology, struct probe_pool *probe_pool, const char *key);
