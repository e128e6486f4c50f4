/* A record is the size of its data, a keyed hash of that and of its own number, the encrypted data, and a
 * tag. Its number is also its nonce, and is never sent. */
#include "comm/cipher.h"

#include <sodium.h>
#include <string.h>

#include "comm/stream.h"

/* A key so covers 4 GiB at most, far below where AES-GCM weakens. */
enum { RECORDS_A_KEY = 1 << 16, NONCE_BYTES = 16 };

static const struct {
    int (*encrypt)(unsigned char *, unsigned long long *, const unsigned char *, unsigned long long,
                   const unsigned char *, unsigned long long, const unsigned char *, const unsigned char *,
                   const unsigned char *);
    int (*decrypt)(unsigned char *, unsigned long long *, unsigned char *, const unsigned char *,
                   unsigned long long, const unsigned char *, unsigned long long, const unsigned char *,
                   const unsigned char *);
    size_t tag_size;
    bool needs_aes;
} KINDS[CIPHER_KINDS] = {
    [CIPHER_CHACHA20_POLY1305] = {crypto_aead_chacha20poly1305_ietf_encrypt,
                                  crypto_aead_chacha20poly1305_ietf_decrypt,
                                  crypto_aead_chacha20poly1305_ietf_ABYTES, false},
    [CIPHER_AES256_GCM] = {crypto_aead_aes256gcm_encrypt, crypto_aead_aes256gcm_decrypt,
                           crypto_aead_aes256gcm_ABYTES, true},
#ifdef crypto_aead_aegis128l_ABYTES
    [CIPHER_AEGIS128L] = {crypto_aead_aegis128l_encrypt, crypto_aead_aegis128l_decrypt,
                          crypto_aead_aegis128l_ABYTES, true},
#endif
};

uint8_t cipher_offer(void)
{
    uint8_t offer = 0;
    for (int kind = 0; kind < CIPHER_KINDS; kind++)
        if (KINDS[kind].encrypt && (!KINDS[kind].needs_aes || crypto_aead_aes256gcm_is_available()))
            offer |= 1 << kind;
    return offer;
}

/* Every libsodium has the slowest. */
enum cipher_kind cipher_choose(uint8_t ours, uint8_t theirs)
{
    enum cipher_kind kind = CIPHER_KINDS - 1;
    while (kind > CIPHER_CHACHA20_POLY1305 && !((ours & theirs) >> kind & 1))
        kind--;
    return kind;
}

static void derive_keys(struct cipher *cipher, const uint8_t *secret)
{
    uint8_t keys[sizeof cipher->key + sizeof cipher->header_key];
    crypto_generichash(keys, sizeof keys, secret, CIPHER_KEY_BYTES, NULL, 0);
    memcpy(cipher->key, keys, sizeof cipher->key);
    memcpy(cipher->header_key, keys + sizeof cipher->key, sizeof cipher->header_key);
    sodium_memzero(keys, sizeof keys);
}

void cipher_start(struct cipher *cipher, enum cipher_kind kind, const uint8_t secret[CIPHER_KEY_BYTES])
{
    *cipher = (struct cipher){.kind = kind};
    derive_keys(cipher, secret);
}

size_t cipher_record_size(const struct cipher *cipher, size_t data_size)
{
    return RECORD_HEADER + data_size + KINDS[cipher->kind].tag_size;
}

static void write_number(const struct cipher *cipher, uint8_t *bytes)
{
    number_encode(bytes, (uint32_t)cipher->records);
    number_encode(bytes + NUMBER_BYTES, (uint32_t)(cipher->records >> 32));
}

static void write_header(const struct cipher *cipher, uint8_t *header, size_t size)
{
    uint8_t info[3 * NUMBER_BYTES];
    number_encode(info, (uint32_t)size);
    write_number(cipher, info + NUMBER_BYTES);
    memcpy(header, info, NUMBER_BYTES);
    crypto_shorthash(header + NUMBER_BYTES, info, sizeof info, cipher->header_key);
}

static void count_record(struct cipher *cipher)
{
    if (++cipher->records % RECORDS_A_KEY == 0)
        derive_keys(cipher, cipher->key);
}

void cipher_seal(struct cipher *cipher, uint8_t *record, const uint8_t *data, size_t size)
{
    uint8_t nonce[NONCE_BYTES] = {0};
    write_number(cipher, nonce);
    write_header(cipher, record, size);
    KINDS[cipher->kind].encrypt(record + RECORD_HEADER, NULL, data, size, NULL, 0, NULL, nonce, cipher->key);
    count_record(cipher);
}

bool cipher_read_header(const struct cipher *cipher, const uint8_t *record, size_t *size)
{
    uint8_t expected[RECORD_HEADER];
    *size = number_decode(record);
    write_header(cipher, expected, *size);
    return sodium_memcmp(expected, record, sizeof expected) == 0 && *size > 0 && *size <= RECORD_MOST_DATA;
}

bool cipher_open(struct cipher *cipher, const uint8_t *record, uint8_t *data, size_t size)
{
    uint8_t nonce[NONCE_BYTES] = {0};
    write_number(cipher, nonce);
    if (KINDS[cipher->kind].decrypt(data, NULL, NULL, record + RECORD_HEADER,
                                    size + KINDS[cipher->kind].tag_size, NULL, 0, nonce, cipher->key) != 0)
        return false;
    count_record(cipher);
    return true;
}
