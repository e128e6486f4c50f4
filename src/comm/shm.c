/* Each direction is a ring of bytes with one writer and one reader. The memory has a name only from its
 * making until the peer has opened it, so nothing outlives the ranks. */
#include "comm/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <sodium.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/framing.h"

enum {
    RINGS_OF_A_RANK = 8 << 20, /* bytes, shared out among its peers */
    SMALLEST_RING = 64 << 10,
    LARGEST_RING = 2 << 20,
    SLICE = 32 << 10, /* bytes copied before the other end is told, so that both work at once */
    CACHE_LINE = 128,
};

struct ring {
    alignas(CACHE_LINE) _Atomic uint64_t written; /* bytes ever */
    atomic_bool ended;
    alignas(CACHE_LINE) _Atomic uint64_t read;
    alignas(CACHE_LINE) atomic_bool sleeping; /* the reader wants the bell rung */
    alignas(CACHE_LINE) char data[];
};

struct shm {
    struct pipe pipe;
    struct link *bell;
    struct buffer chime;
    char *memory;
    size_t capacity; /* of each ring */
    struct ring *in, *out;
};

static size_t memory_size(size_t capacity)
{
    return 2 * (sizeof(struct ring) + capacity);
}

/* The reader sets `sleeping` and then looks at the ring; the writer does the reverse. One sees the other. */
static void wake_reader(struct shm *shm)
{
    if (shm->out->sleeping && atomic_exchange(&shm->out->sleeping, false))
        link_send(shm->bell, "", 0);
}

static ssize_t shm_write(struct pipe *pipe, const struct iovec *parts, int count)
{
    struct shm *shm = (struct shm *)pipe;
    struct ring *ring = shm->out;
    uint64_t start = ring->written, at = start, told = start, end = ring->read + shm->capacity;
    for (int i = 0; i < count; i++) {
        for (size_t done = 0; done < parts[i].iov_len && at < end;) {
            size_t place = at % shm->capacity;
            size_t size =
                smaller(smaller(parts[i].iov_len - done, SLICE), smaller(end - at, shm->capacity - place));
            memcpy(ring->data + place, (const char *)parts[i].iov_base + done, size);
            done += size;
            at += size;
            if (at - told >= SLICE)
                atomic_store_explicit(&ring->written, told = at, memory_order_release);
        }
    }
    ring->written = at;
    wake_reader(shm);
    return at == start && shm->in->ended ? -EPIPE : (ssize_t)(at - start);
}

static ssize_t shm_read(struct pipe *pipe, void *data, size_t size)
{
    struct shm *shm = (struct shm *)pipe;
    struct ring *ring = shm->in;
    bool ended = ring->ended; /* before `written`, which is then final */
    uint64_t at = ring->read;
    size_t place = at % shm->capacity;
    size = smaller(smaller(size, SLICE), smaller(ring->written - at, shm->capacity - place));
    if (size == 0)
        return ended ? -EPIPE : 0;
    memcpy(data, ring->data + place, size);
    atomic_store_explicit(&ring->read, at + size, memory_order_release);
    return (ssize_t)size;
}

/* The bell belongs to the reading thread, so the sender naps: from 20 us for a busy peer to 5 ms. */
static void shm_await_room(struct pipe *pipe, int tries)
{
    (void)pipe;
    nanosleep(&(struct timespec){.tv_nsec = 20000L << smaller(tries / 4, 8)}, NULL);
}

static int shm_await_data(struct pipe *pipe, double deadline)
{
    struct shm *shm = (struct shm *)pipe;
    struct ring *ring = shm->in;
    ring->sleeping = deadline > clock_now();
    bool lost = ring->written == ring->read && !ring->ended &&
                shm->bell->receive(shm->bell, &shm->chime, deadline) == LOST;
    ring->sleeping = false;
    return lost && ring->written == ring->read ? EPIPE : 0;
}

static bool shm_delivered(struct pipe *pipe)
{
    (void)pipe;
    return true;
}

static void shm_stop(struct pipe *pipe)
{
    struct shm *shm = (struct shm *)pipe;
    shm->out->ended = true;
    wake_reader(shm);
}

static void shm_close(struct pipe *pipe)
{
    struct shm *shm = (struct shm *)pipe;
    if (shm->bell)
        shm->bell->close(shm->bell);
    if (shm->memory)
        munmap(shm->memory, memory_size(shm->capacity));
    buffer_free(&shm->chime);
    free(shm);
}

struct shm_offer {
    char name[24]; /* macOS takes 31 characters */
    uint64_t capacity;
};

static bool map(struct shm *shm, const struct shm_offer *offer, bool maker)
{
    size_t size = memory_size(offer->capacity);
    int descriptor = shm_open(offer->name, maker ? O_RDWR | O_CREAT | O_EXCL : O_RDWR, S_IRUSR | S_IWUSR);
    bool ok = descriptor >= 0 && (!maker || system_size_shared_memory(descriptor, size));
    char *memory = ok ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) : MAP_FAILED;
    ok = memory != MAP_FAILED ||
         system_failure("cannot %s %zu KiB of shared memory", maker ? "make" : "open", size >> 10);
    if (descriptor >= 0)
        close(descriptor);
    if (!ok)
        return false;
    shm->memory = memory;
    shm->capacity = offer->capacity;
    shm->in = (struct ring *)(memory + (maker ? 0 : size / 2));
    shm->out = (struct ring *)(memory + (maker ? size / 2 : 0));
    return true;
}

static struct shm_offer make_offer(int peers)
{
    struct shm_offer offer = {.capacity = LARGEST_RING};
    while (offer.capacity > SMALLEST_RING && offer.capacity * peers > RINGS_OF_A_RANK)
        offer.capacity /= 2;
    uint64_t number;
    randombytes_buf(&number, sizeof number);
    snprintf(offer.name, sizeof offer.name, "/yoke-%016" PRIx64, number);
    return offer;
}

struct link *shm_link(struct link *bell, bool maker, int peers, double deadline)
{
    struct shm *shm = allocate(1, sizeof *shm);
    struct shm_offer offer = make_offer(peers), theirs;
    if (!link_swap(bell, &offer, &theirs, sizeof offer, deadline)) {
        free(shm);
        return NULL;
    }
    offer = maker ? offer : theirs;
    struct link *link = NULL;
    if (link_agree(bell, shm && (!maker || map(shm, &offer, true)), deadline) && shm) {
        shm->pipe = (struct pipe){shm_write,     shm_read, shm_await_room, shm_await_data,
                                  shm_delivered, shm_stop, shm_close};
        link = maker || map(shm, &offer, false) ? pipe_link(&shm->pipe, INFINITY) : NULL;
        if (!link_agree(bell, link, deadline) && link) {
            link->close(link);
            link = NULL;
            shm = NULL;
        }
    }
    /* Both remove the name, in case one has been killed. */
    shm_unlink(offer.name);
    if (link)
        shm->bell = bell;
    else if (shm)
        shm_close(&shm->pipe);
    return link;
}
