#include "node/link.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sodium.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/system.h"

enum { PIECE_BYTES = 16 << 10, MESSAGE_DEPTH = 16, LARGEST_CERTIFICATE = 4096 };

static X509 *make_certificate(EVP_PKEY *key)
{
    X509 *certificate = X509_new();
    X509_NAME *name = certificate ? X509_get_subject_name(certificate) : NULL;
    if (name && X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const uint8_t *)"yoke", -1, -1, 0) &&
        X509_set_issuer_name(certificate, name) && ASN1_TIME_set(X509_getm_notBefore(certificate), 0) &&
        ASN1_TIME_set_string(X509_getm_notAfter(certificate), "99991231235959Z") &&
        X509_set_pubkey(certificate, key) && X509_sign(certificate, key, NULL))
        return certificate;
    X509_free(certificate);
    return NULL;
}

/* This replaces the check of a chain. OpenSSL still has the peer prove that it holds the key. A caller learns
 * here that another machine has answered, before it shows its own key. */
static int take_peer(X509_STORE_CTX *store, void *argument)
{
    struct node_link *link = argument;
    EVP_PKEY *key = X509_get0_pubkey(X509_STORE_CTX_get0_cert(store));
    uint8_t bytes[KEY_SIZE];
    char text[KEY_TEXT];
    if (!key || EVP_PKEY_get_id(key) != EVP_PKEY_ED25519 ||
        !EVP_PKEY_get_raw_public_key(key, bytes, &(size_t){sizeof bytes})) {
        link->wrong_peer = true;
        return 0;
    }
    sodium_bin2hex(text, sizeof text, bytes, sizeof bytes);
    if (!*link->peer)
        memcpy(link->peer, text, sizeof text);
    link->wrong_peer = strcmp(link->peer, text) != 0;
    return !link->wrong_peer;
}

static bool configure(SSL_CTX *context, struct node_link *link, const uint8_t *private_key)
{
    EVP_PKEY *key = EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, NULL, private_key, KEY_SIZE);
    X509 *certificate = key ? make_certificate(key) : NULL;
    bool ok = certificate && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
              SSL_CTX_set_num_tickets(context, 0) && SSL_CTX_use_certificate(context, certificate) &&
              SSL_CTX_use_PrivateKey(context, key);
    X509_free(certificate);
    EVP_PKEY_free(key);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_max_cert_list(context, LARGEST_CERTIFICATE);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    SSL_CTX_set_cert_verify_callback(context, take_peer, link);
    return ok;
}

bool node_link_open(struct node_link *link, int socket, const uint8_t private_key[static KEY_SIZE],
                    const char *peer)
{
    *link = (struct node_link){.socket = socket};
    snprintf(link->peer, sizeof link->peer, "%s", peer ? peer : "");
    SSL_CTX *context = SSL_CTX_new(peer ? TLS_client_method() : TLS_server_method());
    bool ok = context && configure(context, link, private_key) && (link->ssl = SSL_new(context)) &&
              SSL_set_fd(link->ssl, socket);
    SSL_CTX_free(context);
    if (!ok) {
        const char *reason = ERR_reason_error_string(ERR_get_error());
        node_link_close(link);
        return failure("OpenSSL cannot set up TLS 1.3: %s", reason ? reason : "out of memory");
    }
    if (peer)
        SSL_set_connect_state(link->ssl);
    else
        SSL_set_accept_state(link->ssl);
    return true;
}

void node_link_close(struct node_link *link)
{
    SSL_free(link->ssl);
    link->ssl = NULL;
    descriptor_close(&link->socket);
}

