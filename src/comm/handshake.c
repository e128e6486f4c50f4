/* In TLS the client proves its key first, so whoever only connects gets nothing from which to guess the
 * secret. */
#include "comm/handshake.h"

#include <sodium.h>

#include "base/error.h"

bool handshake_begin(struct handshake *handshake, const struct job_env *job_env, int socket, int listener)
{
    uint8_t context[2 * NUMBER_BYTES], key[TLS_KEY_BYTES];
    number_encode(context, job_env->size);
    number_encode(context + NUMBER_BYTES, listener);
    crypto_generichash(key, sizeof key, context, sizeof context, job_env->key, sizeof job_env->key);
    handshake->tls = tls_create(socket, listener != job_env->rank, key);
    sodium_memzero(key, sizeof key);
    return handshake->tls;
}

void handshake_free(struct handshake *handshake)
{
    tls_free(handshake->tls);
    *handshake = (struct handshake){0};
}

/* Each of the two messages is one record, so it comes whole. */
static int receive_message(struct handshake *handshake, void *message, size_t size)
{
    ssize_t count = tls_read(handshake->tls, message, size);
    return count <= 0 ? (int)count : (size_t)count == size ? 1 : -EBADMSG;
}

static bool send_message(struct handshake *handshake, void *message, size_t size)
{
    return tls_write(handshake->tls, &(struct iovec){message, size}, 1) == (ssize_t)size;
}

int handshake_dial(struct handshake *handshake, const struct job_env *job_env, bool one_host)
{
    int status = tls_handshake(handshake->tls);
    if (status <= 0)
        return status;
    if (!handshake->sent_hello) {
        number_encode(handshake->hello.rank, job_env->rank);
        handshake->hello.encrypts = !job_env->plain;
        handshake->hello.one_host = one_host;
        handshake->sent_hello = true;
        if (!send_message(handshake, &handshake->hello, sizeof handshake->hello))
            return -EPIPE;
    }
    status = receive_message(handshake, &handshake->answer, sizeof handshake->answer);
    return status <= 0 || handshake->answer.welcome ? status : -EBADMSG;
}

int handshake_listen(struct handshake *handshake, const struct job_env *job_env, int *peer)
{
    int status = tls_handshake(handshake->tls);
    if (status > 0)
        status = receive_message(handshake, &handshake->hello, sizeof handshake->hello);
    if (status <= 0)
        return status;
    uint32_t rank = number_decode(handshake->hello.rank);
    *peer = (int)rank;
    return rank < (uint32_t)job_env->size && *peer != job_env->rank ? 1 : -EBADMSG;
}

bool handshake_answer(struct handshake *handshake, const struct job_env *job_env, bool welcome)
{
    handshake->answer.welcome = welcome;
    handshake->answer.encrypts = !job_env->plain;
    return send_message(handshake, &handshake->answer, sizeof handshake->answer);
}

bool handshake_conclude(struct handshake *handshake, const struct job_env *job_env, int peer,
                        struct tls **tls)
{
    if (handshake->hello.encrypts != handshake->answer.encrypts)
        return failure("rank %d on %s has encryption %s, and this rank has it %s; give --no-encryption (or "
                       "" ENCRYPTION_VARIABLE "=off) to all ranks or to none",
                       peer, job_env->ranks[peer].host, job_env->plain ? "on" : "off",
                       job_env->plain ? "off" : "on");
    *tls = NULL;
    if (!job_env->plain && !handshake->hello.one_host) {
        *tls = handshake->tls;
        handshake->tls = NULL;
        tls_read_ahead(*tls);
    }
    handshake_free(handshake);
    return true;
}
