/* AWQ and GPTQ store a matrix transposed, with its codes packed into 32-bit words:
 *
 *     qweight   AWQ: [columns, rows / 8]    GPTQ: [columns * bits / 32, rows]
 *     qzeros    [groups, rows * bits / 32]
 *     scales    [groups, rows]
 *     g_idx     [columns]: each column's group, which matters only with GPTQ's desc_act
 *
 * A source in these layouts is read as rows of integer codes with zero points. Where g_idx scatters the
 * groups, it is read as F16. */
#pragma once

#include "weights/quant_layout.h"

/* Reading a row touches the whole tensor, so this many batches are read at once. */
enum { PACKED_BATCHES = 16 };

/* Completes a source that has its tensors, as source_find does. */
bool awq_gptq_recognise(struct quant_source *source, const json_t *quantization, size_t columns);

void awq_gptq_locate(const struct quant_source *source, struct extent rows, struct extent columns,
                     struct byte_region regions[static SOURCE_TENSORS]);

/* As source_read, into as many batches as the rows fill. */
bool awq_gptq_read(const struct quant_source *source, struct extent rows, struct extent columns,
                   struct rows *batches);
