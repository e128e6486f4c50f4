/* How the ends of a new connection prove that they are ranks of one job, and agree whether to encrypt.
 *
 * The listener sends a banner with the version of the wire format. The dialler then starts TLS 1.3, whose
 * pre-shared key comes from the job's secret, its size and the listener's rank. Inside it, the dialler says
 * who it is, and the listener answers. A connection that is not to be encrypted then goes on without TLS. */
#pragma once

#include "comm/job_env.h"
#include "comm/stream.h"
#include "comm/tls.h"

#define HANDSHAKE_BANNER "yoke 4\r\n"
enum { HANDSHAKE_BANNER_BYTES = sizeof HANDSHAKE_BANNER - 1 };

/* A zeroed one has not begun. */
struct handshake {
    struct tls *tls;
    bool sent_hello;
    struct {
        uint8_t rank[NUMBER_BYTES], encrypts, one_host;
    } hello;
    struct {
        uint8_t welcome, encrypts;
    } answer;
};

bool handshake_begin(struct handshake *handshake, const struct job_env *job_env, int socket, int listener);
void handshake_free(struct handshake *handshake);

/* These return as tls_handshake does. The dialler is done once it is welcome, and the listener once it knows
 * `peer`. */
int handshake_dial(struct handshake *handshake, const struct job_env *job_env, bool one_host);
int handshake_listen(struct handshake *handshake, const struct job_env *job_env, int *peer);

/* The listener's last step. Returns whether it was sent. */
bool handshake_answer(struct handshake *handshake, const struct job_env *job_env, bool welcome);

/* For both. Hands over the TLS connection, or NULL if there is to be no encryption. Fails if only one end
 * wants encryption. */
bool handshake_conclude(struct handshake *handshake, const struct job_env *job_env, int peer,
                        struct tls **tls);
