#include "comm/rdma/proxy_pool.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sodium.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/descriptor.h"
#include "base/installation.h"
#include "base/system.h"
#include "comm/rdma.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): only glibc's headers have it */

/* A process that is stuck in the kernel never ends, so it is waited for only so long. */
static const double EXIT_SECONDS = 0.5;
enum { NAP_NANOSECONDS = 200000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct proxy_handle *idle;

static int create_memory(void)
{
    char name[24]; /* macOS takes 31 characters */
    uint64_t number;
    randombytes_buf(&number, sizeof number);
    snprintf(name, sizeof name, "/yoke-%016" PRIx64, number);
    int descriptor = shm_open(name, O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
    if (descriptor >= 0 && shm_unlink(name) == 0 &&
        system_size_shared_memory(descriptor, proxy_channel_bytes()))
        return descriptor;
    error_set_system("cannot make shared memory for an RDMA proxy");
    descriptor_close(&descriptor);
    return -1;
}

static bool spawn(struct proxy_handle *handle, int socket, int memory)
{
    char *program = installation_program();
    if (!program)
        return false;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, memory, PROXY_MEMORY_DESCRIPTOR);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t process;
    errno = posix_spawn(&process, program, &actions, NULL,
                        (char *[]){program, RDMA_PROXY_COMMAND, handle->device, NULL}, environ);
    bool ok = errno == 0 ||
              system_failure("cannot run %s as an RDMA proxy; YOKE_PROGRAM may name another yoke", program);
    handle->process = ok ? process : 0;
    posix_spawn_file_actions_destroy(&actions);
    free(program);
    return ok;
}

/* Under the lock, so that no proxy inherits another's socket. */
static bool start_process(struct proxy_handle *handle)
{
    int memory = create_memory(), ends[2] = {-1, -1};
    bool ok = memory >= 0 && (handle->channel = proxy_channel_map(memory)) &&
              ((socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && fcntl(ends[0], F_SETFD, FD_CLOEXEC) == 0 &&
                fcntl(ends[1], F_SETFD, FD_CLOEXEC) == 0) ||
               system_failure("cannot make a socket for an RDMA proxy")) &&
              spawn(handle, ends[1], memory);
    handle->socket = ends[0];
    descriptor_close(&ends[1]);
    descriptor_close(&memory);
    return ok;
}

/* While its socket is open, the id is still that process's. */
static void end_proxy(struct proxy_handle *handle, bool works)
{
    if (handle->process && !works && proxy_socket_drain(handle->socket))
        kill(handle->process, SIGKILL);
    descriptor_close(&handle->socket);
    for (double deadline = clock_now() + EXIT_SECONDS;
         handle->process && waitpid(handle->process, NULL, WNOHANG) == 0 && clock_now() < deadline;)
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    proxy_stop(&handle->own);
    if (handle->channel)
        munmap(handle->channel, proxy_channel_bytes());
    free(handle->device);
    free(handle);
}

static struct proxy_handle *start_proxy(const char *device)
{
    static bool clears_at_exit;
    const char *given = getenv("YOKE_RDMA_PROXY");
    bool is_process = given && *given ? strcmp(given, "0") != 0 : SYSTEM_VERBS_CRASH;
    struct proxy_handle *handle = allocate(1, sizeof *handle);
    if (!handle)
        return NULL;
    handle->socket = -1;
    clears_at_exit = clears_at_exit || atexit(proxy_pool_clear) == 0;
    if ((handle->device = format_text("%s", device)) &&
        (is_process ? start_process(handle)
                    : (handle->channel = proxy_channel_map(-1)) &&
                          proxy_start(&handle->own, device, handle->channel, -1)))
        return handle;
    end_proxy(handle, false);
    return NULL;
}

struct proxy_handle *proxy_pool_take(const char *device)
{
    pthread_mutex_lock(&lock);
    struct proxy_handle **place = &idle;
    while (*place && strcmp((*place)->device, device) != 0)
        place = &(*place)->next;
    struct proxy_handle *handle = *place ? *place : start_proxy(device);
    if (*place)
        *place = (*place)->next;
    pthread_mutex_unlock(&lock);
    return handle;
}

void proxy_pool_give_back(struct proxy_handle *handle, bool works)
{
    if (!works) {
        end_proxy(handle, false);
        return;
    }
    pthread_mutex_lock(&lock);
    handle->next = idle;
    idle = handle;
    pthread_mutex_unlock(&lock);
}

void proxy_pool_clear(void)
{
    pthread_mutex_lock(&lock);
    for (struct proxy_handle *handle; (handle = idle); end_proxy(handle, true))
        idle = handle->next;
    pthread_mutex_unlock(&lock);
}