static enum link_progress judge(struct node_link *link, int result)
{
    int cause = errno, error = result == 1 ? SSL_ERROR_NONE : SSL_get_error(link->ssl, result);
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    link->events = error == SSL_ERROR_WANT_WRITE ? POLLOUT : POLLIN;
    if (error == SSL_ERROR_NONE)
        return PROGRESS_DONE;
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return PROGRESS_WAITS;
    if (link->wrong_peer)
        error_set("another machine answered, or this one has a new key");
    else if (error == SSL_ERROR_SYSCALL && cause)
        error_set("%s", strerror(cause));
    else
        error_set("the connection ended%s%s", reason ? ": " : "", reason ? reason : "");
    return error == SSL_ERROR_ZERO_RETURN ? PROGRESS_CLOSED : PROGRESS_FAILED;
}

enum link_progress node_link_handshake(struct node_link *link)
{
    return judge(link, SSL_do_handshake(link->ssl));
}

enum link_progress node_link_read(struct node_link *link, struct buffer *incoming, size_t most)
{
    char piece[PIECE_BYTES];
    size_t size;
    enum link_progress progress =
        judge(link, SSL_read_ex(link->ssl, piece, smaller(most, sizeof piece), &size));
    return progress == PROGRESS_DONE && !buffer_append(incoming, piece, size) ? PROGRESS_FAILED : progress;
}

enum link_progress node_link_write(struct node_link *link, struct backlog *outgoing)
{
    enum link_progress progress = PROGRESS_DONE;
    while (outgoing->size && progress == PROGRESS_DONE) {
        struct iovec front = backlog_front(outgoing);
        size_t size;
        if ((progress = judge(link, SSL_write_ex(link->ssl, front.iov_base, front.iov_len, &size))) ==
            PROGRESS_DONE)
            backlog_remove(outgoing, size);
    }
    return progress == PROGRESS_CLOSED ? PROGRESS_FAILED : progress;
}

enum link_progress node_link_finish(struct node_link *link)
{
    int result = SSL_shutdown(link->ssl);
    return judge(link, result >= 0 ? 1 : result);
}

/* Returns whether to go on. */
static bool await_progress(const struct node_link *link, enum link_progress progress, double deadline)
{
    if (progress != PROGRESS_WAITS)
        return progress == PROGRESS_DONE;
    descriptors_wait(&(struct pollfd){.fd = link->socket, .events = link->events}, 1, deadline);
    return clock_now() < deadline || failure("it did not answer in time");
}

bool node_link_await_handshake(struct node_link *link, double deadline)
{
    enum link_progress progress;
    while ((progress = node_link_handshake(link)) != PROGRESS_DONE)
        if (!await_progress(link, progress, deadline))
            return false;
    return true;
}

bool node_link_send(struct node_link *link, const json_t *message, double deadline)
{
    struct buffer text = {0};
    struct backlog outgoing = {0};
    uint8_t size[NUMBER_BYTES];
    bool ok = json_append(&text, message);
    number_encode(size, (uint32_t)text.size);
    ok = ok && backlog_add(&outgoing, size, sizeof size, text.data, text.size);
    while (ok && outgoing.size)
        ok = await_progress(link, node_link_write(link, &outgoing), deadline);
    backlog_free(&outgoing);
    buffer_free(&text);
    return ok;
}

static bool read_up_to(struct node_link *link, struct buffer *incoming, size_t size, double deadline)
{
    while (incoming->size < size)
        if (!await_progress(link, node_link_read(link, incoming, size - incoming->size), deadline))
            return false;
    return true;
}

json_t *node_link_receive(struct node_link *link, size_t limit, double deadline)
{
    struct buffer incoming = {0};
    bool ok = read_up_to(link, &incoming, NUMBER_BYTES, deadline);
    size_t size = ok ? number_decode((const uint8_t *)incoming.data) : 0;
    ok = ok && (size <= limit || failure("its message has more than %zu bytes", limit)) &&
         read_up_to(link, &incoming, NUMBER_BYTES + size, deadline);
    json_t *message =
        ok ? json_parse_within("its message", incoming.data + NUMBER_BYTES, size, MESSAGE_DEPTH) : NULL;
    buffer_free(&incoming);
    return message;
}
