/* A queue pair may survive a pulled cable, and then its way comes back by itself. A driver may as well fail
 * it, or keep it and deliver nothing. So new ones are tried meanwhile. */
#include "comm/multipath/reconnect_rdma.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/cables.h"

static const double LONGEST_PAUSE = 1, ATTEMPT_SECONDS = 15;

struct reopener {
    struct mender mender;
    struct rdma_cable cables[MOST_CABLES];
    int count;
};

static void attempt(struct reopener *self, struct link *talk, uint8_t way)
{
    double deadline = clock_now() + ATTEMPT_SECONDS;
    self->cables[way].called_off = bond_ended(self->mender.bond);
    struct link *link = rdma_open(&self->cables[way], talk, deadline);
    if (link)
        bond_replace(self->mender.bond, way, link);
}

/* Another way must work, to talk over. */
static void lead(struct mender *mender)
{
    struct reopener *self = (struct reopener *)mender;
    while (bond_pause(mender->bond, fmin(self->cables[0].timeout / 4, LONGEST_PAUSE))) {
        for (int way = 0; way < self->count; way++) {
            if (!bond_working(mender->bond) || !(bond_ailing(mender->bond) >> way & 1))
                continue;
            struct link *talk = bond_call(mender->bond);
            link_send(talk, &(uint8_t){way}, 1);
            attempt(self, talk, (uint8_t)way);
        }
    }
}

static void follow(struct mender *mender)
{
    struct reopener *self = (struct reopener *)mender;
    struct buffer way = {0};
    for (struct link *talk; (talk = bond_answer(mender->bond));)
        if (link_receive(talk, &way, clock_now() + ATTEMPT_SECONDS) && way.size == 1 &&
            (uint8_t)*way.data < self->count)
            attempt(self, talk, (uint8_t)*way.data);
    buffer_free(&way);
}

static void free_reopener(struct mender *mender)
{
    free(mender);
}

struct mender *reopen_mender(const struct rdma_cable *cables, int count, bool leader)
{
    struct reopener *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->mender = (struct mender){.run = leader ? lead : follow, .free = free_reopener};
    memcpy(self->cables, cables, count * sizeof *cables);
    self->count = count;
    return &self->mender;
}
