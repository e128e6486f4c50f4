#include "hub/shard.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"

enum { READ_AT_ONCE = 4 << 20 };

static bool holds_table(const struct shard *shard, const struct pack *pack, const struct byte_regions *table)
{
    uint64_t size = pack_data_start(table->count);
    for (size_t i = 0; i < table->count; i++)
        if (!region_fits(&table->items[i], shard->size) ||
            (size += region_size(&table->items[i])) > pack->size)
            return false;
    return size == pack->size;
}

/* Takes over the pack if it succeeds. */
static bool enter(struct shard *shard, const struct pack *pack, const struct byte_region *regions,
                  size_t count)
{
    struct byte_regions *held = &shard->held;
    if (!reserve(&shard->packs, &shard->pack_capacity, shard->pack_count + 1, sizeof *shard->packs) ||
        !reserve(&held->items, &held->capacity, held->count + count, sizeof *held->items) ||
        !reserve(&shard->lodgings, &shard->lodging_capacity, shard->lodging_count + count,
                 sizeof *shard->lodgings))
        return false;
    uint64_t offset = pack_data_start(count);
    for (size_t i = 0; i < count; i++) {
        struct byte_region *region = &held->items[held->count++];
        *region = regions[i];
        region->shard = shard->number;
        region->tag = shard->lodging_count;
        shard->lodgings[shard->lodging_count++] = (struct lodging){shard->pack_count, offset};
        offset += region_size(region);
    }
    shard->packs[shard->pack_count++] = *pack;
    return true;
}

bool shard_pin(struct shard *shard, bool stays_open)
{
    return shard->whole = pinned_file_open(&shard->file, shard->path, stays_open);
}

bool shard_scan(struct shard *shard)
{
    for (; shard->pack_count > 0; shard->pack_count--)
        free(shard->packs[shard->pack_count - 1].path);
    shard->held.count = shard->lodging_count = 0;
    DIR *folder = opendir(shard->folder);
    if (!folder)
        return true;
    temporaries_sweep(shard->folder);
    struct byte_regions table = {0};
    bool ok = true;
    for (struct dirent *item; ok && (item = readdir(folder));) {
        struct pack pack = {0};
        bool usable = is_pack_name(item->d_name) && pack_open(&pack, shard->folder, item->d_name, &table) &&
                      holds_table(shard, &pack, &table);
        if (!usable || !(ok = enter(shard, &pack, table.items, table.count)))
            free(pack.path);
    }
    closedir(folder);
    free(table.items);
    regions_sort(&shard->held);
    return ok;
}

void shard_free(struct shard *shard)
{
    for (size_t i = 0; i < shard->pack_count; i++)
        free(shard->packs[i].path);
    pinned_file_close(&shard->file);
    free(shard->packs);
    free(shard->held.items);
    free(shard->lodgings);
}

static bool write_pack(const struct shard *shard, struct pack *pack, const struct byte_region *regions,
                       size_t count, const void *data, bool checked)
{
    return (pack_write(pack, shard->folder, regions, count, data) && (!checked || pack_approve(pack))) ||
           failure("%s; make room, or set YOKE_CACHE to another disk", error_message());
}

bool shard_write(const struct shard *shard, const struct byte_region *regions, size_t count, const void *data)
{
    struct pack pack;
    bool ok = write_pack(shard, &pack, regions, count, data, true);
    free(pack.path);
    return ok;
}

bool shard_keep(struct shard *shard, const struct byte_region *regions, size_t count, const void *data,
                bool checked)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct pack pack;
    bool ok = write_pack(shard, &pack, regions, count, data, checked);
    pack.wanted = true;
    pthread_mutex_lock(&lock);
    ok = ok && enter(shard, &pack, regions, count);
    regions_sort(&shard->held);
    pthread_mutex_unlock(&lock);
    if (!ok)
        free(pack.path);
    return ok;
}

static struct pack *pack_of(const struct shard *shard, const struct byte_region *holder)
{
    return &shard->packs[shard->lodgings[holder->tag].pack];
}

/* From the first byte to the last of a part, in the pack of the region that holds it. */
static struct extent hull_in_pack(const struct shard *shard, const struct byte_region *part,
                                  const struct byte_region *holder)
{
    return region_hull(&(struct byte_region){
        .start = shard->lodgings[holder->tag].offset,
        .stride = extent_size(holder->bytes),
        .rows = {part->rows.first - holder->rows.first, part->rows.end - holder->rows.first},
        .bytes = {part->bytes.first - holder->bytes.first, part->bytes.end - holder->bytes.first}});
}

struct shard_read {
    const struct shard *shard;
    const struct byte_region *region;
    char *data;
    size_t pitch;
};

static bool read_part(void *context, const struct byte_region *part, const struct byte_region *holder)
{
    const struct shard_read *reading = context;
    const struct shard *shard = reading->shard;
    if (!holder)
        return failure("byte %llu of %s is not on this machine", (unsigned long long)region_hull(part).first,
                       shard->path);
    const char *data;
    void *memory = pack_read(pack_of(shard, holder), hull_in_pack(shard, part, holder), &data);
    if (!memory)
        return false;
    size_t offset = (part->rows.first - reading->region->rows.first) * reading->pitch + part->bytes.first -
                    reading->region->bytes.first;
    region_copy(part, reading->data + offset, reading->pitch, data, extent_size(holder->bytes));
    free(memory);
    return true;
}

