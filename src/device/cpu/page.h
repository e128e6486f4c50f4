/* How one KV head's keys and values lie in a page of the KV cache.
 *
 * The keys are a panel whose rows are the page's tokens, and the values are panels whose columns are. So both
 * of attention's products are those of a matrix.
 *
 * With 8 or 4 bits, each 64 numbers of a token share a scale. A value's scales follow its panel, and go into
 * the weights. A few numbers of a key are far larger than the rest, so Hadamard's transform first spreads
 * them out. It is orthogonal, so scores stay the same if the queries get it too, and it is its own inverse.
 */
#pragma once

#include "device/cpu/kernels.h"
#include "graph/step.h"

_Static_assert((int)PAGE_TOKENS == (int)PANEL, "a page's keys are one strip");

struct page_layout {
    struct weight_layout keys, values;
    size_t width, value_dim; /* the second is 0 if the values are a part of the keys */
    size_t scrambled;        /* how many numbers one transform takes; 0 for floats */
    size_t key_bytes, value_panel_bytes, bytes;
};

struct page_layout page_layout_of(const yoke_array *cache, size_t bits);

void page_store(const struct kernels *kernels, const struct page_layout *layout, const float *key,
                const float *value, uint8_t *page, size_t slot);

/* The scale of each token in a panel of quantised values. */
void page_value_scales(const struct page_layout *layout, const uint8_t *panel, float scales[PAGE_TOKENS]);

/* A token's record is its key and then its value, in pieces of up to 64 numbers. A quantised piece is its
 * scale in BF16, and its codes from the low bits up. */
size_t page_record_bytes(const struct page_layout *layout);
void page_move_record(const struct page_layout *layout, uint8_t *page, size_t slot, uint8_t *record,
                      bool into_page);

/* Fills a page from up to PAGE_TOKENS records. Any other slots get zeros. */
void page_gather(const struct page_layout *layout, uint8_t *const *records, size_t count, uint8_t *page);

/* Between a record's key, or its value, and plain numbers. */
void page_convert_record(const struct kernels *kernels, const struct page_layout *layout, bool of_value,
                         float *numbers, uint8_t *record, bool into_numbers);
