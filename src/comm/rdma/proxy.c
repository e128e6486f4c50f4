#include "comm/rdma/proxy.h"

#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/descriptor.h"
#include "base/system.h"
#include "comm/rdma.h"

/* A proxy spins for longer the more it has just had to do, so heartbeats alone cost it little. */
static const double SPIN_FOR_EACH = 20e-6, LONGEST_SPIN = 2e-3, QUIET = 0.02;
static const double NAP = 1e-3; /* where no completion event will come */
enum { SPINS_A_YIELD = 16, ORPHAN_SECONDS = 5 };

void proxy_ring_push(struct proxy_ring *ring, struct proxy_entry entry, int socket)
{
    uint32_t written = atomic_load_explicit(&ring->written, memory_order_relaxed);
    ring->entries[written % RING_ENTRIES] = entry;
    ring->written = written + 1;
    /* The reader sets `sleeping` and then looks at the ring; the writer does the reverse. One sees the other.
     */
    if (ring->sleeping && atomic_exchange(&ring->sleeping, false))
        send(socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool proxy_ring_pop(struct proxy_ring *ring, struct proxy_entry *entry)
{
    if (ring->read == ring->written)
        return false;
    *entry = ring->entries[ring->read++ % RING_ENTRIES];
    return true;
}

bool proxy_socket_drain(int socket)
{
    char bytes[64];
    ssize_t count = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT);
    return count > 0 || (count < 0 && descriptor_busy());
}

size_t proxy_channel_bytes(void)
{
    _Static_assert(sizeof(struct proxy_channel) <= PROXY_HEADER_BYTES, "the slots start after the rings");
    return PROXY_HEADER_BYTES + lane_start(LANES);
}

/* Apple's receives keep only the low 32 bits of an address. Aligned to a larger power of two than its size,
 * the memory crosses no multiple of 4 GiB. */
struct proxy_channel *proxy_channel_map(int descriptor)
{
    size_t size = proxy_channel_bytes(), alignment = PROXY_HEADER_BYTES;
    while (alignment < size)
        alignment *= 2;
    struct region room;
    if (!region_map(&room, 2 * alignment, false))
        return NULL;
    char *first = room.data, *start = first + (round_up((uintptr_t)first, alignment) - (uintptr_t)first);
    int flags = MAP_FIXED | (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    if (mmap(start, size, PROT_READ | PROT_WRITE, flags, descriptor, 0) == MAP_FAILED) {
        error_set_system("cannot map %zu KiB for RDMA", size >> 10);
        region_unmap(&room);
        return NULL;
    }
    munmap(first, start - first);
    munmap(start + size, first + room.size - (start + size));
    return (struct proxy_channel *)start;
}

bool proxy_start(struct proxy *proxy, const char *device, struct proxy_channel *channel, int socket)
{
    *proxy = (struct proxy){channel, queue_pairs_create(device, (char *)channel + PROXY_HEADER_BYTES), socket,
                            .is_sound = true};
    return proxy->queue_pairs;
}

void proxy_stop(struct proxy *proxy)
{
    queue_pairs_free(proxy->queue_pairs, !proxy->is_sound);
}

static void tell(const struct proxy *proxy, enum proxy_kind kind)
{
    if (kind != PROXY_DONE)
        error_copy(proxy->channel->error);
    proxy_ring_push(&proxy->channel->events, (struct proxy_entry){.kind = kind}, proxy->socket);
}

/* Returns false if that ends the link. */
static bool run_command(struct proxy *proxy, struct proxy_entry command)
{
    struct proxy_channel *channel = proxy->channel;
    bool ok = true;
    if (command.kind == PROXY_SEND) {
        proxy->sending++;
        return !proxy->connected ||
               queue_pairs_send(proxy->queue_pairs, command.lane, (int)command.slot, command.value);
    }
    if (command.kind == PROXY_RECEIVE)
        return !proxy->connected || queue_pairs_receive(proxy->queue_pairs, command.lane, (int)command.slot);
    if (command.kind == PROXY_CLOSE) {
        proxy->is_sound = proxy->connected ? !command.value : proxy->is_sound;
        proxy->connected = false;
        return true;
    }
    if (command.kind == PROXY_OPEN)
        ok = queue_pairs_open(proxy->queue_pairs, (int)command.value, &channel->ours);
    if (command.kind == PROXY_CONNECT) {
        ok = proxy->connected = queue_pairs_connect(proxy->queue_pairs, &channel->theirs, channel->windows);
        proxy->is_sound = proxy->is_sound && !ok;
        proxy->sending = 0;
    }
    tell(proxy, ok ? PROXY_DONE : PROXY_REFUSED);
    return true;
}

static void fail(struct proxy *proxy)
{
    proxy->connected = false;
    tell(proxy, PROXY_FAILED);
}

bool proxy_step(struct proxy *proxy)
{
    bool busy = false;
    for (struct proxy_entry command; proxy_ring_pop(&proxy->channel->commands, &command); busy = true)
        if (!run_command(proxy, command))
            fail(proxy);
    struct slot_completion completions[POLL_BATCH];
    int count = proxy->connected ? queue_pairs_poll(proxy->queue_pairs, completions) : 0;
    if (count < 0)
        fail(proxy);
    for (int i = 0; i < count; i++) {
        enum proxy_kind kind = completions[i].receiving ? PROXY_RECEIVED : PROXY_SENT;
        proxy->sending -= kind == PROXY_SENT;
        proxy_ring_push(&proxy->channel->events,
                        (struct proxy_entry){kind, completions[i].lane, .slot = completions[i].slot},
                        proxy->socket);
    }
    return busy || count != 0;
}

/* Returns false once the rank has gone. */
static bool sleep_until_needed(struct proxy *proxy)
{
    proxy->channel->commands.sleeping = true;
    bool announced = !proxy->connected || (queue_pairs_arm(proxy->queue_pairs) && proxy->sending == 0);
    if (!proxy_step(proxy))
        queue_pairs_wait(proxy->queue_pairs, proxy->socket, announced ? INFINITY : clock_now() + NAP);
    proxy->channel->commands.sleeping = false;
    return proxy_socket_drain(proxy->socket);
}

static void serve(struct proxy *proxy)
{
    double busy_time = 0, spin = 0;
    for (unsigned turn = 0;; turn++) {
        bool busy = proxy_step(proxy);
        double now = clock_now();
        if (busy) {
            spin = now - busy_time > QUIET ? SPIN_FOR_EACH : fmin(spin + SPIN_FOR_EACH, LONGEST_SPIN);
            busy_time = now;
            turn = 0;
        } else if (now > busy_time + spin) {
            if (!sleep_until_needed(proxy))
                return;
        } else if (turn % SPINS_A_YIELD == 0) {
            sched_yield();
        } else {
            system_relax();
        }
    }
}

/* The main thread may be stuck in the driver, and then never see that its rank has gone. */
static void *end_as_orphan(void *argument)
{
    for (pid_t rank = *(pid_t *)argument; getppid() == rank;)
        sleep(1);
    sleep(ORPHAN_SECONDS);
    _exit(EXIT_FAILURE);
}

/* A signal to the whole job is for the rank, which may need its cables to finish. */
int rdma_proxy_main(const char *device)
{
    static pid_t rank;
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    sigaddset(&blocked, SIGHUP);
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    rank = getppid();
    pthread_t watcher;
    struct proxy proxy;
    struct proxy_channel *channel = proxy_channel_map(PROXY_MEMORY_DESCRIPTOR);
    if (!channel || !system_start_thread(&watcher, end_as_orphan, &rank) ||
        !proxy_start(&proxy, device, channel, STDIN_FILENO))
        return EXIT_FAILURE;
    pthread_detach(watcher);
    serve(&proxy);
    proxy_step(&proxy); /* a last PROXY_CLOSE */
    proxy_stop(&proxy);
    return EXIT_SUCCESS;
}
