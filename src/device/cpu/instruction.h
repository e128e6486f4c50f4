/* An operation with its memory, and what it runs on. */
#pragma once

#include "base/pool.h"
#include "device/backend.h"
#include "device/cpu/kernels.h"
#include "device/cpu/matrix.h"

/* Fewer items than this are done sooner than another thread hears of them. */
enum { ITEMS_WORTH_SHARING = 8192 };

struct instruction {
    const yoke_array *array;
    float *out;
    const float *inputs[MOST_INPUTS];
    const struct matrix *matrix;
    enum form form;                  /* in which a matmul takes its input */
    const struct instruction *later; /* the next matmul after its fused operations, or NULL */
    bool prepared;                   /* whether the instructions before it leave that in the shared scratch */
    uint8_t *cache;                  /* its part of the first page, or slot */
    size_t cache_stride;
    const float *written[2]; /* the keys and values that it stores in a KV cache, if any */
    size_t fuseds;           /* how many of the next instructions run with this one */
};

struct cpu_context {
    const struct kernels *kernels;
    struct pool *pool;
    struct watchdog *watchdog;
    size_t threads;
    bool precise;
    size_t cache_bits; /* of keys and values */
    const struct step *step;
    uint8_t *shared; /* scratch for one instruction */
    uint8_t *own;    /* [threads][own_bytes] */
    size_t own_bytes;
};

/* Bytes that an operation needs. The cache is for each page or slot. */
struct needs {
    size_t shared, own, cache;
};

/* What a pool's thread gets. */
struct thread_job {
    const struct cpu_context *machine;
    const struct instruction *instruction;
};

static inline void *own_scratch(const struct cpu_context *machine, size_t thread)
{
    return machine->own + thread * machine->own_bytes;
}

static inline size_t lines_of(const yoke_array *array, size_t rows)
{
    return rows * shape_items(&array->shape) / shape_back(&array->shape, 1);
}

static inline const int32_t *indices_of(const struct instruction *instruction, size_t input)
{
    return (const int32_t *)instruction->inputs[input];
}

/* The chunk of a step that has this number, and its first row. */
static inline const struct seq_chunk *run_at(const struct step *step, size_t index, size_t *row)
{
    *row = 0;
    for (size_t i = 0; i < index; i++)
        *row += step->chunks[i].count;
    return &step->chunks[index];
}

/* These two go to the right one of those below. `next` is the instruction after its fused operations, or
 * NULL. */
struct needs needs_of(const struct cpu_context *machine, const yoke_array *array, size_t rows);
void run_instruction(const struct cpu_context *machine, const struct instruction *instruction,
                     const struct instruction *next);

/* Fused operations run row by row, so that a row stays in the processor's cache and threads meet once. Then
 * each row is prepared for `matmul`, unless that is NULL. */
struct needs rowwise_needs(const yoke_array *array);
void run_rowwise(const struct cpu_context *machine, const struct instruction *instruction,
                 const struct instruction *matmul);

/* Products of one input with several matrices share their preparation, and one wait for the threads. */
bool matmuls_are_fuseds(const struct instruction *first, const struct instruction *next);
enum form matmul_form(const struct cpu_context *machine, const yoke_array *array);
struct needs matmul_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows);
void prepare_matmul(const struct cpu_context *machine, const struct instruction *instruction, size_t first,
                    size_t end); /* those rows */
void run_matmul(const struct cpu_context *machine, const struct instruction *instruction);

/* These three serve OP_KV_WRITE too. Attention may do its work, which spares the threads a barrier. */
struct needs attention_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows);
void run_attention(const struct cpu_context *machine, const struct instruction *instruction);
void move_attention_cache(const struct cpu_context *machine, const struct instruction *instruction,
                          const struct seq_chunk *chunk, uint8_t *records, bool inwards);

struct needs indexer_needs(const struct cpu_context *machine, const yoke_array *array);
void run_indexer(const struct cpu_context *machine, const struct instruction *instruction);

struct needs recurrent_needs(const yoke_array *array);
void run_recurrent(const struct cpu_context *machine, const struct instruction *instruction);
void run_token_shift(const struct cpu_context *machine, const struct instruction *instruction);
void move_recurrent_cache(const struct instruction *instruction, const struct seq_chunk *chunk,
                          uint8_t *records, bool inwards);

/* One of ANY_FIXED. It fails for a bad index. */
bool run_fixed(const struct cpu_context *machine, const struct instruction *instruction);

struct needs matmul_back_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows);
void run_matmul_back(const struct cpu_context *machine, const struct instruction *instruction);

struct needs attention_back_needs(const yoke_array *array, size_t rows);
void run_attention_back(const struct cpu_context *machine, const struct instruction *instruction);

struct needs recurrent_back_needs(const yoke_array *array, size_t rows);
void run_recurrent_back(const struct cpu_context *machine, const struct instruction *instruction);

struct needs accumulate_needs(const yoke_array *array, size_t rows);
void run_accumulate(const struct cpu_context *machine, const struct instruction *instruction);

/* `form` is the one that quantised weights meet. */
struct roofline measure_roofline(const struct cpu_context *machine, const struct region *memory,
                                 enum form form);
