/* Results on stdout, and progress on stderr. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json.h"

/* "Fetching FILE: 3 of 9 MB", now and then, and when `done` reaches `total`. Small totals show nothing. Those
 * that are under way at once have a line each. */
void show_transfer(const char *verb, const char *what, uint64_t done, uint64_t total);

/* A hub_progress. */
void show_download(void *context, const char *file, uint64_t done, uint64_t total);

/* Prints one line and takes the reference. Fails for NULL, which is what json_pack gives when it fails. */
bool print_json(json_t *object);

json_t *json_of_tokens(const int32_t *tokens, size_t count);

/* Prints a line on stderr, or drops it rather than wait for a reader that has stopped. */
void log_line(const char *line);
