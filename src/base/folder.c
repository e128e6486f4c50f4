#include "base/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"

bool folder_visit(const char *path, const char *pattern, entry_visitor *visit, void *context)
{
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT || errno == ENOTDIR || system_failure("cannot open the folder %s", path);
    bool ok = true;
    for (struct dirent *item; ok && (item = readdir(folder));) {
        const char *name = item->d_name;
        if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0 || fnmatch(pattern, name, 0) != 0)
            continue;
        char *inner = format_text("%s/%s", path, name);
        ok = inner && visit(context, inner, name);
        free(inner);
    }
    closedir(folder);
    return ok;
}

static bool remove_entry(void *context, const char *path, const char *name)
{
    (void)name;
    struct stat status;
    bool folder = lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
    return (!folder || folder_visit(path, "*", remove_entry, context)) &&
           ((folder ? rmdir : unlink)(path) == 0 || errno == ENOENT ||
            system_failure("cannot delete %s", path));
}

bool tree_remove(const char *path)
{
    return remove_entry(NULL, path, NULL);
}

char *folder_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? format_text("%.*s", (int)larger(slash - path, 1), path) : format_text(".");
}

bool parent_create(const char *path)
{
    char *parent = folder_of(path);
    bool ok = parent && folder_create(parent);
    free(parent);
    return ok;
}

char *path_without_end_slashes(const char *path)
{
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    return format_text("%.*s", (int)length, path);
}

char *path_expand(const char *path, const char *suffix)
{
    if (path[0] != '~' || (path[1] && path[1] != '/'))
        return format_text("%s%s", path, suffix);
    const char *home = getenv("HOME");
    struct passwd user, *found = NULL;
    char strings[4096];
    if (!(home && *home) && getpwuid_r(getuid(), &user, strings, sizeof strings, &found) == 0 && found)
        home = found->pw_dir;
    if (home && *home)
        return format_text("%s%s%s", home, path + 1, suffix);
    error_set("cannot find your home folder; set HOME");
    return NULL;
}
