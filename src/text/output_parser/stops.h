/* Finds stop strings in a stream of text. */
#pragma once

#include "text/output_parser/tool_format.h"

enum { MOST_STOPS = 64, LONGEST_STOP = 1024 };

/* A zeroed one has no strings. */
struct stops {
    struct stop *items;
    size_t count;
    struct buffer text; /* what has passed and was not taken yet */
    size_t held;        /* the bytes at its end that are a stop string, or may become one */
    const json_t *found;
};

/* `strings` is an array of them, one, or NULL. Empty ones are left out. */
bool stops_set(struct stops *stops, const json_t *strings);
void stops_free(struct stops *stops);

/* Adds `text` to what has passed, up to the end of the first stop string. */
bool stops_pass(struct stops *stops, struct span text);

/* Lets go of what is held: no stop string spans this place. */
void stops_break(struct stops *stops);
