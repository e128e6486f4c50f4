/* Changes inputs at random. Changed bytes seldom leave JSON whole, so JSON is changed as a tree. */
#pragma once

#include "fuzz/harness.h"

struct mutator {
    json_t *seeds;  /* their texts, by file name */
    json_t *words;  /* the dictionary's, and the keys and short strings of the seeds */
    json_t *values; /* by key, the values that the seeds have under it */
    json_t *keys;   /* of those */
    uint64_t seed, draws;
};

/* Reads the target's seeds, and its dictionary if it has one. */
void mutator_open(struct mutator *mutator, const char *target);
void mutator_close(struct mutator *mutator);

/* Changes one section of `text`. The result depends only on that and the seed. */
void mutate(struct mutator *mutator, uint64_t seed, struct buffer *text);
