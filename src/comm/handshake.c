/* A proof is a MAC of the prover's role, the job's size, the listener's rank and all that was said before it.
 * So it cannot be replayed, reflected or passed on to a third rank, and no offer can be changed on its way.
 * The dialler proves first, so that a stranger who connects gets nothing to guess the secret from. The keys
 * come from the shares too, so a secret that leaks later opens no recording. */
#include "comm/handshake.h"

#include <sodium.h>
#include <string.h>

static const char MARK[8] = "yoke 3\r\n"; /* the number is the version of the wire format */

enum role { DIALLER = 'D', LISTENER = 'L' };

static void prove(const struct handshake *handshake, const struct job_env *job_env, enum role role,
                  int listener, uint8_t *proof)
{
    enum { PREFACE = 1 + 2 * NUMBER_BYTES };
    size_t said = role == DIALLER ? offsetof(struct handshake, response.proof)
                                  : offsetof(struct handshake, verdict.proof);
    uint8_t info[PREFACE + offsetof(struct handshake, verdict.proof)] = {role};
    number_encode(info + 1, job_env->size);
    number_encode(info + 1 + NUMBER_BYTES, listener);
    memcpy(info + PREFACE, handshake, said);
    crypto_auth(proof, info, PREFACE + said, job_env->key);
}

static bool proved(const struct handshake *handshake, const struct job_env *job_env, enum role role,
                   int listener)
{
    uint8_t expected[PROOF_BYTES];
    prove(handshake, job_env, role, listener, expected);
    return sodium_memcmp(expected, role == DIALLER ? handshake->response.proof : handshake->verdict.proof,
                         sizeof expected) == 0;
}

static uint8_t offer_of(const struct job_env *job_env)
{
    return job_env->plain ? 0 : cipher_offer();
}

void handshake_challenge(struct handshake *handshake)
{
    *handshake = (struct handshake){0};
    memcpy(handshake->challenge.mark, MARK, sizeof MARK);
    crypto_kx_keypair(handshake->challenge.share, handshake->private_key);
}

bool handshake_is_ours(const struct handshake *handshake)
{
    return memcmp(handshake->challenge.mark, MARK, sizeof MARK) == 0;
}

void handshake_respond(struct handshake *handshake, const struct job_env *job_env, int peer, bool one_host)
{
    number_encode(handshake->response.rank, job_env->rank);
    crypto_kx_keypair(handshake->response.share, handshake->private_key);
    handshake->response.offer = offer_of(job_env);
    handshake->response.one_host = one_host;
    prove(handshake, job_env, DIALLER, peer, handshake->response.proof);
}

int handshake_judge(struct handshake *handshake, const struct job_env *job_env)
{
    uint32_t peer = number_decode(handshake->response.rank);
    if (peer == (uint32_t)job_env->rank || peer >= (uint32_t)job_env->size ||
        !proved(handshake, job_env, DIALLER, job_env->rank))
        return -1;
    handshake->verdict.offer = offer_of(job_env);
    prove(handshake, job_env, LISTENER, job_env->rank, handshake->verdict.proof);
    return (int)peer;
}

bool handshake_accept(const struct handshake *handshake, const struct job_env *job_env, int peer)
{
    return proved(handshake, job_env, LISTENER, peer);
}

static bool make_keys(const struct handshake *handshake, const struct job_env *job_env, bool dialler,
                      struct ciphers *ciphers)
{
    enum { SAID = offsetof(struct handshake, private_key) };
    uint8_t info[SAID + crypto_scalarmult_BYTES], secrets[2][CIPHER_KEY_BYTES];
    memcpy(info, handshake, SAID);
    if (crypto_scalarmult(info + SAID, handshake->private_key,
                          dialler ? handshake->challenge.share : handshake->response.share) != 0)
        return false;
    crypto_generichash((uint8_t *)secrets, sizeof secrets, info, sizeof info, job_env->key,
                       sizeof job_env->key);
    enum cipher_kind kind = cipher_choose(handshake->response.offer, handshake->verdict.offer);
    cipher_start(&ciphers->out, kind, secrets[dialler]);
    cipher_start(&ciphers->in, kind, secrets[!dialler]);
    sodium_memzero(info, sizeof info);
    sodium_memzero(secrets, sizeof secrets);
    return true;
}

bool handshake_conclude(struct handshake *handshake, const struct job_env *job_env, int peer, bool dialler,
                        struct ciphers *ciphers)
{
    const char *host = job_env->ranks[peer].host;
    *ciphers = (struct ciphers){0};
    bool ok = !handshake->response.offer == !handshake->verdict.offer ||
              failure("rank %d on %s has encryption %s, and this rank has it %s; give --no-encryption (or "
                      "" ENCRYPTION_VARIABLE "=off) to all ranks or to none",
                      peer, host, job_env->plain ? "on" : "off", job_env->plain ? "off" : "on");
    if (ok && !job_env->plain && !handshake->response.one_host)
        ok = make_keys(handshake, job_env, dialler, ciphers) ||
             failure("rank %d on %s sent a key that is unsafe", peer, host);
    sodium_memzero(handshake->private_key, sizeof handshake->private_key);
    return ok;
}
