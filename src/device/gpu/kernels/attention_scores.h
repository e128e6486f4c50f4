/* The scores of 16 queries against 16 entries of a KV cache, for attention and the indexer. Their operands
 * are F16, or three BF16 terms. The queries come scaled, and transformed as the keys are. */

#define QUERY_WORDS (KEY_CHUNKS * CHUNK / 2) /* for each term */
#define KEYS 16                              /* in a round */

#if TERMS == 1
#define mma_operands mma_f16
#else
#define mma_operands mma_bf16
#endif

/* Eight neighbouring numbers of an entry, as operands. */
struct octet {
    uint pairs[TERMS][4];
};

INLINE void load_octet(DEVICE const uchar *entry, uint index, THREAD struct octet *octet)
{
#if KV_BITS == 16 && TERMS == 1
    load_four(entry + index * 16, octet->pairs[0]);
#else
    uint words[KV_BITS / 4];
#if KV_BITS >= 16
    UNROLL
    for (uint i = 0; i < KV_BITS / 4; i += 4)
        load_four(entry + index * KV_BITS + 4 * i, words + i);
#else
    UNROLL
    for (uint i = 0; i < KV_BITS / 4; i++)
        words[i] = ((DEVICE const uint *)entry)[index * (KV_BITS / 4) + i];
    /* Transforming twice multiplies by the size. */
    float scale =
        bits_float((uint)((DEVICE const ushort *)(entry + ENTRY_CHUNKS * CHUNK_BYTES))[index / 8] << 16) *
        (1.0f / HADAMARD);
#endif
    UNROLL
    for (uint pair = 0; pair < 4; pair++) {
        float x[2];
        UNROLL
        for (uint i = 0; i < 2; i++) {
            uint bit = (2 * pair + i) * KV_BITS, word = words[bit / 32] >> bit % 32;
#if KV_BITS == 32
            x[i] = bits_float(word);
#elif KV_BITS == 16
            x[i] = f16_float(word & 0xffff);
#else
            x[i] = (bits_float(0x4b000000 | (word & ((1 << KV_BITS) - 1))) -
                    (8388608.0f + (1 << (KV_BITS - 1)))) *
                   scale;
#endif
        }
        UNROLL
        for (uint term = 0; term < TERMS; term++)
            octet->pairs[term][pair] = next_operand(x, TERMS == 1);
    }
#endif
}

/* A lane has the queries and the keys g and g + 8. */
struct score_inputs {
    DEVICE const uint *queries[2];
    DEVICE const uchar *entries[2];
};

/* scores[n][i] is for the lane's query i / 2, and the key 8n + 2c + i % 2. */
INLINE void score_keys(THREAD const struct score_inputs *in, uint lane, THREAD float (*scores)[4])
{
#if KEY_DIM * TERMS <= 256
    UNROLL
#endif
    for (uint part = 0; part < 2 * KEY_CHUNKS; part++) {
        uint index = part / 2 * 8 + 2 * fragment_column(lane) + part % 2;
        struct octet queries[2], keys[2];
        UNROLL
        for (uint i = 0; i < 2; i++) {
            load_octet(in->entries[i], index, &keys[i]);
            UNROLL
            for (uint term = 0; term < TERMS; term++)
                load_four(in->queries[i] + term * QUERY_WORDS + 4 * index, queries[i].pairs[term]);
        }
        UNROLL
        for (uint product = 0; product < 2 * TERMS * TERMS; product++) {
            uint pair = product / (TERMS * TERMS) * 2, i = product / TERMS % TERMS, j = product % TERMS;
            uint a[4] = {queries[0].pairs[i][pair], queries[1].pairs[i][pair], queries[0].pairs[i][pair + 1],
                         queries[1].pairs[i][pair + 1]};
            UNROLL
            for (uint n = 0; n < 2; n++)
                if (i + j < TERMS)
                    mma_operands(scores[n], a, keys[n].pairs[j][pair], keys[n].pairs[j][pair + 1], lane);
        }
    }
}
