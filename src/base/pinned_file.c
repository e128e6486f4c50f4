#include "base/pinned_file.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/random.h"
#include "base/system.h"

static atomic_long open_count;

static int open_path(const char *path)
{
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        error_set_system("cannot open %s", path);
    return descriptor;
}

bool pinned_file_open(struct pinned_file *file, const char *path, bool stays_open)
{
    *file = (struct pinned_file){path, .descriptor = open_path(path)};
    if (file->descriptor < 0)
        return false;
    bool ok = fstat(file->descriptor, &file->status) == 0 || system_failure("cannot open %s", path);
    file->is_open = true;
    if (++open_count > sysconf(_SC_OPEN_MAX) / 3 || !ok || !stays_open)
        pinned_file_close(file);
    return ok;
}

void pinned_file_close(struct pinned_file *file)
{
    if (file->is_open) {
        close(file->descriptor);
        open_count--;
    }
    file->is_open = false;
}

static bool is_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* The time of the last change also moves when the file gets or loses a name. */
static bool is_unchanged(const struct pinned_file *file, int descriptor)
{
    const struct stat *then = &file->status;
    struct stat now, named;
    if (fstat(descriptor, &now) != 0 || now.st_ino != then->st_ino || now.st_size != then->st_size ||
        !is_same_time(system_modified_time(&now), system_modified_time(then)))
        return false;
    return is_same_time(system_changed_time(&now), system_changed_time(then)) ||
           now.st_nlink != then->st_nlink || stat(file->path, &named) != 0 || named.st_ino != now.st_ino;
}

bool pinned_file_read(const struct pinned_file *file, uint64_t offset, void *data, size_t size)
{
    int descriptor = file->is_open ? file->descriptor : open_path(file->path);
    if (descriptor < 0)
        return false;
    bool ok = file_read_at(descriptor, file->path, offset, data, size);
    if (!is_unchanged(file, descriptor))
        ok = failure("%s has changed since this job opened it; start the job again to use the new file",
                     file->path);
    if (!file->is_open)
        close(descriptor);
    return ok;
}

uint64_t file_stamp(const struct stat *status)
{
    struct timespec modified = system_modified_time(status), changed = system_changed_time(status);
    uint64_t info[] = {status->st_ino,   status->st_size, modified.tv_sec,
                       modified.tv_nsec, changed.tv_sec,  changed.tv_nsec};
    uint8_t bytes[sizeof info];
    return hash_bytes(0, memcpy(bytes, info, sizeof info), sizeof info);
}
