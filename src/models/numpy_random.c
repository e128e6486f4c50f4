/* A SeedSequence seeds PCG64, and Lemire's method bounds its output. */
#include "models/numpy_random.h"

__extension__ typedef unsigned __int128 uint128;

enum { POOL_WORDS = 4 };

static uint32_t hash_word(uint32_t word, uint32_t *constant, uint32_t multiplier)
{
    word ^= *constant;
    *constant *= multiplier;
    word *= *constant;
    return word ^ word >> 16;
}

static void seed_sequence(uint32_t seed, uint64_t state[4])
{
    const uint32_t mixing = 0x931e8875, drawing = 0x58f38ded;
    uint32_t pool[POOL_WORDS], constant = 0x43b0d7e5;
    for (size_t i = 0; i < POOL_WORDS; i++)
        pool[i] = hash_word(i ? 0 : seed, &constant, mixing);
    for (size_t from = 0; from < POOL_WORDS; from++)
        for (size_t to = 0; to < POOL_WORDS; to++) {
            if (to == from)
                continue;
            uint32_t mixed = 0xca01f9dd * pool[to] - 0x4973f715 * hash_word(pool[from], &constant, mixing);
            pool[to] = mixed ^ mixed >> 16;
        }
    constant = 0x8b51f9dd;
    for (size_t i = 0; i < 4; i++) {
        state[i] = hash_word(pool[2 * i % POOL_WORDS], &constant, drawing);
        state[i] |= (uint64_t)hash_word(pool[(2 * i + 1) % POOL_WORDS], &constant, drawing) << 32;
    }
}

void numpy_integers(uint32_t seed, uint64_t bound, size_t count, uint64_t *numbers)
{
    const uint128 multiplier = (uint128)0x2360ed051fc65da4 << 64 | 0x4385df649fccf645;
    uint64_t words[4];
    seed_sequence(seed, words);
    uint128 increment = ((uint128)words[2] << 64 | words[3]) << 1 | 1;
    uint128 state = (increment + ((uint128)words[0] << 64 | words[1])) * multiplier + increment;
    for (size_t i = 0; i < count;) {
        state = state * multiplier + increment;
        uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
        unsigned turn = (unsigned)(state >> 122);
        uint128 scaled = (uint128)(folded >> turn | folded << (-turn & 63)) * bound;
        if ((uint64_t)scaled >= -bound % bound)
            numbers[i++] = (uint64_t)(scaled >> 64);
    }
}
