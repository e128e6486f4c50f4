#include "launch/agent_socket.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/memory.h"
#include "base/system.h"
#include "launch/channel.h"
#include "launch/process.h"

#define ORPHAN_SUFFIX ".orphan"

enum { BACKLOG = 8 };

static struct sockaddr_un address_of(const char *name, bool orphaned)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%.*s%s", AGENT_SOCKET_NAME, name,
             orphaned ? ORPHAN_SUFFIX : "");
    return address;
}

static int configure(int descriptor)
{
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    return descriptor;
}

/* The socket of an agent that was killed is removed. */
static int dial(const char *name, bool orphaned)
{
    struct sockaddr_un address = address_of(name, orphaned);
    int descriptor = configure(socket(AF_UNIX, SOCK_STREAM, 0));
    if (descriptor >= 0 && connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0)
        return descriptor;
    bool dead = errno == ECONNREFUSED;
    error_set_system("cannot reach its agent");
    if (dead)
        unlink(address.sun_path);
    descriptor_close(&descriptor);
    return -1;
}

static int start_agent(const char *name)
{
    struct sockaddr_un address = address_of(name, false);
    int listener = configure(socket(AF_UNIX, SOCK_STREAM, 0)), connection = -1;
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) != 0 ||
        listen(listener, BACKLOG) != 0)
        error_set_system("cannot open a socket for an agent");
    else
        connection = dial(name, false);
    char *program = connection >= 0 ? system_program_path() : NULL;
    struct process agent;
    struct process_options options = {(int[]){listener, STDERR_FILENO, STDERR_FILENO}, .detached = true};
    if (!program ||
        !process_start(&agent, (const char *[]){program, "launch", AGENT_SOCKET_FLAG, NULL}, options))
        descriptor_close(&connection);
    free(program);
    descriptor_close(&listener);
    return connection;
}

int agent_socket_connect(const char *name)
{
    int connection = dial(name, false);
    if (connection < 0)
        connection = dial(name, true);
    return connection < 0 ? start_agent(name) : connection;
}

static bool evict(void *job, const char *path, const char *name)
{
    (void)path;
    if (strncmp(name, job, strcspn(job, ".") + 1) == 0)
        return true;
    struct channel channel = {0};
    int connection = dial(name, false);
    channel_send(&channel, ORDER_STOP, NULL, 0);
    if (connection >= 0)
        backlog_write(&channel.outgoing, connection);
    descriptor_close(&connection);
    channel_free(&channel);
    return true;
}

void agent_socket_evict(const char *name)
{
    folder_visit(".", "*" ORPHAN_SUFFIX, evict, (void *)name);
}

bool agent_socket_open(struct agent_socket *self)
{
    struct sockaddr_un address = {0};
    if (getsockname(STDIN_FILENO, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0 ||
        address.sun_family != AF_UNIX || !*address.sun_path)
        return failure(AGENT_SOCKET_FLAG " is for a node's own use");
    *self =
        (struct agent_socket){.listener = configure(STDIN_FILENO), .folder = open(".", O_RDONLY | O_CLOEXEC)};
    snprintf(self->name, sizeof self->name, "%.*s", AGENT_SOCKET_NAME - 1, address.sun_path);
    const char *home = getenv("HOME");
    return (home && chdir(home) == 0) || chdir("/") == 0 || system_failure("cannot enter the home folder");
}

int agent_socket_accept(const struct agent_socket *self)
{
    return self->listener < 0 ? -1 : configure(accept(self->listener, NULL, NULL));
}

void agent_socket_mark(struct agent_socket *self, bool orphaned)
{
    struct sockaddr_un before = address_of(self->name, self->orphaned),
                       after = address_of(self->name, orphaned);
    if (self->listener >= 0 && orphaned != self->orphaned &&
        renameat(self->folder, before.sun_path, self->folder, after.sun_path) == 0)
        self->orphaned = orphaned;
}

void agent_socket_close(struct agent_socket *self)
{
    if (self->listener < 0)
        return;
    struct sockaddr_un address = address_of(self->name, self->orphaned);
    unlinkat(self->folder, address.sun_path, 0);
    /* Closing it would leave the number of stdin to the next file that is opened. */
    dup2(self->folder, self->listener);
    descriptor_close(&self->folder);
    self->listener = -1;
}
