/* A link over one TCP connection. */
#pragma once

#include "comm/cipher.h"
#include "comm/link.h"

/* Takes over a connected socket from address.h, also when it fails. With CIPHER_NONE its bytes go as they
 * are. The peer is gone once its host has acknowledged nothing for `timeout` seconds. */
struct link *tcp_link(int socket, const struct ciphers *ciphers, double timeout);
