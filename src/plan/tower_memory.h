/* What a vision tower takes of rank 0's memory. It runs there whole, since a split would gain it little. */
#pragma once

#include "device/device.h"
#include "models/images.h"

/* A plan has room for an image of so many tokens. Larger ones get a part of what the KV cache has to spare.
 */
enum { PLANNED_IMAGE_TOKENS = 1024 };

enum { TOWER_ENCODER, TOWER_PROJECTOR, TOWER_PARTS };

/* Free both after a failure too. */
bool tower_trace(const struct tower *tower, struct subgraph parts[static TOWER_PARTS]);

struct tower_memory {
    size_t weights, padding;
    size_t activations; /* of one image, with the encoder cache */
};

static inline size_t tower_memory_total(const struct tower_memory *memory)
{
    return memory->weights + memory->padding + memory->activations;
}

/* The encoder cache holds the embeddings of two of the largest images. */
static inline size_t encoder_cache_bytes(const struct tower *tower, size_t most_tokens)
{
    return 2 * most_tokens * tower->embedding_width * sizeof(float);
}

/* For images of so many tokens at most. It is zero without a tower. */
bool tower_memory_of(const struct tower *tower, const struct device_traits *traits, size_t most_tokens,
                     struct tower_memory *memory);
