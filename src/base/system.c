#include "base/system.h"

#include <hwloc.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"

double clock_now(void)
{
    struct timespec time;
    clock_gettime(SYSTEM_CLOCK, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void clock_await(pthread_cond_t *condition, pthread_mutex_t *lock, double deadline)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    long nanoseconds = time.tv_nsec + (long)(fmin(fmax(deadline - clock_now(), 0), 1) * 1e9);
    time = (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(condition, lock, &time);
}

struct hwloc_topology *system_topology(void)
{
    hwloc_topology_t topology;
    bool begun = hwloc_topology_init(&topology) == 0;
    if (begun &&
        hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM |
                                               HWLOC_TOPOLOGY_FLAG_RESTRICT_TO_CPUBINDING) == 0 &&
        hwloc_topology_load(topology) == 0)
        return topology;
    error_set_system("hwloc cannot describe this machine");
    if (begun)
        hwloc_topology_destroy(topology);
    return NULL;
}

/* Version 2 of control groups has "QUOTA PERIOD" in one file, and version 1 a file for each. */
static size_t quota_of_group(const char *root, const char *group)
{
    char quota[64], period[64] = "", *rest;
    if (!system_read_line(quota, sizeof quota, "%s/sys/fs/cgroup%s/cpu.max", root, group) &&
        !(system_read_line(quota, sizeof quota, "%s/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", root, group) &&
          system_read_line(period, sizeof period, "%s/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", root, group)))
        return SIZE_MAX;
    long long time = strtoll(quota, &rest, 10), every = strtoll(*period ? period : rest, NULL, 10);
    return time > 0 && every > 0 ? larger(time / every, 1) : SIZE_MAX;
}

/* Above memory.high a process lives, but crawls. */
static size_t memory_of_group(const char *root, const char *group)
{
    static const char *const files[][2] = {
        {"", "memory.max"}, {"", "memory.high"}, {"/memory", "memory.limit_in_bytes"}};
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        char line[64];
        if (system_read_line(line, sizeof line, "%s/sys/fs/cgroup%s%s/%s", root, files[i][0], group,
                             files[i][1]) &&
            strtoull(line, NULL, 10) > 0)
            least = smaller(least, strtoull(line, NULL, 10));
    }
    return least;
}

/* Whether a line of "NUMBER:CONTROLLERS:/GROUP" is of version 2, which lists none, or lists this one. */
static bool controls(const char *line, const char *controller)
{
    const char *name = line + strcspn(line, ":");
    if (strncmp(name, "::", 2) == 0)
        return true;
    for (size_t size; *name++ && *name != '/'; name += size)
        if ((size = strcspn(name, ",:")) == strlen(controller) && strncmp(name, controller, size) == 0)
            return true;
    return false;
}

/* Among this process's groups, and all above them. */
static size_t tightest_limit(const char *root, const char *controller,
                             size_t limit_of(const char *root, const char *group))
{
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    size_t least = SIZE_MAX;
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        char *group = strchr(line, '/');
        if (!group || !controls(line, controller))
            continue;
        least = smaller(least, limit_of(root, group));
        for (char *slash; (slash = strrchr(group, '/'));) {
            *slash = '\0';
            least = smaller(least, limit_of(root, group));
        }
    }
    if (groups)
        fclose(groups);
    return least;
}

size_t system_quota(const char *root)
{
    return tightest_limit(root, "cpu", quota_of_group);
}

size_t system_memory_quota(const char *root)
{
    return tightest_limit(root, "memory", memory_of_group);
}

size_t system_cores(void)
{
    hwloc_topology_t topology = system_topology();
    if (!topology)
        return 1;
    size_t cores =
        hwloc_get_nbobjs_by_depth(topology, hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE));
    hwloc_topology_destroy(topology);
    return smaller(cores, system_quota(""));
}

size_t system_installed_memory(void)
{
    return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

size_t system_memory(void)
{
    return smaller(system_installed_memory(), system_memory_quota(""));
}

size_t system_address_space(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur : SIZE_MAX;
}

bool system_read_line(char *line, size_t capacity, const char *format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    FILE *file = fopen(path, "re");
    bool ok = (file && fgets(line, (int)capacity, file)) ||
              (file && feof(file) ? failure("%s is empty", path) : system_failure("cannot read %s", path));
    if (file)
        fclose(file);
    if (ok)
        line[strcspn(line, "\n")] = '\0';
    return ok;
}

bool system_start_thread(pthread_t *thread, void *(*body)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int cause = system_create_thread(thread, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return cause == 0 || failure("cannot start a thread: %s", strerror(cause));
}
