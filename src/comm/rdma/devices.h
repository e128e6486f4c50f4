/* The state of this host's RDMA devices. */
#pragma once

#include "base/json.h"

/* Appends an object for each device: "device", "active", "infiniband" and "mtu"; where there is one, its
 * network "interface" and the IPv4 address in its "gid"; and "trouble", if it cannot open a cable's queues.
 * Fails if there is no verbs library. */
bool devices_describe(json_t *list);

/* The bytes that a cable locks, and the most that this process may lock, which is SIZE_MAX without a limit.
 */
size_t devices_cable_bytes(void);
size_t devices_lockable_bytes(void);
