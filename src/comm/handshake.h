/* How both ends of a new connection prove that they hold the job's secret, and agree on its keys. */
#pragma once

#include "comm/cipher.h"
#include "comm/job_env.h"
#include "comm/stream.h"

enum { SHARE_BYTES = 32, PROOF_BYTES = 32 };

/* The three turns, in the order sent, and then what is never sent. All are bytes, so there is no padding.
 * A share is an X25519 public key, made for this connection. An offer is cipher_offer's, or 0 for none. */
struct handshake {
    struct {
        char mark[8];
        uint8_t share[SHARE_BYTES];
    } challenge; /* the listener's */
    struct {
        uint8_t rank[NUMBER_BYTES], share[SHARE_BYTES], offer, one_host, proof[PROOF_BYTES];
    } response; /* the dialler's */
    struct {
        uint8_t offer, proof[PROOF_BYTES];
    } verdict; /* the listener's, or zeros to refuse */
    uint8_t private_key[SHARE_BYTES];
};

/* The listener's steps. The second gives the dialler's rank, or -1 for a stranger. */
void handshake_challenge(struct handshake *handshake);
int handshake_judge(struct handshake *handshake, const struct job_env *job_env);

/* The dialler's. The first two say whether the listener speaks this wire format, and is `peer`. */
bool handshake_is_ours(const struct handshake *handshake);
bool handshake_accept(const struct handshake *handshake, const struct job_env *job_env, int peer);
void handshake_respond(struct handshake *handshake, const struct job_env *job_env, int peer, bool one_host);

/* For both, once the other has proved itself. Fails if only one of them wants encryption. */
bool handshake_conclude(struct handshake *handshake, const struct job_env *job_env, int peer, bool dialler,
                        struct ciphers *ciphers);
