#include "hub/receipts.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/random.h"
#include "base/system.h"
#include "hub/store.h"

/* A partial file is known by its name, and a whole one by what stays when it is renamed. */
static char *receipt_path(const struct repository *repository, const char *path, const struct stat *status)
{
    struct timespec modified = system_modified_time(status);
    uint64_t fields[] = {status->st_ino, status->st_size, modified.tv_sec, modified.tv_nsec};
    uint8_t info[sizeof fields];
    memcpy(info, fields, sizeof info);
    bool partial = fnmatch("*.incomplete", path, 0) == 0;
    uint64_t hash =
        partial ? hash_bytes(status->st_ino, path, strlen(path)) : hash_bytes(0, info, sizeof info);
    char *place = store_place(repository->settings.slices, repository->id);
    char *receipt = place ? format_text("%s/downloaded/%016" PRIx64, place, hash) : NULL;
    free(place);
    return receipt;
}

void receipt_write(const struct repository *repository, const char *path)
{
    struct stat status;
    char *receipt = stat(path, &status) == 0 ? receipt_path(repository, path, &status) : NULL;
    if (receipt && parent_create(receipt))
        file_write(receipt, "", 0);
    free(receipt);
}

static bool remove_if_ours(void *repository, const char *path, const char *name)
{
    (void)name;
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    if (S_ISDIR(status.st_mode)) {
        bool ok = folder_visit(path, "*", remove_if_ours, repository);
        rmdir(path); /* if it is empty */
        return ok;
    }
    if (S_ISLNK(status.st_mode))
        return access(path, F_OK) == 0 || tree_remove(path);
    char *receipt = receipt_path(repository, path, &status);
    bool ok = receipt && (!file_exists(receipt) || tree_remove(path));
    free(receipt);
    return ok;
}

bool receipts_remove_files(const struct repository *repository)
{
    static const char *const contents[] = {"blobs", "snapshots"}, *const indexes[] = {"refs", "trees"};
    char path[PATH_MAX];
    bool emptied = true;
    for (size_t i = 0; i < COUNT_OF(contents); i++) {
        if (!repository_path(repository, path, "%s", contents[i]) ||
            !remove_if_ours((void *)repository, path, NULL))
            return false;
        emptied &= !folder_exists(path);
    }
    for (size_t i = 0; emptied && i < COUNT_OF(indexes); i++)
        if (!repository_path(repository, path, "%s", indexes[i]) || !tree_remove(path))
            return false;
    if (repository_path(repository, path, "%s", ""))
        rmdir(path);
    return true;
}
