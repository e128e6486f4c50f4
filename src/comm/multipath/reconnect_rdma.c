/* A queue pair may survive a pulled cable, and then its path comes back by itself. A driver may as well fail
 * it, or keep it and deliver nothing. So new ones are tried meanwhile. */
#include "comm/multipath/reconnect_rdma.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/cables.h"

static const double LONGEST_PAUSE = 1, ATTEMPT_SECONDS = 15;

struct rdma_reconnector {
    struct reconnector reconnector;
    struct rdma_cable cables[MOST_CABLES];
    int count;
};

static void attempt(struct rdma_reconnector *self, struct link *talk, uint8_t path)
{
    double deadline = clock_now() + ATTEMPT_SECONDS;
    self->cables[path].called_off = multipath_ended(self->reconnector.multipath);
    struct link *link = rdma_open(&self->cables[path], talk, deadline);
    if (link)
        multipath_replace(self->reconnector.multipath, path, link);
}

/* Another path must work, to talk over. */
static void lead(struct reconnector *reconnector)
{
    struct rdma_reconnector *self = (struct rdma_reconnector *)reconnector;
    while (multipath_pause(reconnector->multipath, fmin(self->cables[0].timeout / 4, LONGEST_PAUSE))) {
        for (int path = 0; path < self->count; path++) {
            if (!multipath_working(reconnector->multipath) ||
                !(multipath_ailing(reconnector->multipath) >> path & 1))
                continue;
            struct link *talk = multipath_call(reconnector->multipath);
            link_send(talk, &(uint8_t){path}, 1);
            attempt(self, talk, (uint8_t)path);
        }
    }
}

static void follow(struct reconnector *reconnector)
{
    struct rdma_reconnector *self = (struct rdma_reconnector *)reconnector;
    struct buffer path = {0};
    for (struct link *talk; (talk = multipath_answer(reconnector->multipath));)
        if (link_receive(talk, &path, clock_now() + ATTEMPT_SECONDS) && path.size == 1 &&
            (uint8_t)*path.data < self->count)
            attempt(self, talk, (uint8_t)*path.data);
    buffer_free(&path);
}

static void free_rdma_reconnector(struct reconnector *reconnector)
{
    free(reconnector);
}

struct reconnector *rdma_reconnector_create(const struct rdma_cable *cables, int count, bool leader)
{
    struct rdma_reconnector *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->reconnector = (struct reconnector){.run = leader ? lead : follow, .free = free_rdma_reconnector};
    memcpy(self->cables, cables, count * sizeof *cables);
    self->count = count;
    return &self->reconnector;
}
