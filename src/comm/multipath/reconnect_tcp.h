/* Makes a multipath's TCP connections anew while they are down. */
#pragma once

#include "comm/connector.h"
#include "comm/multipath.h"

/* Both ranks call this, and talk over the first of the connections, which will be the multipath's paths from
 * `first_path` on. It succeeds at both or at neither. */
struct reconnector *tcp_reconnector_create(const struct job_env *job_env,
                                           const struct connection *connections, int count, int first_path,
                                           double deadline);
