/* A link over one TCP connection. */
#pragma once

#include "comm/link.h"
#include "comm/tls.h"

/* Takes over a connected socket from address.h and its TLS connection, which may be NULL, also when it fails.
 * The peer is gone once its host has acknowledged nothing for `timeout` seconds. */
struct link *tcp_link(int socket, struct tls *tls, double timeout);
