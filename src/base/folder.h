/* Walking and deleting folders. Other processes may work there at once, so anything may have vanished. */
#pragma once

#include <stdbool.h>

typedef bool entry_visitor(void *context, const char *path, const char *name);

/* Visits the entries that match a shell pattern, until one fails. The folder need not exist. */
bool folder_visit(const char *path, const char *pattern, entry_visitor *visit, void *context);

/* Deletes a file, or a folder and what is in it, and follows no link. It need not exist. */
bool tree_remove(const char *path);

/* The folder that holds a path. Release it with free. */
char *folder_of(const char *path);

/* Creates that folder, with its parents. */
bool parent_create(const char *path);

/* A copy to free. */
char *path_without_end_slashes(const char *path);

/* `path` and `suffix`, with a leading ~ expanded: service and .env files leave that to the program. Release
 * it with free. */
char *path_expand(const char *path, const char *suffix);
