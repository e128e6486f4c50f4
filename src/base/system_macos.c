#include "base/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libproc.h>
#include <limits.h>
#include <mach-o/dyld.h>
#include <malloc/malloc.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread/qos.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/event.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"

/* macOS binds no thread, but gives this class the fast cores first. All our threads have it, or those that
 * carry messages and heartbeats would wait behind the ones that compute. */
#define THREAD_CLASS QOS_CLASS_USER_INTERACTIVE

int system_current_core(void)
{
    return -1;
}

static bool read_setting(const char *name, int *value)
{
    return sysctlbyname(name, value, &(size_t){sizeof *value}, NULL, 0) == 0;
}

bool system_has_extension(enum arm_extension extension)
{
    static const char *const names[] = {[ARM_DOT_PRODUCT] = "hw.optional.arm.FEAT_DotProd",
                                        [ARM_I8MM] = "hw.optional.arm.FEAT_I8MM",
                                        [ARM_BF16] = "hw.optional.arm.FEAT_BF16"};
    int present = 0;
    return read_setting(names[extension], &present) && present;
}

bool system_may_have_gpu(void)
{
    return true;
}

/* Unlike the resident size, the footprint counts compressed pages and the GPU's buffers. */
size_t system_peak_memory(void)
{
    struct rusage_info_v4 usage;
    bool known = proc_pid_rusage(getpid(), RUSAGE_INFO_V4, (rusage_info_t *)&usage) == 0;
    return known ? usage.ri_lifetime_max_phys_footprint : 0;
}

bool system_available_memory(size_t *bytes)
{
    int percent = 0;
    bool known = read_setting("kern.memorystatus_level", &percent);
    *bytes = system_installed_memory() / 100 * percent;
    return known;
}

bool system_may_lock_any_memory(void)
{
    return false;
}

/* Apple's processors have pages of 16 KiB, and no larger ones for programs. */
void system_prefer_large_pages(void *memory, size_t size)
{
    (void)memory;
    (void)size;
}

void system_trim_heap(void)
{
    malloc_zone_pressure_relief(NULL, 0);
}

size_t system_block_size(void *block)
{
    return malloc_size(block);
}

void system_bound_heap(void)
{
}

void system_lower_priority(void)
{
    pthread_set_qos_class_self_np(QOS_CLASS_UTILITY, 0);
}

bool system_size_shared_memory(int descriptor, size_t size)
{
    return ftruncate(descriptor, (off_t)size) == 0;
}

void system_read_ahead(const char *path, uint64_t offset, size_t size)
{
    enum { PIECE = 64 << 20 }; /* the count is an int */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    for (size_t done = 0; done < size; done += PIECE) {
        struct radvisory range = {(off_t)(offset + done), (int)smaller(PIECE, size - done)};
        fcntl(descriptor, F_RDADVISE, &range);
    }
    close(descriptor);
}

/* After fsync the drive may still reorder. Not every file system has barriers. */
bool system_sync(int descriptor)
{
    return fcntl(descriptor, F_BARRIERFSYNC) == 0 || fsync(descriptor) == 0;
}

struct timespec system_modified_time(const struct stat *status)
{
    return status->st_mtimespec;
}

struct timespec system_changed_time(const struct stat *status)
{
    return status->st_ctimespec;
}

/* Leaves the watches alone if it fails. */
static int poll_through_select(struct pollfd *watches, size_t count, int milliseconds)
{
    fd_set readable, writable;
    FD_ZERO(&readable);
    FD_ZERO(&writable);
    for (const struct pollfd *watch = watches; watch < watches + count; watch++) {
        if (watch->fd >= FD_SETSIZE) {
            errno = EINVAL;
            return -1;
        }
        if (watch->fd >= 0 && watch->events & POLLIN)
            FD_SET(watch->fd, &readable);
        if (watch->fd >= 0 && watch->events & POLLOUT)
            FD_SET(watch->fd, &writable);
    }
    struct timeval time = {milliseconds / 1000, milliseconds % 1000 * 1000};
    if (select(FD_SETSIZE, &readable, &writable, NULL, milliseconds < 0 ? NULL : &time) < 0)
        return -1;
    int ready = 0;
    for (struct pollfd *watch = watches; watch < watches + count; watch++) {
        bool in = watch->fd >= 0 && FD_ISSET(watch->fd, &readable);
        bool out = watch->fd >= 0 && FD_ISSET(watch->fd, &writable);
        watch->revents = (short)(watch->events & ((in ? POLLIN : 0) | (out ? POLLOUT : 0)));
        ready += watch->revents != 0;
    }
    return ready;
}

/* poll calls devices such as /dev/tty invalid, and a read that trusted it would block. select knows them. */
int system_poll(struct pollfd *watches, size_t count, int milliseconds)
{
    int ready = poll(watches, (nfds_t)count, milliseconds);
    for (size_t i = 0; ready > 0 && i < count; i++)
        if (watches[i].revents & POLLNVAL) {
            int selected = poll_through_select(watches, count, milliseconds);
            return selected >= 0 || errno == EINTR ? selected : ready;
        }
    return ready;
}

size_t system_netmask_size(const struct sockaddr *mask)
{
    return mask->sa_len;
}

