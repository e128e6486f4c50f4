/* An old connection would come back by itself, but TCP tries ever more rarely, and gives up at the timeout.
 * So the rank that answered listens on, and the other dials again. The two are a job of their own, with free
 * ports and a new key, so that nothing here can be mistaken for a later job of the same ranks. */
#include "comm/multipath/reconnect_tcp.h"

#include <fcntl.h>
#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/stream.h"

enum { DIALLER, LISTENER };

static const double ROUND_SECONDS = 1, LONGEST_PAUSE = 0.5;

struct redialler {
    struct mender mender;
    int count, first_way;
    int bell[2];
    struct address ours[ROSTER_MOST_ADDRESSES];
    struct switchboard *board;
    struct connections lines[2];
    struct roster roster;
};

/* Waits until something happens, and hands the bond what lines that made. */
static bool advance(struct redialler *self, double deadline)
{
    bool ok =
        switchboard_advance(self->board, (struct pollfd){.fd = self->bell[0], .events = POLLIN}, deadline);
    struct connections *lines = &self->lines[!self->roster.rank];
    for (int i = 0; i < self->count; i++)
        if (lines->at[i].link)
            bond_replace(self->mender.bond, self->first_way + i, lines->at[i].link);
    *lines = (struct connections){0};
    return ok;
}

static void answer(struct mender *mender)
{
    while (!*bond_ended(mender->bond))
        if (!advance((struct redialler *)mender, INFINITY))
            bond_pause(mender->bond, LONGEST_PAUSE);
}

/* Without its own interface, a call might get through over another cable, and stay there. */
static bool has_route(const struct redialler *self, int index)
{
    struct address facing;
    return address_facing(&self->roster.ranks[LISTENER].addresses[index], &facing) &&
           strcmp(facing.ip, self->ours[index].ip) == 0;
}

static void dial_round(struct redialler *self, uint32_t down)
{
    bool ok = (self->board = switchboard_open(&self->roster, self->lines));
    for (int i = 0; ok && i < self->count; i++)
        if (down >> i & 1 && has_route(self, i))
            ok = switchboard_dial(self->board, LISTENER, i);
    double end = clock_now() + ROUND_SECONDS;
    while (ok && switchboard_dialling(self->board) && clock_now() < end && !*bond_ended(self->mender.bond))
        ok = advance(self, end);
    switchboard_close(self->board);
    self->board = NULL;
}

static void dial(struct mender *mender)
{
    struct redialler *self = (struct redialler *)mender;
    uint32_t all = ((uint32_t)1 << self->count) - 1;
    while (bond_pause(mender->bond, fmin(self->roster.timeout / 8, LONGEST_PAUSE))) {
        uint32_t down = bond_ailing(mender->bond) >> self->first_way & all;
        if (down)
            dial_round(self, down);
    }
}

static void interrupt(struct mender *mender)
{
    while (write(((struct redialler *)mender)->bell[1], "", 1) < 0 && errno == EINTR)
        continue;
}

static void free_redialler(struct mender *mender)
{
    struct redialler *self = (struct redialler *)mender;
    switchboard_close(self->board);
    stream_close(&self->bell[0]);
    stream_close(&self->bell[1]);
    roster_free(&self->roster);
    free(self);
}

static bool prepare(struct redialler *self, const struct roster *job, const struct connection *lines)
{
    struct roster *roster = &self->roster;
    roster->size = 2;
    roster->rank = lines->dialled ? DIALLER : LISTENER;
    roster->timeout = job->timeout;
    roster->plain = !lines->encrypted;
    roster->ranks[LISTENER].address_count = self->count;
    if (pipe(self->bell) != 0)
        return system_failure("cannot make a pipe");
    for (int i = 0; i < 2; i++)
        fcntl(self->bell[i], F_SETFD, FD_CLOEXEC);
    for (int i = 0; i < self->count; i++)
        if (!address_of_socket(lines[i].socket, &self->ours[i]) ||
            !address_make(&roster->ranks[LISTENER].addresses[i], lines[i].listener->ip, 0))
            return false;
    return lines->dialled || (self->board = switchboard_open(roster, self->lines));
}

static bool trade_ports(struct redialler *self, const struct roster *job, struct link *link, double deadline)
{
    struct roster *roster = &self->roster;
    struct address *addresses = roster->ranks[LISTENER].addresses;
    struct {
        uint8_t nonce[KEY_BYTES];
        uint16_t ports[ROSTER_MOST_ADDRESSES];
    } offers[2] = {0}, *ours = &offers[roster->rank];
    randombytes_buf(ours->nonce, sizeof ours->nonce);
    for (int i = 0; i < self->count; i++)
        ours->ports[i] = (uint16_t)address_port(&addresses[i]);
    bool ok = link_swap(link, ours, &offers[!roster->rank], sizeof *ours, deadline);
    for (int i = 0; ok && i < self->count; i++)
        ok = address_make(&addresses[i], addresses[i].ip, offers[LISTENER].ports[i]);
    crypto_generichash(roster->key, sizeof roster->key, (uint8_t *)offers, sizeof offers, job->key,
                       sizeof job->key);
    return ok;
}

struct mender *redial_mender(const struct roster *roster, const struct connection *lines, int count, int first_way,
                             double deadline)
{
    struct redialler *self = allocate(1, sizeof *self);
    if (self) {
        self->mender = (struct mender){
            .run = lines->dialled ? dial : answer, .interrupt = interrupt, .free = free_redialler};
        self->count = count;
        self->first_way = first_way;
        self->bell[0] = self->bell[1] = -1;
    }
    bool ok = link_agree(lines->link, self && prepare(self, roster, lines), deadline) && self &&
              trade_ports(self, roster, lines->link, deadline);
    if (self && !ok)
        free_redialler(&self->mender);
    return ok ? &self->mender : NULL;
}
