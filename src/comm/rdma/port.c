/* The rank's side of a port, whose verbs calls a proxy makes. */
#include "comm/rdma/port.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/descriptor.h"
#include "base/system.h"
#include "comm/rdma/proxy_pool.h"

static const double ANSWER_SECONDS = 5, ANSWER_SPIN_SECONDS = 50e-6;
static const double CHECK_SECONDS = 0.01; /* between looks at whether a quiet proxy still lives */

struct port {
    struct proxy_handle *proxy;
    struct proxy_channel *channel;
    atomic_bool is_broken; /* the proxy has crashed or hung */
    double check_time;
    struct slots slots[LANES];
    bool busy[LANES][MOST_WINDOW + NOTE_SLOTS];
};

static void command(struct port *port, struct proxy_entry entry)
{
    proxy_ring_push(&port->channel->commands, entry, port->proxy->socket);
    if (!port->proxy->process)
        proxy_step(&port->proxy->own);
}

static bool refuse_crash(const struct port *port)
{
    return failure("the RDMA library has crashed on %s; check the cable", port_device(port));
}

/* Events of an earlier link come first, and are dropped. */
static bool ask(struct port *port, enum proxy_kind kind, uint32_t value)
{
    command(port, (struct proxy_entry){kind, .value = value});
    for (double start = clock_now(); clock_now() < start + ANSWER_SECONDS;) {
        bool sleeps = port->proxy->process && clock_now() > start + ANSWER_SPIN_SECONDS && port_arm(port);
        for (struct proxy_entry event; proxy_ring_pop(&port->channel->events, &event);)
            if (event.kind == PROXY_DONE || event.kind == PROXY_REFUSED)
                return event.kind == PROXY_DONE || failure("%s", port->channel->error);
        if (port->is_broken)
            return refuse_crash(port);
        if (sleeps)
            port_wait(port, start + ANSWER_SECONDS);
    }
    port->is_broken = true;
    return failure("the RDMA library has not answered for %s in %g s", port_device(port), ANSWER_SECONDS);
}

struct port *port_open(const char *device, int form, struct port_address *address)
{
    struct port *port = allocate(1, sizeof *port);
    if (!port || !(port->proxy = proxy_pool_take(device))) {
        free(port);
        return NULL;
    }
    port->channel = port->proxy->channel;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        port->slots[lane] = slots_of((char *)port->channel + PROXY_HEADER_BYTES, lane);
    if (!ask(port, PROXY_OPEN, form)) {
        port_close(port, false);
        return NULL;
    }
    *address = port->channel->ours;
    return port;
}

bool port_connect(struct port *port, const struct port_address *peer)
{
    port->channel->theirs = *peer;
    return ask(port, PROXY_CONNECT, 0);
}

bool port_ping(struct port *port)
{
    return ask(port, PROXY_PING, 0);
}

void port_close(struct port *port, bool after_loss)
{
    if (!port)
        return;
    struct saved_error saved = error_save();
    command(port, (struct proxy_entry){PROXY_CLOSE, .value = after_loss});
    proxy_pool_give_back(port->proxy, !port->is_broken);
    free(port);
    error_restore(&saved);
}

size_t port_locked_bytes(void)
{
    return lane_start(LANES);
}

const char *port_device(const struct port *port)
{
    return port->proxy->device;
}

int port_window(const struct port *port, enum rdma_lane lane)
{
    return port->channel->windows[lane];
}

void *port_slot(const struct port *port, enum rdma_lane lane, int slot)
{
    return port->busy[lane][slot] ? NULL : port->slots[lane].sending + slot * port->slots[lane].stride;
}

bool port_send(struct port *port, enum rdma_lane lane, int slot, size_t size)
{
    port->busy[lane][slot] = true;
    command(port, (struct proxy_entry){PROXY_SEND, lane, slot, size});
    return !port->is_broken || refuse_crash(port);
}

bool port_sending(const struct port *port)
{
    return memchr(port->busy, true, sizeof port->busy);
}

/* It only peeks, since another thread may be waiting for a byte. */
static bool proxy_lives(struct port *port)
{
    if (port->proxy->process && clock_now() > port->check_time) {
        port->check_time = clock_now() + CHECK_SECONDS;
        ssize_t count = recv(port->proxy->socket, &(char){0}, 1, MSG_DONTWAIT | MSG_PEEK);
        if (count == 0 || (count < 0 && !descriptor_busy()))
            port->is_broken = true;
    }
    return !port->is_broken || refuse_crash(port);
}

static bool take_event(struct port *port, struct proxy_entry event, port_taker *take, void *context)
{
    const struct slots *slots = &port->slots[event.lane];
    if (event.kind == PROXY_SENT)
        port->busy[event.lane][event.slot] = false;
    if (event.kind != PROXY_RECEIVED)
        return event.kind != PROXY_FAILED || failure("%s", port->channel->error);
    if (!take(context, event.lane, slots->arriving + event.slot * slots->stride))
        return false;
    command(port, (struct proxy_entry){PROXY_RECEIVE, event.lane, .slot = event.slot});
    return true;
}

int port_poll(struct port *port, port_taker *take, void *context)
{
    if (!port->proxy->process)
        proxy_step(&port->proxy->own);
    int count = 0;
    for (struct proxy_entry event; count < POLL_BATCH && proxy_ring_pop(&port->channel->events, &event);
         count++)
        if (!take_event(port, event, take, context))
            return -1;
    return count || proxy_lives(port) ? count : -1;
}

bool port_arm(struct port *port)
{
    if (!port->proxy->process)
        return queue_pairs_arm(port->proxy->own.queue_pairs);
    port->channel->events.sleeping = true;
    return true;
}

void port_wait(struct port *port, double deadline)
{
    int socket = port->proxy->socket;
    if (!port->proxy->process) {
        queue_pairs_wait(port->proxy->own.queue_pairs, -1, deadline);
        return;
    }
    descriptors_wait(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, deadline);
    if (!proxy_socket_drain(socket))
        port->is_broken = true;
}
