/* What this host has: its system, memory, network interfaces and RDMA devices. */
#pragma once

#include "base/json.h"

/* The object that docs/doctor.md describes under "hosts". Other programs get until `deadline` to answer. The
 * process must have one thread. */
json_t *inventory_take(double deadline);
