/* Has every two hosts call each other, try the RDMA devices that might join them, and measure what works. */
#pragma once

#include "doctor/probe_pool.h"
#include "doctor/topology.h"

/* Fills the survey's pairs. `key`, in hexadecimal, lets the hosts know each other's calls. */
void meet_in_pairs(struct topology *survey, struct probe_pool *panel, const char *key);
