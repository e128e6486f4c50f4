#include "hub/download.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "hub/receipts.h"

/* In stall timeouts. One who waits must outlast the retries of the one who fetches, and a window of the
 * hub's rate limit. */
enum { LOCK_PATIENCE = 15 };

struct file_transfer {
    struct repository *repository;
    const struct hub_file *file;
    char link[PATH_MAX], blob[PATH_MAX], partial[PATH_MAX];
    int descriptor; /* of the partial file */
    struct checksum checksum;
    bool reported;
};

/* As in huggingface_hub, a file that is there is trusted, so edits to a config stay. Weights must at
 * least have their size. */
static bool is_whole(const char *path, const struct hub_file *file)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) &&
           (!file->large || (uint64_t)status.st_size == file->size);
}

static bool find_link(const struct repository *repository, const struct hub_file *file, char path[PATH_MAX])
{
    return repository_path(repository, path, "snapshots/%s/%s", repository->commit, file->name);
}

bool download_is_done(const struct repository *repository, const struct hub_file *file)
{
    char path[PATH_MAX];
    return find_link(repository, file, path) && is_whole(path, file);
}

/* The largest and newest of the files whose names start with the hash: the blob, our partial file, or
 * one of huggingface_hub's, which have random names. */
struct download_activity {
    uint64_t size;
    time_t changed;
};

static struct download_activity observe(const struct repository *repository, const struct hub_file *file)
{
    struct download_activity seen = {0};
    char path[PATH_MAX];
    DIR *blobs = file->hash && repository_path(repository, path, "blobs") ? opendir(path) : NULL;
    if (!blobs)
        return seen;
    for (struct dirent *item; (item = readdir(blobs));) {
        struct stat status;
        if (text_starts_with(item->d_name, file->hash) &&
            fstatat(dirfd(blobs), item->d_name, &status, 0) == 0) {
            seen.size = larger(seen.size, smaller(status.st_size, file->size));
            seen.changed = status.st_mtime > seen.changed ? status.st_mtime : seen.changed;
        }
    }
    closedir(blobs);
    return seen;
}

uint64_t download_remainder(const struct repository *repository, const struct hub_file *file)
{
    return download_is_done(repository, file) ? 0 : file->size - observe(repository, file).size;
}

static void report(struct file_transfer *transfer, uint64_t done)
{
    const struct repository *repository = transfer->repository;
    transfer->reported = true;
    if (repository->progress && done < transfer->file->size)
        repository->progress(repository->context, transfer->file->name, done, transfer->file->size);
}

/* Where the file system has no locks we go on without: writers of one partial file put the same bytes
 * at the same offsets. */
static bool wait_for_lock(struct file_transfer *transfer, int lock, const char *path)
{
    double patience = LOCK_PATIENCE * transfer->repository->settings.stall_timeout;
    double deadline = clock_now() + patience;
    struct download_activity last = {0};
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
        struct download_activity seen = observe(transfer->repository, transfer->file);
        if (seen.size != last.size || seen.changed != last.changed)
            deadline = clock_now() + patience;
        if (clock_now() > deadline)
            return failure("another process holds %s but has fetched nothing for %g s; end it and try again",
                           path, patience);
        last = seen;
        report(transfer, seen.size);
        poll(NULL, 0, 50);
    }
    return true;
}

/* Takes huggingface_hub's lock on the blob. Closing the descriptor releases it. */
static int take_lock(struct file_transfer *transfer)
{
    const struct repository *repository = transfer->repository;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/.locks/%s/%s.lock", repository->settings.cache, repository->folder,
                 transfer->file->hash) >= PATH_MAX) {
        error_set("the cache's path is too long");
        return -1;
    }
    if (!parent_create(path))
        return -1;
    int lock = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0664);
    if (lock < 0) {
        error_set_system("cannot create %s", path);
        return -1;
    }
    fchmod(lock, 0664); /* past the umask, so that a group can share the cache */
    if (wait_for_lock(transfer, lock, path))
        return lock;
    close(lock);
    return -1;
}

static bool receive(void *context, uint64_t offset, const void *data, size_t size)
{
    struct file_transfer *transfer = context;
    if (!file_write_all(transfer->descriptor, transfer->partial, data, size))
        return failure("%s; make room, or set HF_HUB_CACHE to another disk", error_message());
    checksum_add(&transfer->checksum, data, size);
    report(transfer, offset + size);
    return true;
}

