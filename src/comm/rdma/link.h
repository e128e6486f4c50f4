/* A reliable link over one connected port. */
#pragma once

#include "comm/link.h"
#include "comm/rdma/port.h"

/* Takes over the port, also when it fails. Both ends give one `seed`, which no other link has. The link is
 * lost after `timeout` seconds without a packet. */
struct link *port_link(struct port *port, uint64_t seed, double timeout);
