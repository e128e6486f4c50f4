/* What the host and the kernels both know. It starts every kernel's source, so it includes nothing. */
#ifndef YOKE_KERNEL_ARGUMENTS
#define YOKE_KERNEL_ARGUMENTS

/* Within what both CUDA and Metal allow. */
enum {
    WARP_LANES = 32,
    MOST_BLOCK_THREADS = 1024,
    MOST_SHARED_BYTES = 32 << 10,
    MOST_KERNEL_BUFFERS = 24,
    MOST_KERNEL_ARGUMENTS = 16,
};

/* Matrix instructions take 16 rows and 8 tokens. Kernels go along the other axis in chunks of 64 items. */
enum { TILE_ROWS = 16, TILE_TOKENS = 8, CHUNK = 64 };

/* A step on the device: one of these for each row, then the page tables, and then any embeddings. */
struct step_row {
    int token;
    unsigned position;
    unsigned offset, count; /* its place in its chunk, and the chunk's length */
    unsigned slot, restored, snapshot;
    unsigned tables[2];  /* by cache group: the word of the step that would hold the sequence's first page */
    unsigned source_row; /* of another program's output, that is its input */
    unsigned position_ids[3], lookahead;
    unsigned embedding; /* words from this struct to an image token's embedding; 0 for text */
};

/* A panel holds 16 rows of a matrix. These are offsets in bytes, and its size. weights.c has the layout. */
struct panel_layout {
    unsigned chunks, scales, offsets, factors, bytes;
};

enum { MOST_FUSED_MATRICES = 4, MATMUL_WARPS = 8, PREFILL_WARPS = 4 };

struct matmul_arguments {
    struct panel_layout panel;
    unsigned rows[MOST_FUSED_MATRICES]; /* 0 for a matrix that is not there */
    unsigned columns;
    unsigned segment; /* the chunks that are summed before they are added to the rest */
    unsigned tokens;  /* 0 for experts */
    unsigned stack;   /* of matrices: one for each head, or this rank's experts; 1 for a lone matrix */
    unsigned repeats; /* lines of the output for each of the input */
    unsigned first_expert;
    unsigned order; /* the word at which the sorted lines follow the tiles; 0 if each pick is a tile */
};

/* Some lines that chose one expert, as places in the sorted order. */
struct expert_tile {
    unsigned expert, first, count;
};

enum { MOST_ROUTED_EXPERTS = 4096 };

struct moe_sort_arguments {
    unsigned lines, first_expert, experts, tile_lines, tiles;
};

struct embed_arguments {
    struct panel_layout panel;
    unsigned first_row, rows, columns;
};

enum { ATTENTION_WARPS = 4, SPANS_PER_OCTAVE = 32, SHORTEST_SPAN = 64 };

struct attention_arguments {
    unsigned page_units; /* the distance between pages, in units of 16 bytes */
    unsigned lines;      /* rows times heads */
    unsigned heads, kv_heads, first_kv_head;
    unsigned window;
    unsigned spans; /* for each query in the partial results; 1 where a warp takes all spans */
    unsigned index_count, lists, list_heads, first_head;
};

/* A block of threads scores so many entries at most, and then drops all but the best. */
enum { INDEXER_THREADS = 128, INDEXER_BATCH = 1024 };

struct indexer_arguments {
    unsigned page_units;
    unsigned parts; /* of each list's blocks */
};

struct recurrent_arguments {
    unsigned slot_units; /* the distance between slots, in units of 16 bytes */
    unsigned channels;   /* of a convolution or a pooling, or of each value head */
    unsigned heads, key_heads;
};

/* In device memory. */
struct queue_state {
    unsigned halted;    /* a wait has expired, and later kernels do nothing */
    unsigned nonfinite; /* an enum blame */
    unsigned collectives, nonfinite_count;
};

enum blame { BLAME_NONE, BLAME_THIS_RANK, BLAME_ELSEWHERE };

/* In host memory. What each side writes has a cache line of its own. */
struct queue_flags {
    unsigned requested, passed, expired; /* the number of the latest collective of which that is true */
    unsigned finished;                   /* the latest ticket */
    unsigned nonfinite_count;
    unsigned device_padding[27];
    unsigned answered, aborted;
    unsigned host_padding[30];
    unsigned gate;
};

enum { COPY_THREADS = 256, COPY_BLOCK_WORDS = 4 * COPY_THREADS };

struct copy_arguments {
    unsigned width, to_pitch, from_pitch;
    unsigned by_source_row; /* it reads the rows that the step names */
    unsigned rank_words; /* if not 0, the source has so many for each rank, whose range of a row it fills */
    unsigned blame;      /* for a NaN or an infinity among the words */
    unsigned clears_blame;
};

struct signal_arguments {
    unsigned requests; /* a collective */
    unsigned spins;    /* how often it looks for the answer; 0 if a gate follows */
    unsigned ticket;   /* that is finished, or 0 */
};

enum { SAMPLE_THREADS = 1024, SAMPLE_SCORES = 21 };

/* A buffer of requests starts with these. Offsets are in words from there, and 0 stands for none. */
struct sample_parameters {
    unsigned row, width;
    unsigned forces, draws; /* else it only scores `token` */
    unsigned token, scored, alternatives;
    unsigned mask; /* a bit for each token */
    unsigned edits, edit_count;
    unsigned spared, spared_count;
    unsigned seed[2], top_k, excludes;
    float temperature, top_p, log_min_p, xtc_threshold;
};

/* What biases and penalties do to one token, in this order. */
struct logit_edit {
    unsigned token;
    float bias, repetition, presence, frequency;
};

struct sample_result {
    unsigned nonfinite, no_token, score_count;
    unsigned tokens[SAMPLE_SCORES]; /* the first is the sample */
    float logprobs[SAMPLE_SCORES];
};

#endif
