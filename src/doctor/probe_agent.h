/* The process that looks at one host for `yoke doctor`. It reads requests from stdin and answers each on
 * stdout, as JSON objects of one line. It changes nothing, and decides nothing.
 *
 * A request's "do" names it, and it has so many "seconds". One that fails is answered with its "error".
 *
 *     describe                     an inventory, and the "beacon" port if there is one
 *     beacon    as discovery.h        what was "heard"
 *     listen    key, addresses     the same "addresses" with their ports; calls are answered until the next
 * request dial      key, addresses     for each, the address that the call came "from", or null measure line,
 * kind         "round_trip" and "speed"; for RDMA it takes a device, and may be a guess
 *
 * Two hosts measure together, over or beside the line to the address of that index. */
#pragma once

#include "base/json.h"

#define PROBE_AGENT_FLAG "--examiner" /* of `yoke doctor` */
#define VERIFIER_FLAG "--verifier"    /* its other part on each host: a rank of --verify */

enum { LONGEST_JSON_LINE = 4 << 20 };

enum link_kind { LINK_TCP, LINK_RDMA, LINK_SHARED_MEMORY };

/* Serves until stdin ends. The process must have one thread. */
bool probe_agent_serve(void);
