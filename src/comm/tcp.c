#include "comm/tcp.h"

#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/framing.h"
#include "comm/stream.h"

enum { PROBES_A_TIMEOUT = 10 };

struct tcp {
    struct pipe pipe;
    int socket;
    struct tls *tls;
    double timeout;
};

static int socket_of(const struct pipe *pipe)
{
    return ((const struct tcp *)pipe)->socket;
}

static struct tls *tls_of(const struct pipe *pipe)
{
    return ((const struct tcp *)pipe)->tls;
}

static ssize_t tcp_write(struct pipe *pipe, const struct iovec *parts, int count)
{
    if (tls_of(pipe))
        return tls_write(tls_of(pipe), parts, count);
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t written = sendmsg(socket_of(pipe), &message, MSG_NOSIGNAL);
    return written >= 0 ? written : descriptor_busy() ? 0 : -errno;
}

static ssize_t tcp_read(struct pipe *pipe, void *data, size_t size)
{
    if (tls_of(pipe))
        return tls_read(tls_of(pipe), data, size);
    ssize_t count = recv(socket_of(pipe), data, size, 0);
    return count > 0 ? count : count == 0 ? -EPIPE : descriptor_busy() ? 0 : -errno;
}

static void tcp_await_room(struct pipe *pipe, int tries)
{
    (void)tries;
    descriptors_wait(&(struct pollfd){.fd = socket_of(pipe), .events = POLLOUT}, 1, INFINITY);
}

static int tcp_await_data(struct pipe *pipe, double deadline)
{
    struct pollfd watch = {.fd = socket_of(pipe), .events = POLLIN};
    descriptors_wait(&watch, 1, deadline);
    return !watch.revents && system_tcp_is_silent(watch.fd, ((struct tcp *)pipe)->timeout) ? ETIMEDOUT : 0;
}

/* A closed socket answers new data with a reset, and forgets what the peer has not acknowledged. */
static bool tcp_delivered(struct pipe *pipe)
{
    return system_tcp_unacknowledged(socket_of(pipe)) == 0;
}

static void tcp_stop(struct pipe *pipe)
{
    shutdown(socket_of(pipe), SHUT_WR);
}

static void tcp_close(struct pipe *pipe)
{
    tls_free(tls_of(pipe));
    close(socket_of(pipe));
    free(pipe);
}

/* These count whole seconds. */
static bool set_options(int socket, double timeout)
{
    int interval = (int)fmax(timeout / PROBES_A_TIMEOUT, 1);
    const struct {
        int level, name, value;
    } options[] = {
        {SOL_SOCKET, SO_KEEPALIVE, 1},
        {IPPROTO_TCP, TCP_KEEPINTVL, interval},
        {IPPROTO_TCP, TCP_KEEPCNT, (int)fmax(ceil(timeout / interval), SYSTEM_TCP_FEWEST_PROBES)},
    };
    /* macOS says EINVAL if the peer has already left, which the first receive will report. */
    bool ok = system_tcp_set_patience(socket, interval, (int)ceil(timeout)) || errno == EINVAL;
    for (size_t i = 0; ok && i < COUNT_OF(options); i++)
        ok = setsockopt(socket, options[i].level, options[i].name, &options[i].value, sizeof(int)) == 0 ||
             errno == EINVAL;
    return ok || system_failure("cannot set up a TCP connection");
}

struct link *tcp_link(int socket, struct tls *tls, double timeout)
{
    struct tcp *tcp = set_options(socket, timeout) ? allocate(1, sizeof *tcp) : NULL;
    if (!tcp) {
        tls_free(tls);
        close(socket);
        return NULL;
    }
    *tcp = (struct tcp){
        {tcp_write, tcp_read, tcp_await_room, tcp_await_data, tcp_delivered, tcp_stop, tcp_close},
        socket,
        tls,
        timeout};
    struct link *link = pipe_link(&tcp->pipe, timeout);
    if (!link)
        tcp_close(&tcp->pipe);
    return link;
}
