/* The bar that a long prompt shows on a terminal's stderr. */
#pragma once

#include <stddef.h>

/* A progress_listener, which needs no context. The bar comes after a second, and goes when all is done. */
void show_progress(void *context, size_t done, size_t total, double seconds_left);

/* ", 1:05 left", or nothing if the seconds are negative. */
struct time_left {
    char text[48];
};

struct time_left time_left(double seconds_left);

/* Takes away the bar of a prompt that failed or was interrupted. */
void hide_progress(void);
