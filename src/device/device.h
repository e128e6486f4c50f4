/* Holds weights and caches, and runs parts of a graph. The graph must outlive it. */
#pragma once

#include "base/buffer.h"
#include "base/watchdog.h"
#include "device/sampling.h"
#include "graph/graph.h"
#include "graph/step.h"

struct device_settings {
    size_t threads;
    bool precise;   /* activations stay in F32, and so do keys and values unless `kv_bits` says otherwise */
    size_t kv_bits; /* 16, 8 or 4; 0 for 16 */
    const struct affinity *affinity; /* as in pool_create_pinned */
    struct watchdog *watchdog;       /* hears of loading and computing, and may call the first off; or NULL */
    const char *name;                /* "auto", "gpu", "gpu:N", "emulator", "ggml:NAME", or "cpu" and NULL */
    size_t local_rank, local_size;   /* a machine's ranks take its GPUs in turn */
};

/* Appends a line for each device that this machine has: its word for --device, a tab, and its name. */
bool device_list(struct buffer *lines);

bool device_check_name(const char *name);

struct device *device_create(const struct device_settings *settings);
void device_free(struct device *device); /* takes NULL too */

/* Devices of one kind need the same memory. Any of ggml's counts as a GPU. */
enum device_kind { DEVICE_CPU, DEVICE_GGML, DEVICE_GGML_WITHOUT_NVFP4, DEVICE_NATIVE_GPU, DEVICE_KINDS };

/* What a plan needs to know of a kind of device, beside its footprint. */
struct device_kind_info {
    const char *name;
    bool is_gpu;
    bool asynchronous;        /* it computes while the host goes on, also across collectives */
    bool computes_every_pick; /* also those of the experts that other ranks hold */
    bool takes_images;
};

const struct device_kind_info *device_kind_info(enum device_kind kind);

/* All that a footprint depends on, so that one can be had for a device that is elsewhere. */
struct device_traits {
    enum device_kind kind;
    size_t threads, cache_bits;
    bool precise;
};

struct device_info {
    struct device_traits traits;
    char name[128];          /* such as "cpu, avx2" */
    size_t memory;           /* that this rank may fill; 0 if it is the machine's */
    size_t installed_memory; /* of a Mac, if only Metal's limit keeps this rank from more of it; else 0 */
    /* So far */
    size_t added_bytes;  /* by which the weights grew in a GPU's types */
    double weight_error; /* that those added: its root mean square over the weights', in some of their rows */
    size_t synchronisations; /* how often the host waited for a GPU */
    size_t expired_waits;    /* how often a GPU gave up waiting for a collective, and was started again */
    char fallbacks[256];     /* the operations that a GPU left to the CPU, between commas */
    char remark[512];        /* why a GPU, or our kernels for it, were passed over */
};

const struct device_info *device_info(const struct device *device);

/* Reads those of the part's matrices that the device does not hold yet. */
bool device_load(struct device *device, const struct subgraph *part);

/* Reads again those whose values are a parameter's. Only the CPU can. */
bool device_refresh(struct device *device);

/* What the device's threads do in a second. */
struct roofline {
    double read_bytes;                         /* 0 if the device holds too little to tell */
    double quantized_products, float_products; /* multiply-adds with weights of 8 bits or less, and others */
};

/* Takes a fraction of a second and no memory: it reads the weights that are loaded. ggml gives zeros. */
struct roofline device_measure(struct device *device);

/* The bytes that a part needs beside its weights. */
struct footprint {
    size_t page[CACHE_GROUPS]; /* for each page */
    size_t slot;               /* for each sequence */
    size_t scratch;
    size_t padding; /* by which the matrices grow in the device's layout */
};

static inline size_t cache_bytes(const struct footprint *footprint, const struct capacity *capacity)
{
    return footprint->page[CACHE_GROUP_FULL] * capacity->pages[CACHE_GROUP_FULL] +
           footprint->page[CACHE_GROUP_WINDOW] * capacity->pages[CACHE_GROUP_WINDOW] +
           footprint->slot * capacity->slots;
}

bool device_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                      struct footprint *footprint);

