#include "hub/checksum.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

bool checksum_start(struct checksum *checksum, bool large, uint64_t size)
{
    checksum_free(checksum);
    checksum->digest = EVP_MD_CTX_new();
    if (!checksum->digest || !EVP_DigestInit(checksum->digest, large ? EVP_sha256() : EVP_sha1()))
        return failure("out of memory for a hash, or OpenSSL does not offer it");
    char header[32];
    if (!large)
        checksum_add(checksum, header, snprintf(header, sizeof header, "blob %" PRIu64, size) + 1);
    return true;
}

void checksum_add(struct checksum *checksum, const void *data, size_t size)
{
    EVP_DigestUpdate(checksum->digest, data, size);
}

bool checksum_matches(struct checksum *checksum, const char *hash)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    char text[2 * sizeof digest + 1];
    unsigned size;
    return EVP_DigestFinal_ex(checksum->digest, digest, &size) &&
           strcmp(sodium_bin2hex(text, sizeof text, digest, size), hash) == 0;
}

void checksum_free(struct checksum *checksum)
{
    EVP_MD_CTX_free(checksum->digest);
    checksum->digest = NULL;
}

bool is_hash(const char *text, size_t digits)
{
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}
