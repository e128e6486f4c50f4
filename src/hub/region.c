#include "hub/region.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

bool region_fits(const struct byte_region *region, uint64_t file_size)
{
    return extent_size(region->rows) && extent_size(region->bytes) && region->bytes.end <= region->stride &&
           region->start <= file_size && region->rows.end <= (file_size - region->start) / region->stride;
}

struct extent region_hull(const struct byte_region *region)
{
    return (struct extent){region->start + region->rows.first * region->stride + region->bytes.first,
                           region->start + (region->rows.end - 1) * region->stride + region->bytes.end};
}

static struct extent overlap(struct extent a, struct extent b)
{
    return (struct extent){larger(a.first, b.first), smaller(a.end, b.end)};
}

static struct byte_region narrowed(struct byte_region region, struct extent rows, struct extent bytes)
{
    region.rows = overlap(region.rows, rows);
    region.bytes = overlap(region.bytes, bytes);
    return region;
}

size_t region_clip(const struct byte_region *region, struct extent extent,
                   struct byte_region parts[static CLIPPED_PARTS])
{
    if (region_size(region) == 0)
        return 0;
    struct extent hull = region_hull(region);
    if (extent.first <= hull.first && hull.end <= extent.end) {
        parts[0] = *region;
        return 1;
    }
    extent = overlap(extent, hull);
    size_t count = 0;
    while (extent.first < extent.end) {
        uint64_t row = (extent.first - region->start) / region->stride;
        uint64_t byte = (extent.first - region->start) % region->stride, left = extent_size(extent);
        uint64_t rows = byte == 0 ? larger(left / region->stride, 1) : 1;
        uint64_t width = smaller(region->stride - byte, left);
        parts[count] =
            narrowed(*region, (struct extent){row, row + rows}, (struct extent){byte, byte + width});
        count += region_size(&parts[count]) > 0;
        extent.first += rows * width;
    }
    return count;
}

void region_copy(const struct byte_region *region, void *to, size_t to_pitch, const void *from,
                 size_t from_pitch)
{
    for (size_t row = 0; row < extent_size(region->rows); row++)
        memcpy((char *)to + row * to_pitch, (const char *)from + row * from_pitch,
               extent_size(region->bytes));
}

bool regions_add(struct byte_regions *list, const struct byte_region *region)
{
    if (region_size(region) == 0)
        return true;
    if (!reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items))
        return false;
    list->items[list->count++] = *region;
    return true;
}

bool regions_add_clipped(struct byte_regions *list, const struct byte_region *region, struct extent extent)
{
    struct byte_region parts[CLIPPED_PARTS];
    bool ok = true;
    for (size_t i = 0, count = region_clip(region, extent, parts); ok && i < count; i++)
        ok = regions_add(list, &parts[i]);
    return ok;
}

uint64_t regions_size(const struct byte_region *regions, size_t count)
{
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += region_size(&regions[i]);
    return size;
}

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int compare_grids(const struct byte_region *a, const struct byte_region *b)
{
    return a->shard != b->shard   ? compare(a->shard, b->shard)
           : a->start != b->start ? compare(a->start, b->start)
                                  : compare(a->stride, b->stride);
}

static int compare_regions(const void *first, const void *second)
{
    const struct byte_region *a = first, *b = second;
    return compare_grids(a, b)              ? compare_grids(a, b)
           : a->rows.first != b->rows.first ? compare(a->rows.first, b->rows.first)
                                            : compare(a->bytes.first, b->bytes.first);
}

void regions_sort(struct byte_regions *list)
{
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_regions);
}

struct covering {
    const struct byte_regions *list;
    region_visitor *visit;
    void *context;
};

/* A holder takes a rectangle out of `rest`. Only later holders can have what is above, beside and below. */
static bool cover_from(const struct covering *covering, size_t index, struct byte_region rest)
{
    for (; index < covering->list->count && region_size(&rest); index++) {
        const struct byte_region *holder = &covering->list->items[index];
        if (compare_grids(holder, &rest) != 0 || holder->rows.first >= rest.rows.end)
            break;
        struct byte_region part = narrowed(rest, holder->rows, holder->bytes);
        if (region_size(&part) == 0)
            continue;
        struct byte_region around[] = {
            narrowed(rest, (struct extent){0, part.rows.first}, rest.bytes),
            narrowed(rest, part.rows, (struct extent){0, part.bytes.first}),
            narrowed(rest, part.rows, (struct extent){part.bytes.end, rest.stride})};
        if (!covering->visit(covering->context, &part, holder))
            return false;
        for (size_t i = 0; i < COUNT_OF(around); i++)
            if (!cover_from(covering, index + 1, around[i]))
                return false;
        rest.rows.first = part.rows.end;
    }
    return region_size(&rest) == 0 || covering->visit(covering->context, &rest, NULL);
}

bool regions_cover(const struct byte_regions *list, const struct byte_region *wanted, region_visitor *visit,
                   void *context)
{
    size_t first = 0;
    for (size_t end = list->count; first < end;) {
        size_t middle = first + (end - first) / 2;
        if (compare_grids(&list->items[middle], wanted) < 0)
            first = middle + 1;
        else
            end = middle;
    }
    return cover_from(&(struct covering){list, visit, context}, first, *wanted);
}

static bool keep_new(void *context, const struct byte_region *part, const struct byte_region *holder)
{
    struct byte_regions *kept = context;
    struct byte_region *last = kept->count ? &kept->items[kept->count - 1] : NULL;
    if (holder)
        return true;
    if (!last || compare_grids(last, part) != 0 || last->rows.end != part->rows.first ||
        memcmp(&last->bytes, &part->bytes, sizeof part->bytes) != 0)
        return regions_add(kept, part);
    last->rows.end = part->rows.end;
    return true;
}

bool regions_tidy(struct byte_regions *list)
{
    struct byte_regions kept = {0};
    bool ok = true;
    regions_sort(list);
    for (size_t i = 0; ok && i < list->count; i++)
        ok = regions_cover(&(struct byte_regions){list->items, i, 0}, &list->items[i], keep_new, &kept);
    free(list->items);
    *list = kept;
    regions_sort(list);
    return ok;
}
