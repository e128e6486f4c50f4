/* The encoder cache: images' embeddings by their digests, kept until newer ones need the room. */
#pragma once

#include "worker/image_encoder.h"

struct encoded_image {
    struct image image; /* without pixels */
    struct image_encoding encoding;
    size_t bytes;
    bool needed; /* the caller marks those that must stay */
    struct encoded_image *next;
};

/* A zeroed one is empty. */
struct encoder_cache {
    struct encoded_image *first; /* the most recently found */
    size_t bytes;
};

/* NULL if it has no entry. One that it has may be unfinished. */
struct encoded_image *encoder_cache_find(struct encoder_cache *cache, const struct image *image);

/* Evicts until `bytes` more are within the limit, or nothing is left. Returns whether that could be done. */
bool encoder_cache_make_room(struct encoder_cache *cache, size_t bytes, size_t limit);

struct encoded_image *encoder_cache_add(struct encoder_cache *cache, const struct image *image, size_t bytes);
void encoder_cache_remove(struct encoder_cache *cache, struct encoded_image *entry);
void encoder_cache_free(struct encoder_cache *cache);
