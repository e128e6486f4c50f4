/* Finds which network interfaces share a wire. A discovery packet is a datagram to IPv6's link-local "all
 * nodes": it needs no address to have been set and no privilege, and no router passes it on. */
#pragma once

#include "base/json.h"

/* Returns a socket that discovery packets can reach from now on, and its port, or -1 on a host without IPv6.
 */
int discovery_open(int *port);

/* `order` has a "token" that marks this topology's discovery packets, this "host"'s number, the "ports" of
 * the other hosts, and the "interfaces" to use. Returns a list of what came: [our interface, the sender's
 * number, its interface]. */
json_t *discovery_exchange(int socket, const json_t *order);
