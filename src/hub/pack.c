#include "hub/pack.h"

#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"

enum { BLOCK = 4096, SUM = crypto_shorthash_BYTES, NAME_BYTES = 16, VERIFIED_AT_ONCE = 4 << 20 };

static const char MAGIC[] = "yokepack", SUFFIX[] = ".pack";

struct pack_header {
    char magic[8];
    uint64_t version, count;
};

uint64_t pack_data_start(size_t count)
{
    return sizeof(struct pack_header) + count * sizeof(struct byte_region);
}

bool is_pack_name(const char *name)
{
    const char *dot = strchr(name, '.');
    return dot && strcmp(dot, SUFFIX) == 0;
}

/* The key is the block's number, so that blocks cannot trade places. */
static void sum_block(const char *data, size_t size, uint64_t number, void *sum)
{
    uint8_t key[crypto_shorthash_KEYBYTES] = {0};
    memcpy(key, &number, sizeof number);
    crypto_shorthash(sum, (const uint8_t *)data, size, key);
}

static bool find_mark(const struct pack *pack, char path[PATH_MAX])
{
    return snprintf(path, PATH_MAX, "%s.checked", pack->path) < PATH_MAX ||
           failure("the path %.200s... is too long", path);
}

/* The header and the table, and enough of the data to end with a whole block, if there is enough. */
static bool write_front(struct buffer *front, const struct byte_region *regions, size_t count,
                        const void *data)
{
    struct pack_header header = {.version = PACK_VERSION, .count = count};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    buffer_append(front, &header, sizeof header);
    for (size_t i = 0; i < count; i++) {
        struct byte_region region = regions[i];
        region.shard = region.tag = 0;
        buffer_append(front, &region, sizeof region);
    }
    return buffer_append(front, data,
                         smaller(round_up(front->size, BLOCK) - front->size, regions_size(regions, count)));
}

/* By its content, so that a mark that outlives a pack cannot vouch for other bytes. */
static char *name_pack(const char *folder, const char *sums, size_t size)
{
    uint8_t digest[NAME_BYTES];
    char name[2 * NAME_BYTES + 1];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)sums, size, NULL, 0);
    return format_text("%s/%s%s", folder, sodium_bin2hex(name, sizeof name, digest, sizeof digest), SUFFIX);
}

bool pack_write(struct pack *pack, const char *folder, const struct byte_region *regions, size_t count,
                const void *data)
{
    *pack = (struct pack){.size = pack_data_start(count) + regions_size(regions, count)};
    size_t blocks = divide_up(pack->size, BLOCK);
    struct buffer front = {0};
    char *sums = allocate(blocks, SUM);
    bool ok = sums && write_front(&front, regions, count, data);
    const char *rest = ok ? (const char *)data + (front.size - pack_data_start(count)) : NULL;
    for (size_t i = 0, start = 0; ok && i < blocks; i++, start += BLOCK)
        sum_block(start < front.size ? front.data + start : rest + (start - front.size),
                  smaller(BLOCK, pack->size - start), i, sums + i * SUM);
    struct temp_file temp_file;
    ok = ok && (pack->path = name_pack(folder, sums, blocks * SUM)) && folder_create(folder) &&
         temp_file_open(&temp_file, pack->path) &&
         temp_file_close(&temp_file, temp_file_write(&temp_file, front.data, front.size) &&
                                         temp_file_write(&temp_file, rest, pack->size - front.size) &&
                                         temp_file_write(&temp_file, sums, blocks * SUM));
    buffer_free(&front);
    free(sums);
    return ok;
}

static bool damaged(const struct pack *pack)
{
    pack_delete(pack);
    return failure("%s was damaged on the disk, and is now deleted; run again to fetch it, or `yoke pull` to "
                   "check all slices first",
                   pack->path);
}

static bool read_blocks(const struct pack *pack, size_t first, size_t size, char *memory)
{
    int descriptor = open(pack->path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return system_failure("cannot open %s", pack->path);
    size_t blocks = divide_up(size, BLOCK);
    char *sums = memory + size, sum[SUM];
    bool ok = file_read_at(descriptor, pack->path, first * BLOCK, memory, size) &&
              file_read_at(descriptor, pack->path, pack->size + first * SUM, sums, blocks * SUM);
    close(descriptor);
    for (size_t i = 0; ok && i < blocks; i++) {
        sum_block(memory + i * BLOCK, smaller(BLOCK, size - i * BLOCK), first + i, sum);
        ok = memcmp(sum, sums + i * SUM, SUM) == 0 || damaged(pack);
    }
    return ok;
}

void *pack_read(const struct pack *pack, struct extent extent, const char **data)
{
    if (extent.end > pack->size) {
        damaged(pack);
        return NULL;
    }
    size_t first = extent.first / BLOCK;
    size_t size = smaller(round_up(extent.end, BLOCK), pack->size) - first * BLOCK;
    char *memory = allocate(size + divide_up(size, BLOCK) * SUM, 1);
    if (!memory || !read_blocks(pack, first, size, memory)) {
        free(memory);
        return NULL;
    }
    *data = memory + extent.first % BLOCK;
    return memory;
}

static bool read_into(const struct pack *pack, uint64_t offset, void *target, size_t size)
{
    const char *data;
    void *memory = pack_read(pack, (struct extent){offset, offset + size}, &data);
    if (!memory)
        return false;
    memcpy(target, data, size);
    free(memory);
    return true;
}

bool pack_open(struct pack *pack, const char *folder, const char *name, struct byte_regions *table)
{
    struct stat status;
    char mark[PATH_MAX];
    *pack = (struct pack){.path = format_text("%s/%s", folder, name)};
    if (!pack->path || !find_mark(pack, mark))
        return false;
    if (stat(pack->path, &status) != 0)
        return system_failure("cannot read %s", pack->path);
    uint64_t size = status.st_size;
    pack->size = size - smaller(divide_up(size, BLOCK + SUM) * SUM, size);
    pack->checked = file_exists(mark);
    struct pack_header header;
    if (!read_into(pack, 0, &header, sizeof header))
        return false;
    if (memcmp(header.magic, MAGIC, sizeof header.magic) != 0 || header.version != PACK_VERSION ||
        header.count == 0 || header.count > pack->size / sizeof *table->items)
        return damaged(pack);
    if (!reserve(&table->items, &table->capacity, header.count, sizeof *table->items))
        return false;
    table->count = header.count;
    return read_into(pack, sizeof header, table->items, table->count * sizeof *table->items);
}

bool pack_verify(const struct pack *pack)
{
    for (uint64_t first = 0; first < pack->size; first += VERIFIED_AT_ONCE) {
        const char *data;
        void *memory =
            pack_read(pack, (struct extent){first, smaller(first + VERIFIED_AT_ONCE, pack->size)}, &data);
        if (!memory)
            return false;
        free(memory);
    }
    return true;
}

bool pack_approve(struct pack *pack)
{
    char mark[PATH_MAX];
    if (!find_mark(pack, mark))
        return false;
    int descriptor = open(mark, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return system_failure("cannot create %s", mark);
    close(descriptor);
    return pack->checked = true;
}

void pack_delete(const struct pack *pack)
{
    char mark[PATH_MAX];
    unlink(pack->path);
    if (find_mark(pack, mark))
        unlink(mark);
}
