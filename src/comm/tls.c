/* OpenSSL reads and writes buffers here, and never the socket. So system calls happen outside the lock that
 * its connection needs, each moves several records, and none raises SIGPIPE. */
#include "comm/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <sys/socket.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "comm/framing.h"

enum {
    RECORD_DATA = SSL3_RT_MAX_PLAIN_LENGTH,
    BATCH_DATA = 4 * RECORD_DATA,
    BUFFER_BYTES = BATCH_DATA + 1024, /* with the records' overhead, and a key update */
    RECORDS_A_KEY = 1 << 16,          /* far below the limit for AES-GCM in RFC 8446, 5.5 */
};

static const char IDENTITY[] = "yoke";

struct tls {
    int socket;
    uint8_t key[TLS_KEY_BYTES];
    pthread_mutex_t lock; /* of the next two */
    SSL *ssl;
    bool reading; /* what OpenSSL writes meanwhile is an alert. That is dropped, since the connection ends */

    /* The writer's. Data counts as written only with the last byte of its records, so that the caller keeps
     * coming back until then. */
    size_t sealed_data, out_size, out_sent, records;
    uint8_t out[BUFFER_BYTES];

    /* The reader's */
    bool reads_ahead, has_plaintext;
    size_t wanted; /* by OpenSSL, when it last found the buffer empty; or 0 */
    size_t in_start, in_end;
    uint8_t in[BUFFER_BYTES];
};

static int write_to_buffer(BIO *bio, const char *data, size_t size, size_t *written)
{
    struct tls *tls = BIO_get_data(bio);
    *written = size;
    if (tls->reading)
        return 1;
    if (size > sizeof tls->out - tls->out_size)
        return 0;
    memcpy(tls->out + tls->out_size, data, size);
    tls->out_size += size;
    return 1;
}

static int read_from_buffer(BIO *bio, char *data, size_t size, size_t *count)
{
    struct tls *tls = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    *count = smaller(size, tls->in_end - tls->in_start);
    memcpy(data, tls->in + tls->in_start, *count);
    tls->in_start += *count;
    if (*count > 0)
        return 1;
    tls->wanted = size;
    BIO_set_retry_read(bio);
    return 0;
}

static long control_buffer(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned give_key(SSL *ssl, const char *identity, unsigned char *key, unsigned capacity)
{
    const struct tls *tls = BIO_get_data(SSL_get_rbio(ssl));
    if (capacity < sizeof tls->key || strcmp(identity, IDENTITY) != 0)
        return 0;
    memcpy(key, tls->key, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_capacity,
                          unsigned char *key, unsigned capacity)
{
    (void)hint;
    if (identity_capacity < sizeof IDENTITY)
        return 0;
    return give_key(ssl, memcpy(identity, IDENTITY, sizeof IDENTITY), key, capacity);
}

static SSL_CTX *context;
static BIO_METHOD *buffers;

/* No certificate is trusted and none is sent, so only the key can authenticate. */
static void make_context(void)
{
    buffers = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "yoke");
    SSL_CTX *made = SSL_CTX_new(TLS_method());
    if (!buffers || !made || !BIO_meth_set_write_ex(buffers, write_to_buffer) ||
        !BIO_meth_set_read_ex(buffers, read_from_buffer) || !BIO_meth_set_ctrl(buffers, control_buffer) ||
        !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256") ||
        !SSL_CTX_set_num_tickets(made, 0)) {
        SSL_CTX_free(made);
        return;
    }
    SSL_CTX_clear_options(made, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
    SSL_CTX_set_psk_client_callback(made, offer_key);
    SSL_CTX_set_psk_server_callback(made, give_key);
    context = made;
}

struct tls *tls_create(int socket, bool client, const uint8_t key[static TLS_KEY_BYTES])
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_context);
    struct tls *tls = allocate(1, sizeof *tls);
    if (!tls)
        return NULL;
    tls->socket = socket;
    memcpy(tls->key, key, sizeof tls->key);
    pthread_mutex_init(&tls->lock, NULL);
    BIO *bio = context && (tls->ssl = SSL_new(context)) ? BIO_new(buffers) : NULL;
    if (!bio) {
        const char *reason = ERR_reason_error_string(ERR_get_error());
        error_set("OpenSSL cannot set up TLS 1.3: %s", reason ? reason : "out of memory");
        tls_free(tls);
        return NULL;
    }
    BIO_set_data(bio, tls);
    BIO_set_init(bio, 1);
    SSL_set_bio(tls->ssl, bio, bio);
    SSL_set_verify(tls->ssl, client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, NULL);
    if (client)
        SSL_set_connect_state(tls->ssl);
    else
        SSL_set_accept_state(tls->ssl);
    return tls;
}

