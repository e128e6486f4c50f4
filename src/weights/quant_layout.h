/* How publishers lay a matrix out: plain floats, MLX, ModelOpt, compressed-tensors, FP8, AWQ, GPTQ and GGUF.
 * The tensors' names, types and shapes decide, so per-layer overrides need no reading of the config. */
#pragma once

#include "weights/format.h"
#include "weights/safetensors.h"

/* The tensors of a matrix, or of a stack whose matrices follow each other as rows. */
struct quant_source {
    struct format format;
    const struct tensor *codes, *scales, *offsets, *factors, *groups;
    size_t rows, slab_rows; /* in all, and along the tensors' axis of rows */
    size_t block_rows;      /* that share their scales */
    bool transposed;        /* as in struct weight; set after it was found by the tensor's own shape */
    size_t interleaved;
    size_t lines; /* of a convolution: the runs of its last axis that make a row; else 0 */
    enum { FACTOR_PLAIN, FACTOR_INVERSE, FACTOR_LARGEST } factor_form;
    enum { LAYOUT_ROWS, LAYOUT_AWQ, LAYOUT_GPTQ, LAYOUT_GPTQ_V2 } layout; /* see awq_gptq.h for the others */
    size_t packed_bits;                                                   /* of a code in those */
};

/* Where a row is stored if each head of `width` rows has its halves in turns, as RoPE's pairs. 0 for none. */
static inline size_t interleaved_row(size_t row, size_t width)
{
    return width ? row - row % width + row % (width / 2) * 2 + row % width / (width / 2) : row;
}

/* The tensor with the codes of matrix `name`, or NULL. */
struct tensor *source_codes(const struct tensors *tensors, const char *name);

/* Recognises matrix `name`, whose values have `shape`, and marks its tensors used. `quantization` is the
 * config's quantization_config, or NULL. */
bool source_find(const struct tensors *tensors, const json_t *quantization, const char *name,
                 const struct shape *shape, struct quant_source *source);

/* Reads `rows->count` rows of LAYOUT_ROWS from `first` on. They are as wide as the source, but only these
 * columns of them may be used. */
bool source_read(const struct quant_source *source, size_t first, struct extent columns, struct rows *rows);

/* What it takes to read some rows and columns. Those of tensors that the source lacks are empty. */
enum { SOURCE_CODES, SOURCE_SCALES, SOURCE_OFFSETS, SOURCE_FACTORS, SOURCE_GROUPS, SOURCE_TENSORS };
void source_locate(const struct quant_source *source, struct extent rows, struct extent columns,
                   struct byte_region regions[static SOURCE_TENSORS]);

static inline const struct tensor *source_tensor(const struct quant_source *source, size_t kind)
{
    return (const struct tensor *[]){source->codes, source->scales, source->offsets, source->factors,
                                     source->groups}[kind];
}
