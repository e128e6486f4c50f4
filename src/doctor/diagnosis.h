/* Says what is wrong with the hosts and links of a survey, and how to mend it. */
#pragma once

#include "doctor/topology.h"

/* `need_rdma` makes a host without it a fault. */
void diagnose(struct topology *survey, bool need_rdma);
