/* What a machine tells its members of itself. */
#pragma once

#include "base/json.h"

#define DEVICE_FILE "device.json"

/* Its "version", "memory_bytes", "device", and "links", each with an "interface", its "addresses" and any
 * "rdma" device. The process must have one thread. */
json_t *description_take(void);
