#include "engine/encoder_cache.h"

#include <stdlib.h>

static void unlink_entry(struct encoder_cache *cache, const struct encoded_image *entry)
{
    struct encoded_image **link = &cache->first;
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
}

struct encoded_image *encoder_cache_find(struct encoder_cache *cache, const struct image *image)
{
    struct encoded_image *entry = cache->first;
    while (entry && memcmp(entry->image.digest, image->digest, sizeof image->digest) != 0)
        entry = entry->next;
    if (!entry)
        return NULL;
    unlink_entry(cache, entry);
    entry->next = cache->first;
    return cache->first = entry;
}

bool encoder_cache_make_room(struct encoder_cache *cache, size_t bytes, size_t limit)
{
    while (cache->first && cache->bytes + bytes > limit) {
        struct encoded_image *stalest = NULL;
        for (struct encoded_image *entry = cache->first; entry; entry = entry->next)
            stalest = entry->needed ? stalest : entry;
        if (!stalest)
            return false;
        encoder_cache_remove(cache, stalest);
    }
    return true;
}

struct encoded_image *encoder_cache_add(struct encoder_cache *cache, const struct image *image, size_t bytes)
{
    struct encoded_image *entry = allocate(1, sizeof *entry);
    if (!entry)
        return NULL;
    *entry = (struct encoded_image){*image, .bytes = bytes, .next = cache->first};
    entry->image.pixels = NULL;
    cache->bytes += bytes;
    return cache->first = entry;
}

void encoder_cache_remove(struct encoder_cache *cache, struct encoded_image *entry)
{
    unlink_entry(cache, entry);
    cache->bytes -= entry->bytes;
    image_encoding_free(&entry->encoding);
    free(entry);
}

void encoder_cache_free(struct encoder_cache *cache)
{
    while (cache->first)
        encoder_cache_remove(cache, cache->first);
}
