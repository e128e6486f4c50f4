/* TLS 1.3 from OpenSSL over a socket that never blocks. Both ends are authenticated by a pre-shared key, with
 * an ephemeral key exchange, so a key that leaks later opens no recording. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

enum { TLS_KEY_BYTES = 32 };

/* It never closes the socket. */
struct tls *tls_create(int socket, bool client, const uint8_t key[static TLS_KEY_BYTES]);
void tls_free(struct tls *tls); /* takes NULL too */

/* Goes on as far as it can. Returns 1 once the handshake is done, 0 if it waits for the peer, or minus an
 * errno: EBADMSG if the peer has another key or does not speak TLS. */
int tls_handshake(struct tls *tls);

/* Until this is called, nothing is taken from the socket beyond the record that is being read. So the
 * connection can go on without TLS. */
void tls_read_ahead(struct tls *tls);

/* As the calls of a struct pipe, in framing.h. One thread may write while another reads. */
ssize_t tls_write(struct tls *tls, const struct iovec *parts, int count);
ssize_t tls_read(struct tls *tls, void *data, size_t size);
