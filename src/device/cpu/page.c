#include "device/cpu/page.h"

#include <float.h>
#include <math.h>

struct page_layout page_layout_of(const yoke_array *attention, size_t bits)
{
    struct format format = format_of_floats(bits == 32 ? DTYPE_F32 : DTYPE_F16);
    struct page_layout page = {
        .layout = layout_of(&format),
        .width = shape_back(&attention->inputs[0]->shape, 1),
        .value_width = attention->inputs[2] ? attention->attention.value_width : 0,
    };
    page.key_bytes = strip_bytes(&page.layout, page.width);
    page.value_strip_bytes = page.value_width ? strip_bytes(&page.layout, PAGE_TOKENS) : 0;
    page.bytes = page.key_bytes + divide_up(page.value_width, STRIP) * page.value_strip_bytes;
    return page;
}

/* Writes at most STRIP numbers from item `first` on, `step` items apart. They are made finite, because a
 * page's later owner multiplies what it has not yet overwritten by zero. */
static void store_numbers(const struct kernels *kernels, const struct page_layout *layout, const float *x,
                          size_t count, uint8_t *strip, size_t first, size_t step)
{
    if (layout->layout.format.bits == 32) {
        for (size_t i = 0; i < count; i++)
            ((float *)strip)[first + i * step] = isfinite(x[i]) ? x[i] : FLT_MAX;
        return;
    }
    uint16_t halves[STRIP];
    kernels->narrow(x, count, halves);
    for (size_t i = 0; i < count; i++)
        ((uint16_t *)strip)[first + i * step] = halves[i];
}

void page_store(const struct kernels *kernels, const struct page_layout *layout, const float *key,
                const float *value, uint8_t *page, size_t slot)
{
    for (size_t i = 0; i < layout->width; i += STRIP)
        store_numbers(kernels, layout, key + i, smaller(STRIP, layout->width - i), page, i * STRIP + slot,
                      STRIP);
    for (size_t i = 0; i < layout->value_width; i += STRIP)
        store_numbers(kernels, layout, value + i, smaller(STRIP, layout->value_width - i),
                      page + layout->key_bytes + i / STRIP * layout->value_strip_bytes, slot * STRIP, 1);
}

size_t page_record_bytes(const struct page_layout *layout)
{
    return (layout->width + layout->value_width) * layout->layout.format.bits / 8;
}

void page_move_record(const struct page_layout *layout, uint8_t *page, size_t slot, uint8_t *record,
                      bool into_page)
{
    size_t size = layout->layout.format.bits / 8;
    for (size_t i = 0; i < layout->width; i++, record += size)
        move_bytes(page + (i * STRIP + slot) * size, record, size, into_page);
    page += layout->key_bytes + slot * STRIP * size;
    for (size_t i = 0; i < layout->value_width; i += STRIP, page += layout->value_strip_bytes)
        move_bytes(page, record + i * size, smaller(STRIP, layout->value_width - i) * size, into_page);
}
