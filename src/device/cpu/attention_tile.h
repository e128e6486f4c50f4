/* Queries of one KV head, as they meet its pages one at a time with a running softmax. */
#pragma once

#include "device/cpu/instruction.h"
#include "device/cpu/page.h"
#include "weights/slice.h"

enum { MOST_QUERIES = 48 };

/* What is the same for all of an operation's queries. */
struct geometry {
    const struct kernels *kernels;
    float scale;
    size_t value_dim;
    struct page_layout page;
    enum form form; /* in which queries and weights meet a page */
    bool with_lse;
};

struct attention_tile {
    const struct geometry *geometry;
    size_t count;
    struct range visible[MOST_QUERIES]; /* the keys that each sees, in order */
    const void *lines[MOST_QUERIES];
    uint8_t *scratch; /* of query_bytes for each */
};

/* `cache` is an OP_KV_WRITE. */
struct geometry geometry_of(const struct cpu_context *machine, const yoke_array *cache, float scale);

size_t query_bytes(const struct geometry *geometry);
void queries_add(struct attention_tile *queries, const float *query, struct range visible);

/* `next` is the page to fetch meanwhile. */
void queries_score(const struct attention_tile *queries, const uint8_t *page, const uint8_t *next,
                   float scores[][PAGE_TOKENS]);

/* What queries have made of some pages. */
struct partial_attention {
    size_t count, panels;
    float *sums; /* [panels][count][PANEL] */
    struct running_softmax *softmaxes;
};

size_t partial_attention_bytes(const struct geometry *geometry, size_t count);
struct partial_attention partial_attention_at(const struct geometry *geometry, size_t count, void *memory);
void partial_attention_clear(const struct partial_attention *outcome);

/* The page starts at position `start`. `next` is the one to fetch meanwhile. */
void partial_attention_add_page(const struct partial_attention *outcome, const struct attention_tile *queries,
                                const uint8_t *page, size_t start, const uint8_t *next);

/* A query that saw nothing in one of the two gets just the other's bits. */
void partial_attention_merge(const struct geometry *geometry, const struct partial_attention *outcome,
                             const struct partial_attention *later);

/* `sink` is NULL, or a logit that joins the softmax. */
void partial_attention_write(const struct geometry *geometry, const struct partial_attention *outcome,
                             size_t query, const float *sink, float *out);
