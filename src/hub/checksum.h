/* The hashes that name the hub's files: SHA-256 for large (LFS) files, git's SHA-1 for the rest. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

/* A zeroed one is empty. Free it after a failure too. */
struct checksum {
    struct evp_md_ctx_st *digest;
};

/* `size` is that of the whole file, because git hashes it first. */
bool checksum_start(struct checksum *checksum, bool large, uint64_t size);
void checksum_add(struct checksum *checksum, const void *data, size_t size);

/* Ends the sum, and compares it with `hash`. */
bool checksum_matches(struct checksum *checksum, const char *hash);

void checksum_free(struct checksum *checksum);

/* Whether `text`, which may be NULL, is exactly `digits` lower-case hexadecimal digits. */
bool is_hash(const char *text, size_t digits);
