#include "base/temporary.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"

/* NFS shares only the locks of files, so a folder has one inside. */
#define LOCK_FILE "/.yoke-lock"

static const char *lock_of(const char *path, bool is_folder, char lock[static PATH_MAX])
{
    snprintf(lock, PATH_MAX, "%s%s", path, is_folder ? LOCK_FILE : "");
    return lock;
}

static bool remove_if_abandoned(void *context, const char *path, const char *name)
{
    (void)context, (void)name;
    char lock[PATH_MAX];
    int descriptor =
        open(lock_of(path, folder_exists(path), lock), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor >= 0 && flock(descriptor, LOCK_SH | LOCK_NB) == 0)
        tree_remove(path);
    if (descriptor >= 0)
        close(descriptor);
    return true;
}

void temporaries_sweep(const char *folder)
{
    folder_visit(folder, "*.yoke-[0-9]*-[0-9]*.part", remove_if_abandoned, NULL);
}

/* Fails if a sweep came first. A file system without locks lets no sweep delete anything. */
static bool take_lock(int descriptor)
{
    struct stat status;
    return (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
           (fstat(descriptor, &status) != 0 || status.st_nlink > 0);
}

static bool create(struct temporary *self, const char *target, bool is_folder, unsigned mode)
{
    static atomic_uint serial;
    char lock[PATH_MAX], *folder = folder_of(target);
    *self = (struct temporary){.descriptor = -1};
    if (!folder)
        return false;
    temporaries_sweep(folder);
    free(folder);
    while ((self->path = format_text("%s.yoke-%d-%u.part", target, (int)getpid(), serial++))) {
        self->descriptor =
            is_folder && mkdir(self->path, 0777) != 0
                ? -1
                : open(lock_of(self->path, is_folder, lock), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (self->descriptor >= 0 && take_lock(self->descriptor))
            return true;
        bool failed = self->descriptor < 0 && errno != EEXIST;
        if (failed)
            error_set_system("cannot create %s", target);
        if (self->descriptor >= 0)
            close(self->descriptor);
        free(self->path);
        *self = (struct temporary){.descriptor = -1};
        if (failed)
            break;
    }
    return false;
}

bool temporary_file_create(struct temporary *self, const char *target, unsigned mode)
{
    return create(self, target, false, mode);
}

bool temporary_folder_create(struct temporary *self, const char *target)
{
    if (!create(self, target, true, 0666))
        return false;
    if ((self->listing = opendir(self->path)))
        return true;
    error_set_system("cannot open the folder %s", self->path);
    temporary_close(self, NULL);
    return false;
}

/* The lock goes last, since a sweep takes only a folder that has one. */
static void remove_folder(const struct temporary *self)
{
    char lock[PATH_MAX];
    bool emptied = true;
    if (self->listing)
        rewinddir(self->listing);
    for (struct dirent *entry; self->listing && (entry = readdir(self->listing));)
        emptied &= *entry->d_name == '.' || unlinkat(dirfd(self->listing), entry->d_name, 0) == 0;
    if (!emptied || unlink(lock_of(self->path, true, lock)) != 0 || rmdir(self->path) != 0)
        tree_remove(self->path);
}

bool temporary_close(struct temporary *self, const char *target)
{
    char lock[PATH_MAX];
    bool is_folder = folder_exists(self->path);
    bool renamed = target && (rename(self->path, target) == 0 || system_failure("cannot create %s", target));
    close(self->descriptor);
    if (renamed && is_folder)
        unlink(lock_of(target, true, lock));
    else if (!renamed && is_folder)
        remove_folder(self);
    else if (!renamed)
        unlink(self->path);
    if (self->listing)
        closedir(self->listing);
    free(self->path);
    *self = (struct temporary){.descriptor = -1};
    return renamed;
}
