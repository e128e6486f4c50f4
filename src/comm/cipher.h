/* Encrypts and authenticates the records that go one way over one connection. A record is good only at its
 * own place in that sequence. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* From the slowest to the fastest. The numbers are part of the wire format. */
enum cipher_kind { CIPHER_NONE, CIPHER_CHACHA20_POLY1305, CIPHER_AES256_GCM, CIPHER_AEGIS128L, CIPHER_KINDS };

enum { CIPHER_KEY_BYTES = 32, RECORD_HEADER = 12, RECORD_MOST_DATA = 64 << 10, RECORD_MOST_TAG = 32 };

struct cipher {
    enum cipher_kind kind;
    uint64_t records; /* so far */
    uint8_t key[CIPHER_KEY_BYTES], header_key[16];
};

struct ciphers {
    struct cipher out, in;
};

/* A bit for each kind that this libsodium has, and runs well on this processor. */
uint8_t cipher_offer(void);
enum cipher_kind cipher_choose(uint8_t ours, uint8_t theirs);

void cipher_start(struct cipher *cipher, enum cipher_kind kind, const uint8_t secret[CIPHER_KEY_BYTES]);

size_t cipher_record_size(const struct cipher *cipher, size_t data_size);

/* In these two, `data` may be the place that follows the record's header. */
void cipher_seal(struct cipher *cipher, uint8_t *record, const uint8_t *data, size_t size);
bool cipher_open(struct cipher *cipher, const uint8_t *record, uint8_t *data, size_t size);

/* The size of the next record's data. A header proves itself, or a false size could keep a reader waiting. */
bool cipher_read_header(const struct cipher *cipher, const uint8_t *record, size_t *size);
