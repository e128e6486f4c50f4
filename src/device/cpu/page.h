/* How one shared head's keys and values lie in a page of the cache. */
#pragma once

#include "device/cpu/kernels.h"
#include "graph/step.h"

_Static_assert((int)PAGE_TOKENS == (int)STRIP, "a page's keys are one strip");

/* The keys are a strip whose rows are the page's tokens, and the values are strips whose columns are. */
struct page_layout {
    struct layout layout;
    size_t width, value_width; /* the second is 0 if the values are a part of the keys */
    size_t key_bytes, value_strip_bytes, bytes;
};

struct page_layout page_layout_of(const yoke_array *attention, size_t bits);

void page_store(const struct kernels *kernels, const struct page_layout *layout, const float *key,
                const float *value, uint8_t *page, size_t slot);

/* A token's record is its key and then its value. */
size_t page_record_bytes(const struct page_layout *layout);
void page_move_record(const struct page_layout *layout, uint8_t *page, size_t slot, uint8_t *record,
                      bool into_page);