/* Rows that lie apart are read with what is between them, a few at a time. */
static bool read_rows(const struct pinned_file *file, const struct byte_region *region, char *data,
                      size_t pitch)
{
    uint64_t at_once = smaller(larger(READ_AT_ONCE / region->stride, 1), extent_size(region->rows));
    char *memory = allocate((at_once - 1) * region->stride + extent_size(region->bytes), 1);
    bool ok = memory;
    for (struct byte_region part = *region; ok && part.rows.first < region->rows.end;
         part.rows.first += at_once) {
        part.rows.end = smaller(part.rows.first + at_once, region->rows.end);
        struct extent hull = region_hull(&part);
        if ((ok = pinned_file_read(file, hull.first, memory, extent_size(hull))))
            region_copy(&part, data + (part.rows.first - region->rows.first) * pitch, pitch, memory,
                        region->stride);
    }
    free(memory);
    return ok;
}

static bool read_whole(const struct shard *shard, const struct byte_region *region, void *data, size_t pitch)
{
    struct extent hull = region_hull(region);
    return pitch == region->stride || extent_size(region->rows) == 1
               ? pinned_file_read(&shard->file, hull.first, data, extent_size(hull))
               : read_rows(&shard->file, region, data, pitch);
}

bool shard_read(const struct shard *shard, const struct byte_region *region, void *data, size_t pitch)
{
    if (shard->whole)
        return region_size(region) == 0 || read_whole(shard, region, data, pitch);
    return regions_cover(&shard->held, region, read_part, &(struct shard_read){shard, region, data, pitch});
}

static bool read_part_ahead(void *context, const struct byte_region *part, const struct byte_region *holder)
{
    const struct shard *shard = context;
    if (holder) {
        struct extent hull = hull_in_pack(shard, part, holder);
        system_read_ahead(pack_of(shard, holder)->path, hull.first, extent_size(hull));
    }
    return true;
}

void shard_read_ahead(const struct shard *shard, const struct byte_region *region)
{
    if (!shard->whole)
        regions_cover(&shard->held, region, read_part_ahead, (void *)shard);
    else if (region_size(region))
        system_read_ahead(shard->path, region_hull(region).first, extent_size(region_hull(region)));
}

struct inquiry {
    const struct shard *shard;
    struct byte_regions *result;
};

static bool note_part(void *context, const struct byte_region *part, const struct byte_region *holder)
{
    const struct inquiry *inquiry = context;
    if (holder)
        pack_of(inquiry->shard, holder)->wanted = true;
    return holder || regions_add(inquiry->result, part);
}

bool shard_find_missing(struct shard *shard, const struct byte_region *region, struct byte_regions *missing)
{
    return shard->whole || regions_cover(&shard->held, region, note_part, &(struct inquiry){shard, missing});
}

static bool add_if_checked(void *context, const struct byte_region *part, const struct byte_region *holder)
{
    const struct inquiry *inquiry = context;
    return !holder || !pack_of(inquiry->shard, holder)->checked || regions_add(inquiry->result, part);
}

bool shard_find_checked(const struct shard *shard, const struct byte_region *region,
                        struct byte_regions *found)
{
    return shard->whole
               ? regions_add(found, region)
               : regions_cover(&shard->held, region, add_if_checked, &(struct inquiry){shard, found});
}

static bool is_unchecked(const struct pack *pack)
{
    return !pack->checked && !pack->dropped;
}

bool shard_in_doubt(const struct shard *shard)
{
    for (size_t i = 0; !shard->whole && i < shard->pack_count; i++)
        if (shard->packs[i].wanted && is_unchecked(&shard->packs[i]))
            return true;
    return false;
}

bool shard_list_unchecked(const struct shard *shard, struct byte_regions *list)
{
    for (size_t i = 0; i < shard->held.count; i++)
        if (is_unchecked(pack_of(shard, &shard->held.items[i])) && !regions_add(list, &shard->held.items[i]))
            return false;
    return true;
}

static void delete_dropped(struct shard *shard)
{
    struct byte_regions *held = &shard->held;
    size_t kept = 0;
    for (size_t i = 0; i < held->count; i++)
        if (!pack_of(shard, &held->items[i])->dropped)
            held->items[kept++] = held->items[i];
    held->count = kept;
    for (size_t i = 0; i < shard->pack_count; i++) {
        struct pack *pack = &shard->packs[i];
        if (pack->dropped && pack->path) {
            pack_delete(pack);
            free(pack->path);
            pack->path = NULL;
        }
    }
}

bool shard_settle(struct shard *shard, bool approved)
{
    for (size_t i = 0; i < shard->pack_count; i++) {
        if (!is_unchecked(&shard->packs[i]))
            continue;
        if (approved && !pack_approve(&shard->packs[i]))
            return false;
        shard->packs[i].dropped = !approved;
    }
    delete_dropped(shard);
    return true;
}

void shard_verify(struct shard *shard)
{
    for (struct pack *pack = shard->packs; pack && pack < shard->packs + shard->pack_count; pack++)
        pack->dropped = pack->dropped || (pack->wanted && !pack_verify(pack));
    delete_dropped(shard);
}

void shard_forget_header(struct shard *shard)
{
    for (size_t i = 0; i < shard->held.count && shard->held.items[i].start == 0; i++) {
        struct pack *pack = pack_of(shard, &shard->held.items[i]);
        pack->dropped = !pack->checked;
    }
    delete_dropped(shard);
}