/* Hashes what an earlier run left, and moves the descriptor to its end. */
static bool resume(struct file_transfer *transfer, uint64_t *offset)
{
    off_t end = lseek(transfer->descriptor, 0, SEEK_END);
    if (end < 0)
        return system_failure("cannot read %s", transfer->partial);
    if (!checksum_start(&transfer->checksum, transfer->file->large, transfer->file->size))
        return false;
    for (*offset = 0; *offset < (uint64_t)end;) {
        char piece[1 << 16];
        size_t size = smaller(end - *offset, sizeof piece);
        if (!file_read_at(transfer->descriptor, transfer->partial, *offset, piece, size))
            return false;
        checksum_add(&transfer->checksum, piece, size);
        *offset += size;
        if (*offset % (16 << 20) == 0) {
            futimens(transfer->descriptor, NULL); /* shows those who wait that we are at work */
            report(transfer, *offset);
        }
    }
    return true;
}

static bool fill_partial(struct file_transfer *transfer)
{
    struct repository *repository = transfer->repository;
    char *url = repository_file_url(repository, repository->commit, transfer->file->name);
    struct http_request request = {
        .url = url,
        .timeout = repository->settings.stall_timeout,
        .patience = RETRY_PATIENCE * repository->settings.stall_timeout,
        .size = transfer->file->size,
        .receive = receive,
        .context = transfer,
    };
    report(transfer, 0);
    bool ok = url && resume(transfer, &request.offset) &&
              (request.offset >= request.size || repository_get(repository, &request));
    free(url);
    return ok;
}

static bool publish_blob(const struct file_transfer *transfer)
{
    if (!system_sync(transfer->descriptor) || rename(transfer->partial, transfer->blob) != 0)
        return is_whole(transfer->blob, transfer->file) || system_failure("cannot write %s", transfer->blob);
    receipt_write(transfer->repository, transfer->blob);
    return true;
}

/* A wrong hash earns one more try from the start, because the bytes that we resumed may be at fault. */
static bool fetch_blob(struct file_transfer *transfer)
{
    for (int tries = 0; tries < 2; tries++) {
        transfer->descriptor = open(transfer->partial, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
        if (transfer->descriptor < 0)
            return system_failure("cannot create %s", transfer->partial);
        receipt_write(transfer->repository, transfer->partial);
        bool ok = fill_partial(transfer);
        bool damaged = ok && !checksum_matches(&transfer->checksum, transfer->file->hash);
        checksum_free(&transfer->checksum);
        ok = ok && !damaged && publish_blob(transfer);
        close(transfer->descriptor);
        if (!damaged)
            return ok;
        unlink(transfer->partial);
    }
    return failure("it arrived twice with another hash than %s; a mirror or proxy may be altering it",
                   transfer->file->hash);
}

static bool link_blob(const struct file_transfer *transfer)
{
    struct buffer target = {0};
    for (const char *slash = transfer->file->name; (slash = strchr(slash, '/')); slash++)
        buffer_append_text(&target, "../");
    bool ok = buffer_print(&target, "../../blobs/%s", transfer->file->hash) && parent_create(transfer->link);
    if (ok && !is_whole(transfer->link, transfer->file)) {
        unlink(transfer->link);
        /* exFAT and some shares have no links. There the file itself moves, as in huggingface_hub. */
        if (symlink(target.data, transfer->link) != 0 && errno != EEXIST &&
            rename(transfer->blob, transfer->link) != 0)
            ok = system_failure("cannot create %s", transfer->link);
    }
    buffer_free(&target);
    return ok;
}

static bool download_under_lock(struct file_transfer *transfer)
{
    const struct hub_file *file = transfer->file;
    int lock = take_lock(transfer);
    if (lock < 0)
        return false;
    bool ok = is_whole(transfer->link, file) ||
              ((is_whole(transfer->blob, file) || (parent_create(transfer->blob) && fetch_blob(transfer))) &&
               link_blob(transfer));
    close(lock);
    return ok;
}

bool download_check_hash(const struct repository *repository, const struct hub_file *file)
{
    return is_hash(file->hash, file->large ? SHA256_DIGITS : SHA1_DIGITS) ||
           failure(
               "the hub gives no hash for %s of %s; if the model is gated, accept its terms and set HF_TOKEN",
               file->name, repository->id);
}

bool download(struct repository *repository, const struct hub_file *file)
{
    if (download_is_done(repository, file))
        return true;
    if (!download_check_hash(repository, file))
        return false;
    struct file_transfer transfer = {.repository = repository, .file = file};
    bool ok = find_link(repository, file, transfer.link) &&
              repository_path(repository, transfer.blob, "blobs/%s", file->hash) &&
              repository_path(repository, transfer.partial, "blobs/%s.incomplete", file->hash) &&
              download_under_lock(&transfer);
    if (ok && transfer.reported && repository->progress)
        repository->progress(repository->context, file->name, file->size, file->size);
    return ok || failure_within("cannot download %s of %s", file->name, repository->id);
}