bool system_tcp_set_patience(int socket, int idle, int timeout)
{
    return setsockopt(socket, IPPROTO_TCP, TCP_KEEPALIVE, &idle, sizeof idle) == 0 &&
           setsockopt(socket, IPPROTO_TCP, TCP_RXT_CONNDROPTIME, &timeout, sizeof timeout) == 0;
}

bool system_tcp_is_silent(int socket, double timeout)
{
    (void)socket;
    (void)timeout;
    return false;
}

size_t system_tcp_unacknowledged(int socket)
{
    int bytes = 0;
    getsockopt(socket, SOL_SOCKET, SO_NWRITE, &bytes, &(socklen_t){sizeof bytes});
    return bytes;
}

char *system_program_path(void)
{
    char link[PATH_MAX] = "";
    _NSGetExecutablePath(link, &(uint32_t){sizeof link});
    char *path = realpath(link, NULL);
    if (!path)
        error_set_system("cannot find the running program");
    return path;
}

void system_prepare_program(void)
{
    enum { OPEN_FILES = 4096 }; /* a launcher needs three for each rank, and a rank some for each peer */
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < OPEN_FILES) {
        limit.rlim_cur = smaller(limit.rlim_max, OPEN_FILES);
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    pthread_set_qos_class_self_np(THREAD_CLASS, 0);
}

static bool find_function(void *library, const char *name, void *function)
{
    void *address = library ? dlsym(library, name) : NULL;
    memcpy(function, &address, sizeof address);
    return address;
}

/* The system drops a process's power assertions however that ends. The frameworks are loaded by name, so that
 * building needs no more of Apple's SDK than the C library. */
void system_stay_awake(const char *reason)
{
    enum { UTF8 = 0x08000100, LEVEL_ON = 255 };
    /* The second is for a Mac that ssh has only half woken. */
    static const char *const kinds[] = {"PreventUserIdleSystemSleep", "NetworkClientActive"};
    const void *(*make_string)(const void *allocator, const char *text, uint32_t encoding);
    void (*release)(const void *object);
    int (*make_assertion)(const void *kind, uint32_t level, const void *name, uint32_t *id);
    void *strings = dlopen("/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation", RTLD_LAZY);
    void *power = dlopen("/System/Library/Frameworks/IOKit.framework/IOKit", RTLD_LAZY);
    if (!find_function(strings, "CFStringCreateWithCString", &make_string) ||
        !find_function(strings, "CFRelease", &release) ||
        !find_function(power, "IOPMAssertionCreateWithName", &make_assertion))
        return;
    const void *name = make_string(NULL, reason, UTF8);
    for (size_t i = 0; name && i < COUNT_OF(kinds); i++) {
        const void *kind = make_string(NULL, kinds[i], UTF8);
        if (kind) {
            make_assertion(kind, LEVEL_ON, name, &(uint32_t){0});
            release(kind);
        }
    }
    if (name)
        release(name);
}

static void close_all_descriptors(void)
{
    struct proc_fdinfo held[64];
    for (int size; (size = proc_pidinfo(getpid(), PROC_PIDLISTFDS, 0, held, sizeof held)) > 0;) {
        bool closed = false;
        for (size_t i = 0; i < size / sizeof *held; i++)
            closed |= close(held[i].proc_fd) == 0;
        if (!closed)
            return;
    }
}

static bool watch_for_exit(int queue, pid_t process)
{
    struct kevent wish = {.ident = process, .filter = EVFILT_PROC, .flags = EV_ADD, .fflags = NOTE_EXIT};
    return kevent(queue, &wish, 1, NULL, 0, NULL) == 0;
}

/* Returns when either has ended: true if that was the parent. */
static bool outlives(pid_t child, pid_t parent)
{
    int queue = kqueue(), count;
    if (queue < 0 || !watch_for_exit(queue, child))
        return false;
    if (!watch_for_exit(queue, parent))
        return errno == ESRCH;
    struct kevent ends[2];
    while ((count = kevent(queue, NULL, 0, ends, COUNT_OF(ends), NULL)) < 0 && errno == EINTR)
        continue;
    return count == 1 && (pid_t)ends[0].ident == parent;
}

/* macOS has no signal for a parent's death, so a third process watches both. It holds no pipe open, and is
 * forked twice so that the program does not find a child that it never started. */
void system_end_with_parent(void)
{
    pid_t parent = getppid(), child = getpid(), between = fork();
    if (between > 0)
        waitpid(between, NULL, 0);
    if (between != 0)
        return;
    if (fork() == 0) {
        close_all_descriptors();
        if (outlives(child, parent))
            kill(child, SIGKILL);
    }
    _exit(0);
}

int system_create_thread(pthread_t *thread, void *(*body)(void *), void *argument)
{
    enum { STACK_BYTES = 8 << 20 }; /* what Linux usually gives, where macOS would give 512 KiB */
    pthread_attr_t attributes;
    int cause = pthread_attr_init(&attributes);
    if (cause != 0)
        return cause;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_set_qos_class_np(&attributes, THREAD_CLASS, 0);
    cause = pthread_create(thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    return cause;
}
