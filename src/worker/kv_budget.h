/* Shares out the memory that the ranks have for their caches, among sequences and cached prefixes. */
#pragma once

#include "device/device.h"
#include "worker/cache_spec.h"

/* Of one rank. */
struct kv_memory {
    size_t bytes;
    struct footprint footprint;
};

struct kv_request {
    size_t rows, sequences;
    bool elastic;        /* whether fewer sequences will do */
    size_t prefix_bytes; /* the most that cached prefixes may take on all ranks together; 0 keeps none */
    size_t drafts;       /* recurrent states to go back to after wrong draft tokens, if there is room */
    size_t context;      /* that those must leave room for */
};

struct kv_budget {
    struct capacity capacity;
    size_t sequences;
    size_t context;     /* the longest sequence that fits */
    size_t kept[POOLS]; /* as `most` in struct prefix_cache */
};

/* What every room must hold. */
struct capacity budget_least(const struct kv_request *kv_request, const struct cache_spec *cache_spec,
                             size_t context);

struct kv_budget budget_make(const struct kv_request *kv_request, const struct cache_spec *cache_spec,
                             size_t context, const struct kv_memory *kv_memories, size_t ranks);
