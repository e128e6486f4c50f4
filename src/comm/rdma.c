#include "comm/rdma.h"

#include "comm/rdma/verbs.h"

#ifndef YOKE_VERBS
struct link *rdma_link(const char *device, struct link *side, double deadline)
{
    link_agree(side, verbs_find(device) == DEVICE_FOUND, deadline);
    return NULL;
}

struct link *rdma_guess(const char *device, struct link *side, double deadline)
{
    return rdma_link(device, side, deadline);
}

void rdma_watch(struct link *link, struct link *side)
{
    (void)link;
    side->close(side);
}
#else
#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/link.h"
#include "comm/rdma/packet.h"

/* A driver may accept a route along which nothing arrives. So each has this long to prove itself. */
static const double TRIAL_SECONDS = 1.5, GUESS_SECONDS = 0.3;

struct offer {
    struct port_address address;
    uint32_t seed[2];
};

/* How far an attempt got. The furthest has the most telling error. */
enum progress { NOT_OPENED, NOT_CONNECTED, NOT_CROSSED };

struct attempt {
    struct offer ours, theirs;
    enum progress progress;
};

static bool cross(struct link *link, const char *device, double deadline)
{
    /* It takes a packet in each lane. */
    struct buffer message = {0};
    size_t size = packet_room(LANE_BULK) + 1;
    char *zeros = allocate(size, 1);
    enum arrival arrival =
        zeros && link_send(link, zeros, size) ? link->receive(link, &message, deadline) : LOST;
    if (arrival == LATE)
        error_set("nothing arrives through %s; check that its cable leads to the device listed for the other "
                  "end, and that both have an IPv4 address",
                  device);
    free(zeros);
    buffer_free(&message);
    return arrival == ARRIVED;
}

static bool same_routes(const struct attempt *a, const struct attempt *b)
{
    return memcmp(&a->ours.address.route, &b->ours.address.route, sizeof(struct port_route)) == 0 &&
           memcmp(&a->theirs.address.route, &b->theirs.address.route, sizeof(struct port_route)) == 0;
}

/* The ends agree after each step, so both take the same next one. */
static struct link *try_form(const char *device, struct link *side, double patience, double deadline,
                             struct attempt *attempts, int form)
{
    struct attempt *attempt = &attempts[form];
    struct offer *ours = &attempt->ours, *theirs = &attempt->theirs;
    randombytes_buf(ours->seed, sizeof ours->seed);
    struct port *port = port_open(device, form, &ours->address);
    bool ok = link_agree(side, port, deadline) && link_swap(side, ours, theirs, sizeof *ours, deadline);
    for (int earlier = 0; earlier < form; earlier++)
        ok = ok && (attempts[earlier].progress == NOT_OPENED || !same_routes(&attempts[earlier], attempt));
    if (ok)
        attempt->progress = NOT_CONNECTED;
    /* Neither sends before the other has posted its receives. */
    if (!ok || !link_agree(side, port_connect(port, &theirs->address), deadline)) {
        port_close(port);
        return NULL;
    }
    attempt->progress = NOT_CROSSED;
    uint64_t seed = (uint64_t)(ours->seed[0] ^ theirs->seed[0]) << 32 | (ours->seed[1] ^ theirs->seed[1]);
    struct link *link = port_link(port, seed);
    double trial_end = fmin(clock_now() + patience, deadline);
    if (link_agree(side, link && cross(link, device, trial_end), deadline))
        return link;
    if (link)
        link->close(link);
    return NULL;
}

static struct link *try_forms(const char *device, struct link *side, double patience, double deadline)
{
    bool ready =
        verbs_find(device) == DEVICE_FOUND && (sodium_init() >= 0 || failure("cannot start libsodium"));
    if (!link_agree(side, ready, deadline))
        return NULL;
    struct attempt attempts[PORT_FORMS] = {0};
    char reason[ERROR_CAPACITY];
    for (int form = 0, furthest = 0; form < PORT_FORMS; form++) {
        struct link *link = try_form(device, side, patience, deadline, attempts, form);
        if (link || clock_now() >= deadline)
            return link;
        if (form == 0 || attempts[form].progress > attempts[furthest].progress) {
            furthest = form;
            error_copy(reason);
        }
    }
    error_set("%s", reason);
    return NULL;
}

struct link *rdma_link(const char *device, struct link *side, double deadline)
{
    return try_forms(device, side, TRIAL_SECONDS, deadline);
}

struct link *rdma_guess(const char *device, struct link *side, double deadline)
{
    return try_forms(device, side, GUESS_SECONDS, deadline);
}

void rdma_watch(struct link *link, struct link *side)
{
    port_link_watch(link, side);
}
#endif
