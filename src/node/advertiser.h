/* Keeps a node advertised, on a thread of its own: the system's daemon may start late, stop or freeze. */
#pragma once

struct advertiser *advertiser_start(const char *name, int port, void (*log)(const char *line));

/* Does not wait for the thread, which frees it. Takes NULL too. */
void advertiser_stop(struct advertiser *self);