void tls_free(struct tls *tls)
{
    if (!tls)
        return;
    SSL_free(tls->ssl);
    pthread_mutex_destroy(&tls->lock);
    OPENSSL_cleanse(tls->key, sizeof tls->key);
    deallocate(tls);
}

void tls_read_ahead(struct tls *tls)
{
    tls->reads_ahead = true;
}

/* These two return 1 once the buffer is sent or has bytes, 0 if that must wait, or minus an errno. */
static int flush(struct tls *tls)
{
    if (tls->out_sent < tls->out_size) {
        ssize_t count =
            send(tls->socket, tls->out + tls->out_sent, tls->out_size - tls->out_sent, MSG_NOSIGNAL);
        if (count < 0)
            return descriptor_busy() ? 0 : -errno;
        tls->out_sent += count;
    }
    if (tls->out_sent < tls->out_size)
        return 0;
    tls->out_size = tls->out_sent = 0;
    return 1;
}

static int fill(struct tls *tls)
{
    ssize_t count = recv(tls->socket, tls->in,
                         tls->reads_ahead ? sizeof tls->in : smaller(tls->wanted, sizeof tls->in), 0);
    if (count <= 0)
        return count == 0 ? -EPIPE : descriptor_busy() ? 0 : -errno;
    tls->in_start = 0;
    tls->in_end = count;
    tls->wanted = 0;
    return 1;
}

static int refuse(void)
{
    ERR_clear_error();
    return -EBADMSG;
}

/* A flight is far smaller than a new socket's buffer, so it is sent whole or not at all. */
int tls_handshake(struct tls *tls)
{
    while (!SSL_is_init_finished(tls->ssl)) {
        int filled = tls->wanted ? fill(tls) : 1;
        if (filled <= 0)
            return filled;
        bool failed = SSL_do_handshake(tls->ssl) != 1 && !tls->wanted;
        int flushed = flush(tls);
        if (failed)
            return refuse();
        if (flushed <= 0)
            return flushed ? flushed : -ENOBUFS;
    }
    return SSL_session_reused(tls->ssl) ? 1 : refuse();
}

static bool seal_record(struct tls *tls, const void *data, size_t size)
{
    size_t written;
    pthread_mutex_lock(&tls->lock);
    bool ok = (++tls->records % RECORDS_A_KEY || SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) &&
              SSL_write_ex(tls->ssl, data, size, &written);
    pthread_mutex_unlock(&tls->lock);
    return ok;
}

/* Encrypts a batch of the parts' bytes, from `start`. */
static bool seal_batch(struct tls *tls, const struct iovec *parts, int count, size_t start)
{
    while (tls->sealed_data < BATCH_DATA) {
        struct iovec slice[PIPE_MOST_PARTS];
        char joined[RECORD_DATA];
        int used = parts_slice(parts, count, start + tls->sealed_data, RECORD_DATA, slice);
        size_t size = parts_size(slice, used);
        if (used < 1 || size == 0)
            break;
        if (used > 1)
            parts_copy(joined, slice, used);
        if (!seal_record(tls, used > 1 ? joined : slice->iov_base, size))
            return false;
        tls->sealed_data += size;
    }
    return true;
}

ssize_t tls_write(struct tls *tls, const struct iovec *parts, int count)
{
    size_t done = 0;
    for (size_t size = parts_size(parts, count); done < size;) {
        if (tls->sealed_data == 0 && !seal_batch(tls, parts, count, done))
            return refuse();
        int flushed = flush(tls);
        if (flushed < 0)
            return flushed;
        if (flushed == 0)
            break;
        done += tls->sealed_data;
        tls->sealed_data = 0;
    }
    return (ssize_t)done;
}

static bool is_within_record(struct tls *tls)
{
    pthread_mutex_lock(&tls->lock);
    bool within = SSL_has_pending(tls->ssl);
    pthread_mutex_unlock(&tls->lock);
    return within;
}

ssize_t tls_read(struct tls *tls, void *data, size_t size)
{
    for (;;) {
        bool drained = tls->reads_ahead && !tls->has_plaintext && tls->in_start == tls->in_end;
        int filled = tls->wanted || drained ? fill(tls) : 1;
        if (filled <= 0)
            return filled == -EPIPE && is_within_record(tls) ? -EPROTO : filled;
        size_t count;
        pthread_mutex_lock(&tls->lock);
        tls->reading = true;
        bool ok = SSL_read_ex(tls->ssl, data, size, &count);
        tls->reading = false;
        tls->has_plaintext = SSL_pending(tls->ssl) > 0;
        pthread_mutex_unlock(&tls->lock);
        if (ok)
            return (ssize_t)count;
        if (!tls->wanted)
            return refuse();
    }
}
