/* A page of the KV cache is [KV heads][PAGE_ENTRIES] entries, one for every STRIDE tokens, on the page of the
 * last. An entry is the key's chunks, then the value's unless they are the key's first, and then for 8 or 4
 * bits a BF16 scale for each chunk. Numbers are those of the CPU's records, with Hadamard's transform over
 * HADAMARD of them if they are quantised.
 *
 * The host defines KEY_DIM, VALUE_DIM, HAS_VALUES, KV_BITS, ENTRY_BYTES, STRIDE, TRANSIENT, CACHE_GROUP and
 * TERMS. */

#define PAGE_ENTRIES ((PAGE_TOKENS + STRIDE - 1) / STRIDE)
#define KEY_CHUNKS ((KEY_DIM + CHUNK - 1) / CHUNK)
#define VALUE_CHUNKS ((VALUE_DIM + CHUNK - 1) / CHUNK)
#define FIRST_VALUE_CHUNK (HAS_VALUES ? KEY_CHUNKS : 0)
#define ENTRY_CHUNKS (KEY_CHUNKS + (HAS_VALUES ? VALUE_CHUNKS : 0))
#define CHUNK_BYTES (CHUNK * KV_BITS / 8)

/* A transient cache holds each token at its row in the step. */
INLINE uint cache_position(DEVICE const struct step_row *rows, uint row)
{
    return TRANSIENT ? row : rows[row].position;
}

INLINE ulong entry_offset(DEVICE const struct step_row *rows, uint table, uint page_units, uint head,
                          uint entry)
{
    uint position = entry * STRIDE + STRIDE - 1;
    uint page =
        TRANSIENT ? position / PAGE_TOKENS : ((DEVICE const uint *)rows)[table + position / PAGE_TOKENS];
    return (ulong)page * page_units * 16 +
           (head * PAGE_ENTRIES + position % PAGE_TOKENS / STRIDE) * ENTRY_BYTES;
}
