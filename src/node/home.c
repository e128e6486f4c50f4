#include "node/home.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/system.h"

#define NODE_LOCK "node.lock"

static const double NAP_SECONDS = 0.02, CLAIM_SECONDS = 1, START_SECONDS = 5;

char *home_path(const char *name)
{
    const char *named = getenv(HOME_VARIABLE);
    char *folder = path_expand(named && *named ? named : "~/.yoke", "");
    char *path = folder ? format_text("%s%s%s", folder, *name ? "/" : "", name) : NULL;
    free(folder);
    return path;
}

bool home_create(void)
{
    char *folder = home_path("");
    struct stat status;
    bool ok = folder && folder_create(folder) &&
              (stat(folder, &status) == 0 || system_failure("cannot open %s", folder)) &&
              (status.st_uid == geteuid() || failure("%s belongs to another user", folder)) &&
              (chmod(folder, S_IRWXU) == 0 || system_failure("cannot make %s private", folder));
    free(folder);
    return ok;
}

json_t *home_read(const char *name)
{
    char *folder = home_path("");
    json_t *object = folder ? json_read_object(folder, name, false) : NULL;
    if (json_object_size(object) && json_integer_value(json_member(object, "version")) != HOME_FORMAT) {
        error_set("%s/%s is not of version %d; a later yoke may have written it", folder, name, HOME_FORMAT);
        json_decref(object);
        object = NULL;
    }
    free(folder);
    return object;
}

bool home_write(const char *name, json_t *object)
{
    char *path = home_path(name);
    json_object_set_new(object, "version", json_integer(HOME_FORMAT));
    struct buffer text = {0};
    struct temp_file file;
    bool ok = path && json_append(&text, object) && temp_file_open_private(&file, path) &&
              temp_file_close(&file, temp_file_write(&file, text.data, text.size));
    buffer_free(&text);
    free(path);
    return ok;
}

bool home_remove(const char *name)
{
    char *path = home_path(name);
    bool ok = path && (unlink(path) == 0 || system_failure("cannot remove %s", path));
    free(path);
    return ok;
}

uint64_t home_stamp(const char *name)
{
    char *path = home_path(name);
    struct stat status;
    bool exists = path && stat(path, &status) == 0;
    free(path);
    if (!exists)
        return 0;
    struct timespec time = system_modified_time(&status);
    return random_bits(random_bits(status.st_ino, time.tv_sec), time.tv_nsec) | 1;
}

int home_lock(const char *name, double seconds)
{
    char *path = home_path(name);
    int lock = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR) : -1;
    if (path && lock < 0)
        error_set_system("cannot open %s", path);
    for (double deadline = clock_now() + seconds; lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0;) {
        if (clock_now() < deadline) {
            descriptors_wait(NULL, 0, clock_now() + NAP_SECONDS);
            continue;
        }
        error_set("another process holds %s", path);
        descriptor_close(&lock);
    }
    free(path);
    return lock;
}

int home_claim(void)
{
    int lock = home_create() ? home_lock(NODE_LOCK, CLAIM_SECONDS) : -1;
    if (lock >= 0 && ftruncate(lock, 0) == 0)
        return lock;
    error_add_context("cannot start a node with this " HOME_VARIABLE);
    descriptor_close(&lock);
    return -1;
}

bool home_announce(int claim)
{
    return file_write_all(claim, NODE_LOCK, "\n", 1);
}

static bool is_node_ready(const char *path)
{
    int lock = open(path, O_RDONLY | O_CLOEXEC);
    bool ready = lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) != 0 && read(lock, &(char){0}, 1) == 1;
    descriptor_close(&lock);
    return ready;
}

bool home_await_node(void)
{
    char *path = home_path(NODE_LOCK);
    bool ready = false;
    for (double deadline = clock_now() + START_SECONDS;
         path && !(ready = is_node_ready(path)) && clock_now() < deadline;)
        descriptors_wait(NULL, 0, clock_now() + NAP_SECONDS);
    if (path && !ready)
        error_set("no node runs on this machine; start one with `yoke node --install`");
    free(path);
    return ready;
}
