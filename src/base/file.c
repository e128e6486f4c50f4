#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "base/text.h"

bool file_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode);
}

bool folder_has(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return (size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path && file_exists(path);
}

bool folder_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool folder_create(const char *path)
{
    char *parent = format_text("%s/", path);
    bool ok = parent;
    for (char *slash = parent; ok && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(parent, 0777) != 0 && !folder_exists(parent))
            ok = system_failure("cannot create the folder %s", parent);
        *slash = '/';
    }
    free(parent);
    return ok;
}

bool file_refuse_pointer(const char *path, const void *start, size_t size)
{
    static const char mark[] = "version https://git-lfs";
    if (size >= strlen(mark) && memcmp(start, mark, strlen(mark)) == 0)
        return failure("%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                       path);
    return true;
}

static bool too_large(const char *path, size_t limit)
{
    return failure("%s is larger than the limit of %zu bytes", path, limit);
}

static bool read_to_end(int descriptor, const char *path, size_t limit, struct buffer *text)
{
    struct stat status;
    if (fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && (uint64_t)status.st_size > limit)
        return too_large(path, limit);
    for (;;) {
        char piece[1 << 16];
        ssize_t count = read(descriptor, piece, sizeof piece);
        if (count < 0 && errno == EINTR)
            continue;
        if (count < 0)
            return system_failure("cannot read %s", path);
        if ((size_t)count > limit - text->size)
            return too_large(path, limit);
        if (!buffer_append(text, piece, count))
            return false;
        if (count == 0)
            return true;
    }
}

static const char *name_of(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

bool file_read_bytes(const char *path, size_t limit, struct buffer *bytes)
{
    bool standard = strcmp(path, "-") == 0;
    int descriptor = standard ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return system_failure("cannot open %s", path);
    bool ok = read_to_end(descriptor, name_of(path), limit, bytes);
    if (!standard)
        close(descriptor);
    return ok && (standard || file_refuse_pointer(path, bytes->data, bytes->size));
}

bool file_read_text(const char *path, size_t limit, struct buffer *text)
{
    bool ok = file_read_bytes(path, limit, text) && text_decode(name_of(path), text);
    if (!ok)
        buffer_free(text);
    return ok;
}

/* macOS refuses single transfers of 2 GiB. */
enum { LARGEST_TRANSFER = 1 << 30 };

bool file_read_at(int descriptor, const char *path, uint64_t offset, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        size_t wanted = smaller(size - done, LARGEST_TRANSFER);
        ssize_t count = pread(descriptor, (char *)data + done, wanted, (off_t)(offset + done));
        if (count == 0)
            return failure("%s is cut off before byte %llu", path, (unsigned long long)offset + size);
        if (count < 0 && errno != EINTR)
            return system_failure("cannot read %s", path);
        done += count > 0 ? count : 0;
    }
    return true;
}

bool file_write_all(int descriptor, const char *path, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(descriptor, (const char *)data + done, smaller(size - done, LARGEST_TRANSFER));
        if (count < 0 && errno != EINTR)
            return system_failure("cannot write %s", path);
        done += count > 0 ? count : 0;
    }
    return true;
}

static struct temp_file *open_temp_files;
static pthread_mutex_t temp_files_lock = PTHREAD_MUTEX_INITIALIZER;

static void list_temp_file(struct temp_file *temp_file, bool open)
{
    pthread_mutex_lock(&temp_files_lock);
    struct temp_file **link = &open_temp_files;
    while (*link && *link != temp_file)
        link = &(*link)->next;
    *link = open ? temp_file : temp_file->next;
    pthread_mutex_unlock(&temp_files_lock);
}

void temp_files_abandon(void)
{
    pthread_mutex_lock(&temp_files_lock);
    for (const struct temp_file *temp_file = open_temp_files; temp_file; temp_file = temp_file->next)
        unlink(temp_file->file.path);
    pthread_mutex_unlock(&temp_files_lock);
}

bool file_check_replaceable(const char *path, bool (*is_ours)(const char *path), const char *kind)
{
    struct stat status;
    if (stat(path, &status) != 0 || (S_ISREG(status.st_mode) && (status.st_size == 0 || is_ours(path))))
        return true;
    return failure("%s exists and is not %s, so it is left as it is; choose another name, or remove it", path,
                   kind);
}

static bool open_draft(struct temp_file *temp_file, const char *path, unsigned mode)
{
    *temp_file = (struct temp_file){.file.descriptor = -1, .path = format_text("%s", path)};
    if (!temp_file->path || !temporary_file_create(&temp_file->file, path, mode))
        return temp_file_close(temp_file, false);
    list_temp_file(temp_file, true);
    return true;
}

bool temp_file_open(struct temp_file *temp_file, const char *path)
{
    struct stat status;
    bool replaces = stat(path, &status) == 0 && S_ISREG(status.st_mode);
    if (!open_draft(temp_file, path, replaces ? 0600 : 0666))
        return false;
    if (replaces)
        fchmod(temp_file->file.descriptor, status.st_mode & 0777);
    return true;
}

bool temp_file_open_private(struct temp_file *temp_file, const char *path)
{
    return open_draft(temp_file, path, 0600);
}

bool temp_file_write(struct temp_file *temp_file, const void *data, size_t size)
{
    return file_write_all(temp_file->file.descriptor, temp_file->path, data, size);
}

bool temp_file_close(struct temp_file *temp_file, bool keep)
{
    keep = keep &&
           (system_sync(temp_file->file.descriptor) || system_failure("cannot write %s", temp_file->path));
    if (temp_file->file.path) {
        list_temp_file(temp_file, false);
        keep = temporary_close(&temp_file->file, keep ? temp_file->path : NULL);
    }
    free(temp_file->path);
    temp_file->path = NULL;
    return keep;
}

bool file_write(const char *path, const void *data, size_t size)
{
    struct temp_file temp_file;
    return temp_file_open(&temp_file, path) &&
           temp_file_close(&temp_file, temp_file_write(&temp_file, data, size));
}

bool file_exists_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path && file_exists(path);
}
