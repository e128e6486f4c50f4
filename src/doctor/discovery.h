/* Finds which network interfaces share a wire. A beacon is a datagram to IPv6's link-local "all nodes": it
 * needs no address to have been set and no privilege, and no router passes it on. */
#pragma once

#include "base/json.h"

/* Returns a socket that beacons can reach from now on, and its port, or -1 on a host without IPv6. */
int beacon_open(int *port);

/* `order` has a "token" that marks this survey's beacons, this "host"'s number, the "ports" of the other
 * hosts, and the "interfaces" to use. Returns a list of what came: [our interface, the sender's number, its
 * interface]. */
json_t *beacon_exchange(int socket, const json_t *order);
