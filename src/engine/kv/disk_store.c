#include "engine/kv/disk_store.h"

#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/descriptor.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "base/system.h"
#include "hub/settings.h"

#define MAGIC "yokekv01"
#define SUFFIX ".kv"
#define INCOMING "incoming" /* a folder for files that are being written, which is swept each time */

enum { MOST_FILES = 1 << 17, SURVEYS_PER_LIMIT = 16, RETRY_SECONDS = 10 };

/* Of the disk, a tenth or this much stays free. */
static const uint64_t MOST_KEPT_FREE = 20ULL << 30;

struct disk_header {
    char magic[8];
    uint64_t size;
    struct page_digest name;
    XXH128_canonical_t checksum;
};

struct disk_file {
    struct page_digest name;
    char path[PATH_MAX];
};

struct disk_listing {
    struct listed_file {
        double time;
        uint64_t size;
        char name[2 * sizeof(struct page_digest) + sizeof SUFFIX];
    } * files;
    size_t count, capacity;
    uint64_t bytes;
};

char *disk_store_folder(void)
{
    char *root = hub_own_cache(), *folder = root ? format_text("%s/prefixes-1", root) : NULL;
    free(root);
    return folder;
}

static struct disk_file name_file(const struct disk_store *store, const struct disk_key *key, bool shared)
{
    enum { SHARED_BYTES = sizeof key->digest + 1 };
    struct disk_file file;
    uint8_t bytes[SHARED_BYTES + sizeof key->user.rounding] = {[sizeof key->digest] = (uint8_t)key->pool};
    char text[2 * sizeof file.name + 1];
    memcpy(bytes, &key->digest, sizeof key->digest);
    memcpy(bytes + SHARED_BYTES, &key->user.rounding, sizeof key->user.rounding);
    crypto_generichash(file.name.bytes, sizeof file.name, bytes, shared ? SHARED_BYTES : sizeof bytes,
                       store->model.bytes, sizeof store->model);
    snprintf(file.path, sizeof file.path, "%s/%s" SUFFIX, store->folder,
             sodium_bin2hex(text, sizeof text, file.name.bytes, sizeof file.name));
    return file;
}

/* Prefers the kind of file that the user writes. */
static bool find_file(const struct disk_store *store, const struct disk_key *key, struct disk_file *file)
{
    *file = name_file(store, key, !key->user.degraded);
    if (file_exists(file->path))
        return true;
    *file = name_file(store, key, key->user.degraded);
    return file_exists(file->path);
}

static struct disk_header header_of(const struct disk_file *file, const struct buffer *records)
{
    struct disk_header header = {.size = records->size, .name = file->name};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    XXH128_canonicalFromHash(&header.checksum, XXH3_128bits(records->data, records->size));
    return header;
}

bool disk_store_has(const struct disk_store *store, const struct disk_key *key)
{
    struct disk_file file;
    return find_file(store, key, &file);
}

void disk_store_remove(const struct disk_store *store, const struct disk_key *key)
{
    struct disk_file shared = name_file(store, key, true), own = name_file(store, key, false);
    unlink(shared.path);
    unlink(own.path);
}

/* A page is of no use without those before it. So each counts as a second older, and goes first. */
void disk_store_touch(const struct disk_store *store, const struct disk_key *key)
{
    struct disk_file file;
    struct timespec used = {.tv_sec = time(NULL) - (time_t)key->index};
    if (find_file(store, key, &file))
        utimensat(AT_FDCWD, file.path, (struct timespec[]){used, used}, 0);
}

