/* What this host has: its system, memory, network interfaces and RDMA devices. */
#pragma once

#include "base/json.h"

/* The object that docs/reference/doctor.md describes under "hosts", and an "identity" that tells computers
 * apart: the name, which new ones often share, and every address. Other programs get until `deadline` to
 * answer. The process must have one thread. */
json_t *inventory_take(double deadline);
