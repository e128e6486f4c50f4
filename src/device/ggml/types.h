/* The number types in which ggml holds matrices, and how ours become those. None of this needs ggml itself,
 * so any build can plan for a GPU. */
#pragma once

#include "weights/format.h"

enum storage_type {
    TYPE_F32,
    TYPE_F16,
    TYPE_BF16,
    TYPE_Q4_0,
    TYPE_Q4_1,
    TYPE_Q5_0,
    TYPE_Q5_1,
    TYPE_Q8_0,
    TYPE_Q6_K,
    TYPE_MXFP4,
    TYPE_NVFP4,
    TYPES
};

struct type_info {
    const char *name;
    int number;              /* in ggml. GGUF files have it, so it never changes */
    size_t items, bytes;     /* in a block */
    enum storage_type wider; /* for a device that refuses this one */
};

extern const struct type_info TYPE_INFO[TYPES];

/* `refused` has a bit for each type that the device lacks. No device lacks F32. */
enum storage_type type_or_wider(enum storage_type type, unsigned refused);
enum storage_type type_for(const struct format *format, unsigned refused);

/* Rows are padded to whole blocks. */
size_t type_columns(enum storage_type type, size_t columns);
size_t type_row_bytes(enum storage_type type, size_t columns);

/* Whether a row's factor stays outside of its blocks, for the matmul to be multiplied by. */
bool type_leaves_factor(enum storage_type type, const struct format *format);

/* `values` is scratch for the padded columns. */
void type_pack_row(enum storage_type type, const struct rows *rows, size_t row, float *values,
                   uint8_t *packed);

/* `count` is a whole number of blocks. Packing takes the float types, Q4_0 and Q8_0. */
void type_pack(enum storage_type type, const float *values, size_t count, uint8_t *packed);
void type_unpack(enum storage_type type, const uint8_t *packed, size_t count, float *values);

/* Sums of squares: of what packing changed, and of the numbers. */
struct loss {
    double error, size;
};

/* Adds a packed row. `values` is scratch for twice the padded columns. */
void loss_add(struct loss *loss, enum storage_type type, const struct rows *rows, size_t row,
              const uint8_t *packed, float *values);
double loss_ratio(const struct loss *loss); /* of the root mean squares */
