/* A proof is a MAC of the prover's role, the job's size, the listener's rank and all that was said before it.
 * So it cannot be replayed, reflected or passed on to a third rank, and no offer can be changed on its way.
 * The dialler proves first, so that a stranger who connects gets nothing to guess the secret from. The keys
 * come from the shares too, so a secret that leaks later opens no recording. */
#include "comm/handshake.h"

#include <sodium.h>
#include <string.h>

static const char MARK[8] = "yoke 3\r\n"; /* the number is the version of the wire format */

enum role { DIALLER = 'D', LISTENER = 'L' };

static void prove(const struct handshake *handshake, const struct roster *roster, enum role role,
                  int listener, uint8_t *proof)
{
    enum { PREFACE = 1 + 2 * NUMBER_BYTES };
    size_t said = role == DIALLER ? offsetof(struct handshake, response.proof)
                                  : offsetof(struct handshake, verdict.proof);
    uint8_t facts[PREFACE + offsetof(struct handshake, verdict.proof)] = {role};
    number_encode(facts + 1, roster->size);
    number_encode(facts + 1 + NUMBER_BYTES, listener);
    memcpy(facts + PREFACE, handshake, said);
    crypto_auth(proof, facts, PREFACE + said, roster->key);
}

static bool proved(const struct handshake *handshake, const struct roster *roster, enum role role,
                   int listener)
{
    uint8_t expected[PROOF_BYTES];
    prove(handshake, roster, role, listener, expected);
    return sodium_memcmp(expected, role == DIALLER ? handshake->response.proof : handshake->verdict.proof,
                         sizeof expected) == 0;
}

static uint8_t offer_of(const struct roster *roster)
{
    return roster->plain ? 0 : cipher_offer();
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

void handshake_respond(struct handshake *handshake, const struct roster *roster, int peer, bool one_host)
{
    number_encode(handshake->response.rank, roster->rank);
    crypto_kx_keypair(handshake->response.share, handshake->private_key);
    handshake->response.offer = offer_of(roster);
    handshake->response.one_host = one_host;
    prove(handshake, roster, DIALLER, peer, handshake->response.proof);
}

int handshake_judge(struct handshake *handshake, const struct roster *roster)
{
    uint32_t peer = number_decode(handshake->response.rank);
    if (peer == (uint32_t)roster->rank || peer >= (uint32_t)roster->size ||
        !proved(handshake, roster, DIALLER, roster->rank))
        return -1;
    handshake->verdict.offer = offer_of(roster);
    prove(handshake, roster, LISTENER, roster->rank, handshake->verdict.proof);
    return (int)peer;
}

bool handshake_accept(const struct handshake *handshake, const struct roster *roster, int peer)
{
    return proved(handshake, roster, LISTENER, peer);
}

static bool make_keys(const struct handshake *handshake, const struct roster *roster, bool dialler,
                      struct ciphers *ciphers)
{
    enum { SAID = offsetof(struct handshake, private_key) };
    uint8_t facts[SAID + crypto_scalarmult_BYTES], secrets[2][CIPHER_KEY_BYTES];
    memcpy(facts, handshake, SAID);
    if (crypto_scalarmult(facts + SAID, handshake->private_key,
                          dialler ? handshake->challenge.share : handshake->response.share) != 0)
        return false;
    crypto_generichash((uint8_t *)secrets, sizeof secrets, facts, sizeof facts, roster->key,
                       sizeof roster->key);
    enum cipher_kind kind = cipher_choose(handshake->response.offer, handshake->verdict.offer);
    cipher_start(&ciphers->out, kind, secrets[dialler]);
    cipher_start(&ciphers->in, kind, secrets[!dialler]);
    sodium_memzero(facts, sizeof facts);
    sodium_memzero(secrets, sizeof secrets);
    return true;
}

bool handshake_conclude(struct handshake *handshake, const struct roster *roster, int peer, bool dialler,
                        struct ciphers *ciphers)
{
    const char *host = roster->ranks[peer].host;
    *ciphers = (struct ciphers){0};
    bool ok = !handshake->response.offer == !handshake->verdict.offer ||
              failure("rank %d on %s has encryption %s, and this rank has it %s; give --no-encryption (or "
                      "" ENCRYPTION_VARIABLE "=off) to all ranks or to none",
                      peer, host, roster->plain ? "on" : "off", roster->plain ? "off" : "on");
    if (ok && !roster->plain && !handshake->response.one_host)
        ok = make_keys(handshake, roster, dialler, ciphers) ||
             failure("rank %d on %s sent a key that is unsafe", peer, host);
    sodium_memzero(handshake->private_key, sizeof handshake->private_key);
    return ok;
}
