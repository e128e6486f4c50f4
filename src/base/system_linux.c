#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/capability.h>
#include <malloc.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/memory.h"

int system_current_core(void)
{
    return sched_getcpu();
}

/* The last is Windows' bridge for Linux guests. */
bool system_may_have_gpu(void)
{
    static const char *const patterns[] = {"/dev/dri/renderD*", "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"};
    bool found = false;
    for (size_t i = 0; !found && i < COUNT_OF(patterns); i++) {
        glob_t paths = {0};
        found = glob(patterns[i], 0, NULL, &paths) == 0;
        globfree(&paths);
    }
    return found;
}

bool system_has_extension(enum arm_extension extension)
{
#ifdef __aarch64__
    static const struct {
        unsigned long entry, bit;
    } places[] = {[ARM_DOT_PRODUCT] = {AT_HWCAP, HWCAP_ASIMDDP},
                  [ARM_I8MM] = {AT_HWCAP2, HWCAP2_I8MM},
                  [ARM_BF16] = {AT_HWCAP2, HWCAP2_BF16}};
    return getauxval(places[extension].entry) & places[extension].bit;
#else
    (void)extension;
    return false;
#endif
}

/* From a line such as "MemAvailable:  1024 kB". */
static bool read_bytes(const char *path, const char *key, size_t *bytes)
{
    FILE *file = fopen(path, "re");
    bool found = false;
    for (char line[256]; file && !found && fgets(line, sizeof line, file);)
        if ((found = text_starts_with(line, key)))
            *bytes = strtoull(line + strlen(key), NULL, 10) << 10;
    if (file)
        fclose(file);
    return found;
}

/* getrusage would count the memory of the parent that we were forked from. */
size_t system_peak_memory(void)
{
    size_t bytes;
    return read_bytes("/proc/self/status", "VmHWM:", &bytes) ? bytes : 0;
}

bool system_available_memory(size_t *bytes)
{
    return read_bytes("/proc/meminfo", "MemAvailable:", bytes);
}

/* The root of a container usually lacks this right, so being root does not tell. */
bool system_may_lock_any_memory(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct rights[_LINUX_CAPABILITY_U32S_3] = {0};
    return syscall(SYS_capget, &header, rights) == 0 && rights[0].effective & CAP_TO_MASK(CAP_IPC_LOCK);
}

void system_prefer_large_pages(void *memory, size_t size)
{
    madvise(memory, size, MADV_HUGEPAGE);
}

void system_trim_heap(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

size_t system_block_size(void *block)
{
    return malloc_usable_size(block);
}

/* glibc maps 64 MiB for each of up to eight arenas a core, and raises the threshold as it sees large blocks.
 */
void system_bound_heap(void)
{
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 4);
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
#endif
}

/* Linux keeps a nice value for each thread. */
void system_lower_priority(void)
{
    enum { NICER = 10 };
    setpriority(PRIO_PROCESS, (id_t)syscall(SYS_gettid), getpriority(PRIO_PROCESS, (id_t)getpid()) + NICER);
}

/* After ftruncate, Linux would find its /dev/shm full only at a write, and answer with SIGBUS. */
bool system_size_shared_memory(int descriptor, size_t size)
{
    return (errno = posix_fallocate(descriptor, 0, (off_t)size)) == 0;
}

void system_read_ahead(const char *path, uint64_t offset, size_t size)
{
    enum { PIECE = 128 << 10 }; /* Linux may ignore what one call asks for beyond this */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    for (size_t done = 0; done < size; done += PIECE)
        posix_fadvise(descriptor, (off_t)(offset + done), (off_t)smaller(PIECE, size - done),
                      POSIX_FADV_WILLNEED);
    close(descriptor);
}

bool system_sync(int descriptor)
{
    return fsync(descriptor) == 0;
}

struct timespec system_modified_time(const struct stat *status)
{
    return status->st_mtim;
}

struct timespec system_changed_time(const struct stat *status)
{
    return status->st_ctim;
}

int system_poll(struct pollfd *watches, size_t count, int milliseconds)
{
    return poll(watches, count, milliseconds);
}

size_t system_netmask_size(const struct sockaddr *mask)
{
    (void)mask;
    return SIZE_MAX;
}

/* TCP_USER_TIMEOUT would also drop a peer that is merely too busy to read. */
bool system_tcp_set_patience(int socket, int idle, int timeout)
{
    (void)timeout;
    return setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &idle, sizeof idle) == 0;
}

/* Keepalive rests while data is unacknowledged, and Linux resends for a quarter of an hour. */
bool system_tcp_is_silent(int socket, double timeout)
{
    enum { FEWEST_RESENDS = 2 };
    struct tcp_info state;
    socklen_t size = sizeof state;
    return getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &size) == 0 &&
           (state.tcpi_retransmits >= FEWEST_RESENDS || state.tcpi_probes >= SYSTEM_TCP_FEWEST_PROBES) &&
           smaller(state.tcpi_last_ack_recv, state.tcpi_last_data_recv) >= (size_t)(timeout * 1000);
}

size_t system_tcp_unacknowledged(int socket)
{
    int bytes = 0;
    ioctl(socket, TIOCOUTQ, &bytes);
    return bytes;
}

char *system_program_path(void)
{
    char *path = realpath("/proc/self/exe", NULL);
    if (!path)
        error_set_system("cannot find the running program");
    return path;
}

void system_prepare_program(void)
{
}

/* The kernel never sleeps by itself. A desktop may, and `systemd-inhibit` tells that one not to. */
void system_stay_awake(const char *reason)
{
    (void)reason;
}

void system_end_with_parent(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

int system_create_thread(pthread_t *thread, void *(*body)(void *), void *argument)
{
    return pthread_create(thread, NULL, body, argument);
}
