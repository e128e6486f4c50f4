/* Files. Every failure names the path. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/temporary.h"

bool file_exists(const char *path);
bool file_exists_in(const char *folder, const char *name);
bool folder_has(const char *folder, const char *name); /* a file */
bool folder_exists(const char *path);
bool folder_create(const char *path); /* with its parents */

/* Fails, saying how to get the real file, if these first bytes of `path` are a Git LFS pointer. */
bool file_refuse_pointer(const char *path, const void *start, size_t size);

/* These read a whole file of at most `limit` bytes, or stdin for "-", into an empty buffer. The second drops
 * a leading BOM, and turns UTF-16, which Windows tools write, into UTF-8. */
bool file_read_bytes(const char *path, size_t limit, struct buffer *bytes);
bool file_read_text(const char *path, size_t limit, struct buffer *text);

bool file_read_at(int descriptor, const char *path, uint64_t offset, void *data, size_t size);
bool file_write_all(int descriptor, const char *path, const void *data, size_t size);

/* A file that appears under its name whole or not at all. An open one must not be moved. */
struct temp_file {
    struct temporary file;
    char *path;
    struct temp_file *next;
};

/* Fails if the path names anything but an empty file or one that `is_ours`, since a command replaces only
 * what it wrote. `kind` names such a file, as in "a prompt cache". */
bool file_check_replaceable(const char *path, bool (*is_ours)(const char *path), const char *kind);

/* The file keeps the permissions of one that it replaces, unless it is private: only for its owner. */
bool temp_file_open(struct temp_file *temp_file, const char *path);
bool temp_file_open_private(struct temp_file *temp_file, const char *path);
bool temp_file_write(struct temp_file *temp_file, const void *data, size_t size);

/* Publishes the file if `keep`, else removes it. Returns whether it was published. */
bool temp_file_close(struct temp_file *temp_file, bool keep);

/* Removes all that are open, for a process that is about to end. */
void temp_files_abandon(void);

bool file_write(const char *path, const void *data, size_t size); /* through a draft */
