/* Holds weights and caches, and runs parts of a graph. The graph must outlive it. */
#pragma once

#include "base/vigil.h"
#include "graph/graph.h"
#include "graph/step.h"

struct device_settings {
    size_t threads;
    bool precise;   /* activations stay in F32, and so do keys and values unless `kv_bits` says otherwise */
    size_t kv_bits; /* 16, 8 or 4; 0 for 16 */
    const struct seating *seating; /* as in pool_create_seated */
    struct vigil *vigil;           /* hears of loading and computing, and may call the first off; or NULL */
    const char *name;              /* "auto", "gpu", "gpu:N", "ggml:NAME", or "cpu" and NULL */
    size_t local_rank, local_size; /* a machine's ranks take its GPUs in turn */
};

bool device_check_name(const char *name);

struct device *device_create(const struct device_settings *settings);
void device_free(struct device *device); /* takes NULL too */

/* Devices of one kind need the same memory. Any of ggml's counts as a GPU. */
enum device_kind { DEVICE_CPU, DEVICE_GPU, DEVICE_GPU_WITHOUT_NVFP4, DEVICE_KINDS };

/* All that a footprint depends on, so that one can be had for a device that is elsewhere. */
struct device_traits {
    enum device_kind kind;
    size_t threads, cache_bits;
    bool precise;
};

struct device_facts {
    struct device_traits traits;
    char name[128]; /* such as "cpu, avx2" */
    size_t memory;  /* that this rank may fill; 0 if it is the machine's */
    /* So far */
    size_t added_bytes;  /* by which the weights grew in a GPU's types */
    double weight_error; /* that those added: its root mean square over the weights', in some of their rows */
    size_t synchronisations; /* how often the host waited for a GPU */
    char fallbacks[256];     /* the operations that a GPU left to the CPU, between commas */
    char remark[256];        /* why "auto" passed over a GPU */
};

const struct device_facts *device_facts(const struct device *device);

/* Reads those of the part's matrices that the device does not hold yet. */
bool device_load(struct device *device, const struct part *part);

/* Reads again those whose values are a parameter's. Only the CPU can. */
bool device_refresh(struct device *device);

/* What the device's threads do in a second. */
struct limits {
    double read_bytes;                         /* 0 if the device holds too little to tell */
    double quantized_products, float_products; /* multiply-adds with weights of 8 bits or less, and others */
};

/* Takes a fraction of a second and no memory: it reads the weights that are loaded. A GPU gives zeros. */
struct limits device_measure(const struct device *device);

/* The bytes that a part needs beside its weights. */
struct footprint {
    size_t page[REACHES]; /* for each page */
    size_t slot;          /* for each sequence */
    size_t scratch;
    size_t padding; /* by which the matrices grow in the device's layout */
};

static inline size_t cache_bytes(const struct footprint *footprint, const struct capacity *capacity)
{
    return footprint->page[REACH_ALL] * capacity->pages[REACH_ALL] +
           footprint->page[REACH_WINDOW] * capacity->pages[REACH_WINDOW] + footprint->slot * capacity->slots;
}

bool device_footprint(const struct device_traits *traits, const struct part *part, size_t rows,
                      struct footprint *footprint);

/* Readies a loaded part. Cache pages take memory only once they are used. A program with a `twin`, of the
 * same part, pages and slots, uses that one's cache. The part and the twin must outlive it. */
struct program *program_create(struct device *device, const struct part *part,
                               const struct capacity *capacity, const struct program *twin);
void program_free(struct program *program); /* takes NULL too */

/* [rows, width]. Fill the input before each run: a run may overwrite it. */
float *program_input(struct program *program);
float *program_output(const struct program *program);

/* The step must be within the capacity. A part with no cache needs only its count of rows. */
bool program_start(struct program *program, const struct step *step);

/* Hears of each operation that a program has computed, with times on clock_now. Operations that run as one
 * are reported as the first of them. A GPU reports all between two exchanges as one, without an array. */
typedef void program_observer(void *context, const yoke_array *array, double start, double end);
void program_observe(struct program *program, program_observer *observer, void *context); /* or NULL */

/* An operation's cache is read and written as records, which have one form on every device and in every
 * release:
 *
 *     OP_KV_WRITE    [the run's tokens][shared heads], each a key and then its value, if it has its own
 *     OP_CONVOLVE    [channels], each the latest inputs in F32, oldest first
 *     OP_DELTA_RULE  [value heads], each [key width][value width] in F32
 *
 * This gives the size of one, or 0 for an operation without a cache. */
size_t device_record_bytes(const struct device *device, const yoke_array *array);

/* `array` is one of the part's. Attention needs the run's pages, and the others only its slot. */
bool program_read_cache(struct program *program, const yoke_array *array, const struct run *run,
                        void *records);
bool program_write_cache(struct program *program, const yoke_array *array, const struct run *run,
                         const void *records);

/* What must happen between the ranks, in place, before a program goes on. */
struct exchange {
    float *items; /* [count] to sum, or [ranks][count] to gather */
    size_t count;
    bool gathers;
};

/* Runs up to the next exchange. At the end, that has no items. */
bool program_advance(struct program *program, struct exchange *exchange);
