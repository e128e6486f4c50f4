/* How long the rest of a prompt will take. A token costs more the more there are before it, so the mean speed
 * so far would promise far too much. This fits a line to the seconds that a token took, and sums the rest. */
#pragma once

#include <stddef.h>

/* A zeroed ETA knows nothing. */
struct eta {
    size_t steps, done;
    double time;
    /* Sums over the tokens timed, of x, how many came before one, and y, its seconds */
    double tokens, x, y, xx, xy, yy;
};

/* Notes that a step ended at `time`, with `done` tokens in all. */
void eta_note(struct eta *eta, size_t done, double time);

/* The seconds until `total` tokens are done, or -1 if it is too early to say. */
double eta_seconds(const struct eta *eta, size_t total);
