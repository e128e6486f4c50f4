/* Says what is wrong with the hosts and links of a topology, and how to mend it. */
#pragma once

#include "doctor/topology.h"

/* `need_rdma` makes a host without it a fault. */
void diagnose(struct topology *topology, bool need_rdma);