bool disk_store_read(const struct disk_store *store, const struct disk_key *key, struct buffer *records)
{
    struct disk_file file;
    struct disk_header stored;
    struct stat status;
    int descriptor = find_file(store, key, &file) ? open(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (descriptor < 0)
        return false;
    bool sound = fstat(descriptor, &status) == 0 &&
                 file_read_at(descriptor, file.path, 0, &stored, sizeof stored) &&
                 stored.size == (uint64_t)status.st_size - sizeof stored;
    buffer_truncate(records, 0);
    bool has_memory = !sound || buffer_extend(records, stored.size);
    if (sound && has_memory) {
        sound = file_read_at(descriptor, file.path, sizeof stored, records->data, records->size);
        struct disk_header expected = header_of(&file, records);
        sound = sound && memcmp(&expected, &stored, sizeof stored) == 0;
    }
    close(descriptor);
    if (!sound)
        unlink(file.path);
    return sound && has_memory;
}

static bool list_file(void *context, const char *path, const char *name)
{
    struct disk_listing *listing = context;
    struct stat status;
    if (strlen(name) != sizeof listing->files->name - 1 || stat(path, &status) != 0)
        return true;
    if (!reserve(&listing->files, &listing->capacity, listing->count + 1, sizeof *listing->files))
        return false;
    struct listed_file *file = &listing->files[listing->count++];
    *file = (struct listed_file){(double)status.st_mtime, .size = status.st_size};
    memcpy(file->name, name, sizeof file->name);
    listing->bytes += file->size;
    return true;
}

static int compare_files(const void *first, const void *second)
{
    const struct listed_file *a = first, *b = second;
    return (a->time < b->time) - (a->time > b->time);
}

/* Removes the least recently used, until so much is left. */
static bool shrink(const char *folder, struct disk_listing *listing, uint64_t bytes, size_t count)
{
    if (listing->count)
        qsort(listing->files, listing->count, sizeof *listing->files, compare_files);
    while (listing->count && (listing->bytes > bytes || listing->count > count)) {
        const struct listed_file *file = &listing->files[--listing->count];
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, file->name);
        if (unlink(path) != 0 && errno != ENOENT)
            return system_failure("cannot remove %s", path);
        listing->bytes -= file->size;
    }
    return true;
}

static bool create_folders(const char *folder)
{
    char incoming[PATH_MAX];
    snprintf(incoming, sizeof incoming, "%s/" INCOMING, folder);
    return parent_create(folder) && (mkdir(folder, S_IRWXU) == 0 || errno == EEXIST) &&
           folder_create(incoming);
}

/* Makes room for a part of the limit at a time, so that other servers' files are soon seen. */
static bool make_room(struct disk_store *store, uint64_t needed)
{
    struct disk_listing listing = {0};
    struct statvfs disk;
    bool ok = create_folders(store->folder) && folder_visit(store->folder, "*" SUFFIX, list_file, &listing) &&
              statvfs(store->folder, &disk) == 0;
    if (ok) {
        uint64_t kept_free = smaller((uint64_t)disk.f_blocks * disk.f_frsize / 10, MOST_KEPT_FREE);
        uint64_t reachable = listing.bytes + (uint64_t)disk.f_bavail * disk.f_frsize;
        uint64_t limit = smaller(store->limit, reachable - smaller(kept_free, reachable));
        uint64_t room = needed > limit ? 0 : larger(needed, limit / SURVEYS_PER_LIMIT);
        store->files_left = MOST_FILES / SURVEYS_PER_LIMIT;
        ok = shrink(store->folder, &listing, limit - room, MOST_FILES - store->files_left) && room > 0;
        store->room = ok ? room : 0;
    }
    free(listing.files);
    return ok;
}

/* Nothing is synced: a file that a crash has torn fails its checksum. */
static bool write_file(const struct disk_store *store, const struct disk_file *file,
                       const struct buffer *records)
{
    char incoming[PATH_MAX];
    struct temporary temporary;
    struct disk_header header = header_of(file, records);
    snprintf(incoming, sizeof incoming, "%s/" INCOMING "/page", store->folder);
    if (!temporary_file_create(&temporary, incoming, S_IRUSR | S_IWUSR))
        return false;
    bool ok = file_write_all(temporary.descriptor, file->path, &header, sizeof header) &&
              file_write_all(temporary.descriptor, file->path, records->data, records->size);
    return temporary_close(&temporary, ok ? file->path : NULL);
}

bool disk_store_write(struct disk_store *store, const struct disk_key *key, const struct buffer *records)
{
    uint64_t size = sizeof(struct disk_header) + records->size;
    if (clock_now() < store->retry_time)
        return false;
    if (!disk_store_has(store, key)) {
        struct disk_file file = name_file(store, key, !key->user.degraded);
        if (!((size <= store->room && store->files_left) || make_room(store, size)) ||
            !write_file(store, &file, records)) {
            store->room = 0;
            store->retry_time = clock_now() + RETRY_SECONDS;
            return false;
        }
        store->room -= size;
        store->files_left--;
    }
    disk_store_touch(store, key);
    return true;
}

bool disk_store_clear(uint64_t *bytes)
{
    struct disk_listing listing = {0};
    char *folder = disk_store_folder(), *incoming = folder ? format_text("%s/" INCOMING, folder) : NULL;
    bool ok = incoming && folder_visit(folder, "*" SUFFIX, list_file, &listing);
    *bytes = listing.bytes;
    ok = ok && shrink(folder, &listing, 0, 0);
    if (ok)
        temporaries_sweep(incoming);
    free(listing.files);
    free(incoming);
    free(folder);
    return ok;
}
