#include "comm/rdma.h"

#include <math.h>

#include "comm/rdma/verbs.h"

/* A driver may accept a route along which nothing arrives. So each has this long to prove itself. */
static const double LONGEST_TRIAL = 1.5;

struct rdma_cable rdma_cable(const char *device, double timeout)
{
    return (struct rdma_cable){device, timeout, fmin(fmax(timeout / 4, RDMA_BRIEF_TRIAL), LONGEST_TRIAL), -1,
                               NULL};
}

#ifndef YOKE_VERBS
struct link *rdma_open(struct rdma_cable *cable, struct link *side, double deadline)
{
    link_agree(side, verbs_find(cable->device) == DEVICE_FOUND, deadline);
    return NULL;
}

int rdma_proxy_main(const char *device)
{
    return verbs_find(device) != DEVICE_FOUND;
}
#else
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/link.h"
#include "comm/rdma/packet.h"

static const double NAP = 0.05; /* how soon a trial sees that it is called off */

struct rdma_offer {
    struct port_address address;
    uint32_t seed[2];
};

/* How far an attempt got. The furthest has the most telling error. */
enum rdma_progress { NOT_OPENED, NOT_CONNECTED, NOT_CROSSED };

struct rdma_attempt {
    struct rdma_offer ours, theirs;
    enum rdma_progress progress;
};

static bool is_over(const struct rdma_cable *cable, double deadline)
{
    return clock_now() >= deadline || (cable->called_off && *cable->called_off);
}

static bool cross(struct link *link, const struct rdma_cable *cable, double deadline)
{
    /* It takes a packet in each lane. */
    struct buffer message = {0};
    size_t size = packet_room(LANE_BULK) + 1;
    char *zeros = allocate(size, 1);
    enum arrival arrival = zeros && link_send(link, zeros, size) ? LATE : LOST;
    while (arrival == LATE && !is_over(cable, deadline))
        arrival = link->receive(link, &message, fmin(deadline, clock_now() + NAP));
    if (arrival == LATE)
        error_set("nothing arrives through %s; check that its cable leads to the device listed for the other "
                  "end, and that both have an IPv4 address",
                  cable->device);
    free(zeros);
    buffer_free(&message);
    return arrival == ARRIVED;
}

static bool same_routes(const struct rdma_attempt *a, const struct rdma_attempt *b)
{
    return memcmp(&a->ours.address.route, &b->ours.address.route, sizeof(struct port_route)) == 0 &&
           memcmp(&a->theirs.address.route, &b->theirs.address.route, sizeof(struct port_route)) == 0;
}

/* The ends agree after each step, so both take the same next one. */
static struct link *try_form(const struct rdma_cable *cable, struct link *side, double deadline,
                             struct rdma_attempt *attempts, int form)
{
    struct rdma_attempt *attempt = &attempts[form];
    struct rdma_offer *ours = &attempt->ours, *theirs = &attempt->theirs;
    randombytes_buf(ours->seed, sizeof ours->seed);
    struct port *port = port_open(cable->device, form, &ours->address);
    bool ok = link_agree(side, port, deadline) && link_swap(side, ours, theirs, sizeof *ours, deadline);
    for (int earlier = 0; earlier < form; earlier++)
        ok = ok && (attempts[earlier].progress == NOT_OPENED || !same_routes(&attempts[earlier], attempt));
    if (ok)
        attempt->progress = NOT_CONNECTED;
    /* Neither sends before the other has posted its receives. */
    if (!ok || !link_agree(side, port_connect(port, &theirs->address), deadline)) {
        port_close(port, false);
        return NULL;
    }
    attempt->progress = NOT_CROSSED;
    uint64_t seed = (uint64_t)(ours->seed[0] ^ theirs->seed[0]) << 32 | (ours->seed[1] ^ theirs->seed[1]);
    struct link *link = port_link(port, seed, cable->timeout);
    double trial_end = fmin(clock_now() + cable->trial, deadline);
    if (link_agree(side, link && cross(link, cable, trial_end), deadline))
        return link;
    if (link)
        link->close(link);
    return NULL;
}

struct link *rdma_open(struct rdma_cable *cable, struct link *side, double deadline)
{
    bool ready = sodium_init() >= 0 || failure("cannot start libsodium");
    int forms[2] = {cable->form, -1};
    if (!link_agree(side, ready, deadline) || !link_swap(side, forms, forms + 1, sizeof *forms, deadline))
        return NULL;
    struct rdma_attempt attempts[PORT_FORMS] = {0};
    if (forms[0] >= 0 && forms[0] == forms[1])
        return try_form(cable, side, deadline, attempts, cable->form);
    char reason[ERROR_CAPACITY];
    for (int form = 0, furthest = 0; form < PORT_FORMS; form++) {
        struct link *link = try_form(cable, side, deadline, attempts, form);
        cable->form = link ? form : -1;
        if (link || is_over(cable, deadline))
            return link;
        if (form == 0 || attempts[form].progress > attempts[furthest].progress) {
            furthest = form;
            error_copy(reason);
        }
    }
    error_set("%s", reason);
    return NULL;
}
#endif
