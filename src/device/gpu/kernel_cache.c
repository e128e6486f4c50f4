#include "device/gpu/kernel_cache.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "hub/settings.h"

enum { FORMAT_VERSION = 1, HASH_BYTES = 16, LARGEST_FILE = 256 << 20 };

char *kernel_cache_path(const char *const *texts, const char *extension)
{
    crypto_generichash_state state;
    unsigned char hash[HASH_BYTES];
    char digits[2 * HASH_BYTES + 1];
    crypto_generichash_init(&state, NULL, 0, sizeof hash);
    for (; *texts; texts++)
        crypto_generichash_update(&state, (const unsigned char *)*texts, strlen(*texts) + 1);
    crypto_generichash_final(&state, hash, sizeof hash);
    sodium_bin2hex(digits, sizeof digits, hash, sizeof hash);

    char *root = hub_own_cache();
    char *folder = root ? format_text("%s/kernels-%d", root, FORMAT_VERSION) : NULL;
    char *path = folder && folder_create(folder) ? format_text("%s/%s.%s", folder, digits, extension) : NULL;
    free(folder);
    free(root);
    return path;
}

bool kernel_cache_read_raw(const char *path, struct buffer *bytes)
{
    struct stat status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return system_failure("cannot open %s", path);
    bool ok = (fstat(descriptor, &status) == 0 && status.st_size <= LARGEST_FILE) ||
              failure("cannot read %s", path);
    void *data = ok ? buffer_extend(bytes, (size_t)status.st_size) : NULL;
    ok = data && file_read_at(descriptor, path, 0, data, (size_t)status.st_size);
    close(descriptor);
    return ok;
}

bool kernel_cache_read(const char *path, struct buffer *bytes)
{
    unsigned char checksum[HASH_BYTES];
    bool whole = kernel_cache_read_raw(path, bytes) && bytes->size >= sizeof checksum;
    size_t size = whole ? bytes->size - sizeof checksum : 0;
    if (whole) {
        crypto_generichash(checksum, sizeof checksum, (const unsigned char *)bytes->data, size, NULL, 0);
        whole = memcmp(checksum, bytes->data + size, sizeof checksum) == 0;
    }
    buffer_truncate(bytes, whole ? size : 0);
    return whole;
}

bool kernel_cache_write(const char *path, const void *data, size_t size)
{
    unsigned char checksum[HASH_BYTES];
    struct temp_file temp_file;
    crypto_generichash(checksum, sizeof checksum, data, size, NULL, 0);
    return temp_file_open(&temp_file, path) &&
           temp_file_close(&temp_file, temp_file_write(&temp_file, data, size) &&
                                           temp_file_write(&temp_file, checksum, sizeof checksum));
}
