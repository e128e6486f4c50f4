/* uniqueItems for strings and integers, which no finite set of rules can express. This follows the bytes of
 * an array, and keeps a hash of each item. A copy may try bytes out, and leaves the original as it was. */
#pragma once

#include "text/grammar/states.h"

/* A zeroed one is outside any such array. Release `hashes` with deallocate. */
struct unique_items {
    enum { SET_OUTSIDE, SET_BETWEEN, SET_NUMBER, SET_STRING, SET_ESCAPE, SET_HEX } place;
    uint64_t *hashes;
    size_t first, count, capacity; /* those of the present array are from `first` on */
    uint64_t item;                 /* a string's hash so far, or a number's magnitude */
    bool negative;
    uint32_t code, hex_digits; /* of a \u escape, or of a pair of them */
};

/* Makes room for the items of the longest token. */
bool unique_prepare(struct unique_items *set);

/* Takes a byte that the grammar allows in `row`. Returns false if it makes a duplicate unavoidable. */
bool unique_take(struct unique_items *set, const struct row *row, uint8_t byte);