/* What must happen between the ranks of a tensor-parallel group, on memory that the host can see. */
struct collective {
    enum collective_kind {
        COLLECTIVE_ALL_REDUCE,    /* sums [count] floats in place */
        COLLECTIVE_ALL_GATHER,    /* fills [ranks][count] floats, of which this rank's are there */
        COLLECTIVE_GATHER_LOGITS, /* the first rank gets every rank's [rows][count] side by side in `gathered`
                                   */
        COLLECTIVE_BROADCAST,     /* all get the first rank's [count] words */
    } kind;
    float *items;
    size_t count, rows;
    float *gathered; /* [rows][vocabulary] */
    /* If this is set, no other rank takes part: the host turns the ids of so many rows into embeddings. */
    const struct ngram_lookup *lookup;
};

/* The engine's side of them. A device calls these in queue order, from any one thread at a time. */
struct collectives {
    bool (*run)(void *context, const struct collective *collective);
    /* Hears that this rank made a NaN or an infinity out of finite numbers, before another rank sees it. */
    void (*on_nonfinite)(void *context); /* or NULL */
    void *context;
};

struct program_settings {
    struct capacity capacity;
    struct collectives collectives;
    /* For an LM head: the logits of all ranks together, on the rank that samples them. Else 0. */
    size_t vocabulary;
    bool shares_tokens; /* it is one of several ranks, which must agree on pending tokens */
    bool gathers_logits;
};

/* Readies a loaded part, which must outlive it. Cache pages take memory only once they are used. */
struct program *program_create(struct device *device, const struct subgraph *part,
                               const struct program_settings *settings);
void program_free(struct program *program); /* takes NULL too. Work in its queue is given up */

struct submission {
    const struct step *step; /* within the capacity. A part with no cache needs only its count of rows */
    const float *input;      /* [rows][width], or NULL */
    /* Or else the input is these rows of what another program of the device gave last. */
    const struct program *source;
    const uint32_t *source_rows;
    bool downloads; /* the host wants the output */
};

/* A device has one queue, which runs in order. These two add to it, and keep nothing that they are given. An
 * asynchronous device does not wait for the work, unless two of the program's submissions are still queued.
 *
 * The second samples from the logits of the latest submission, each row at most once. It may take only the
 * first few requests, and leaves their number in `count`. Wait for those before sampling again. */
bool program_submit(struct program *program, const struct submission *submission);
bool program_sample(struct program *program, const struct sample_request *requests, size_t *count);

/* Waits until all that the program was given is `done`, but not beyond a time on clock_now. */
bool program_wait(struct program *program, double deadline, bool *done);

/* Fails if the queue has, and never waits. `busy` tells whether work is left in it. */
bool device_poll(struct device *device, bool *busy);

/* After a wait. The first is [rows][width], or for gathered logits [rows][vocabulary]. */
const float *program_output(const struct program *program);
const struct sample *program_samples(const struct program *program);

/* Something that a program has done, with times on clock_now. Operations that run as one are reported as the
 * first of them. ggml reports all between two collectives as one, without an array. */
struct program_event {
    enum { EVENT_OPERATION, EVENT_COLLECTIVE, EVENT_OVERLAPPED_COLLECTIVE } kind;
    const yoke_array *array;
    const char *kernel; /* of a GPU; or NULL */
    double start, end;
};

/* While a program has an observer, its submissions wait for their work. */
typedef void program_observer(void *context, const struct program_event *event);
void program_observe(struct program *program, program_observer *observer, void *context);

/* An operation's cache is read and written as records, which have one form on every device and in every
 * release:
 *
 *     OP_KV_WRITE       [entries that the chunk completes][KV heads], each a key and then its value, if any
 *     OP_CAUSAL_CONV1D  [channels], each the latest inputs in F32, oldest first
 *     OP_TOKEN_POOL     [channels][halves], each the largest logit, the total weight and the sum in F32
 *     OP_DELTA_RULE     [value heads], each [key width][value width] in F32
 *
 * This gives the size of one, or 0 for an operation without a cache. */
size_t device_record_bytes(const struct device *device, const yoke_array *array);

/* `array` is one of the part's. A KV cache needs the chunk's pages, and the others only its slot. Both wait
 * for the queue. */
bool program_read_cache(struct program *program, const yoke_array *array, const struct seq_chunk *chunk,
                        void *records);
bool program_write_cache(struct program *program, const yoke_array *array, const struct seq_chunk *chunk,
                         const void *records);
