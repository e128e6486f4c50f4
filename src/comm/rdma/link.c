/* Whoever holds the lock moves the link on. While the program's threads call, they do it, and a small message
 * is handed to nobody. When they compute or sleep, a sender thread does, so that reports, repeats and
 * waiting data never depend on the program. The sender also keeps the time. */
#include "comm/rdma/link.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/retransmit.h"

/* Each end speaks in every second beat at least. Beats are counted, not timed, so that a job can be
 * suspended. */
static const double LONGEST_BEAT = 0.2;
enum { BEATS_A_TIMEOUT = 20 };

static const double DOZE = 2e-3; /* how soon the sender notices that the program has stopped calling */

/* Without completion events the sender looks again and again, and ever less often: a message is then late by
 * this share of the quiet before it. */
static const double NAP_SHARE = 1.0 / 32, SHORTEST_NAP = 20e-6;

static const double GOODBYE_SECONDS = 0.1;
enum { GOODBYES = 3, LOCK_SPINS = 200 };

struct cable {
    struct link link;
    pthread_t sender;
    bool has_sender;
    _Atomic uint64_t heard; /* packets */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t arrived, needed;
    bool polled;   /* by the program, since the sender last looked */
    bool sleeping; /* a receiver waits for `arrived` */
    bool closing, discarding;
    char loss[ERROR_CAPACITY]; /* empty while the link works */

    struct port *port;
    struct reassembly reassembly;
    struct retransmit retransmit;
    int silent_beats;
    uint64_t completions;
};

static void lock(struct cable *cable)
{
    for (int i = 0; i < LOCK_SPINS; i++) {
        if (pthread_mutex_trylock(&cable->lock) == 0)
            return;
        system_relax();
    }
    pthread_mutex_lock(&cable->lock);
}

/* Makes this thread's error the link's for good. */
static void lose(struct cable *cable)
{
    if (!*cable->loss)
        error_copy(cable->loss);
    retransmit_free(&cable->retransmit);
    pthread_cond_signal(&cable->arrived);
}

/* A damaged packet is as good as lost. */
static bool take_packet(void *context, enum rdma_lane lane, const void *data)
{
    struct cable *cable = context;
    const struct packet *packet = data;
    if (packet->size > packet_room(lane) ||
        packet->checksum != packet_sum(packet, packet_sum_data(packet, cable->retransmit.seed)))
        return true;
    cable->silent_beats = 0;
    atomic_fetch_add_explicit(&cable->heard, 1, memory_order_relaxed);
    retransmit_hear(&cable->retransmit, &packet->report);
    if (packet->kind == PACKET_GOODBYE)
        return failure(LINK_CLOSED);
    return packet->kind != PACKET_DATA || reassembly_add(&cable->reassembly, lane, packet);
}

static void discard(struct cable *cable)
{
    struct buffer unwanted = {0};
    while (reassembly_ready(&cable->reassembly))
        reassembly_take(&cable->reassembly, &unwanted);
    buffer_free(&unwanted);
}

static bool report(struct cable *cable, bool idle)
{
    return !reassembly_owes(&cable->reassembly, cable->port, idle) ||
           retransmit_note(&cable->retransmit, PACKET_NOTE);
}

/* Returns whether anything had completed. */
static bool advance(struct cable *cable)
{
    int count = *cable->loss ? 0 : port_poll(cable->port, take_packet, cable);
    if (count == 0)
        return false;
    if (cable->discarding)
        discard(cable);
    if (count < 0 || !retransmit_flush(&cable->retransmit) || !report(cable, false))
        lose(cable);
    if (cable->sleeping && reassembly_ready(&cable->reassembly))
        pthread_cond_signal(&cable->arrived);
    cable->completions++;
    return true;
}

static double beat_seconds(const struct cable *cable)
{
    return fmin(cable->retransmit.timeout / BEATS_A_TIMEOUT, LONGEST_BEAT);
}

static bool beat(struct cable *cable)
{
    if (cable->silent_beats++ * beat_seconds(cable) > cable->retransmit.timeout)
        return failure("nothing has come through %s for %g s; check that cable and that host",
                       port_device(cable->port), cable->retransmit.timeout);
    bool ok = cable->retransmit.spoke || retransmit_note(&cable->retransmit, PACKET_NOTE);
    cable->retransmit.spoke = false;
    return ok;
}

static void *attend(void *argument)
{
    struct cable *cable = argument;
    double beat_time = clock_now() + beat_seconds(cable), busy_time = 0;
    uint64_t completions = 0;
    pthread_mutex_lock(&cable->lock);
    while (!cable->closing && !*cable->loss) {
        bool needed = cable->sleeping || !cable->polled;
        cable->polled = false;
        /* Armed first, or a completion could slip in unannounced. */
        bool armed = needed && port_arm(cable->port);
        bool more = advance(cable);
        if (*cable->loss)
            break;
        double now = clock_now();
        busy_time = cable->completions != completions ? now : busy_time;
        completions = cable->completions;
        bool beating = now >= beat_time;
        double wake = beat_time = beating ? now + beat_seconds(cable) : beat_time;
        if (!retransmit_check_time(&cable->retransmit, now, &wake) || !report(cable, !more) ||
            (beating && !beat(cable))) {
            lose(cable);
        } else if (needed && (more || armed)) {
            pthread_mutex_unlock(&cable->lock);
            if (more)
                sched_yield();
            else
                port_wait(cable->port, wake);
            pthread_mutex_lock(&cable->lock);
        } else {
            double nap = needed ? fmin(fmax((now - busy_time) * NAP_SHARE, SHORTEST_NAP), DOZE) : DOZE;
            clock_await(&cable->needed, &cable->lock, fmin(wake, now + nap));
        }
    }
    pthread_mutex_unlock(&cable->lock);
    return NULL;
}

static bool cable_send(struct link *link, const struct iovec *parts, int count)
{
    struct cable *cable = (struct cable *)link;
    struct retransmit *retransmit = &cable->retransmit;
    size_t size = parts_size(parts, count), offset = 0;
    lock(cable);
    bool room = link_has_room(retransmit->waiting, size);
    /* The wire is kept busy while the rest is copied. */
    for (bool first = true; room && !*cable->loss && (first || offset < size); first = false) {
        if (!retransmit_add(retransmit, parts, count, &offset))
            lose(cable);
        else if (retransmit->first)
            advance(cable);
    }
    if (retransmit->first) {
        cable->polled = false;
        pthread_cond_signal(&cable->needed);
    }
    bool ok = *cable->loss ? failure("%s", cable->loss) : room;
    pthread_mutex_unlock(&cable->lock);
    return ok;
}

static enum arrival cable_receive(struct link *link, struct buffer *message, double deadline)
{
    struct cable *cable = (struct cable *)link;
    lock(cable);
    cable->polled = true;
    while (!reassembly_ready(&cable->reassembly) && advance(cable))
        continue;
    while (!reassembly_ready(&cable->reassembly) && !*cable->loss && deadline > 0 && clock_now() < deadline) {
        cable->sleeping = true;
        pthread_cond_signal(&cable->needed);
        clock_await(&cable->arrived, &cable->lock, deadline);
        cable->sleeping = false;
    }
    enum arrival arrival = reassembly_ready(&cable->reassembly) ? ARRIVED : *cable->loss ? LOST : LATE;
    if (arrival == LOST)
        error_set("%s", cable->loss);
    if (arrival == ARRIVED)
        reassembly_take(&cable->reassembly, message);
    if (arrival == ARRIVED && !*cable->loss && !report(cable, false))
        lose(cable);
    pthread_mutex_unlock(&cable->lock);
    return arrival;
}

/* The sender does the work, which leaves this thread's error as it is. */
static bool cable_settle(struct link *link)
{
    struct cable *cable = (struct cable *)link;
    lock(cable);
    cable->discarding = true;
    discard(cable);
    bool done = *cable->loss || retransmit_empty(&cable->retransmit);
    pthread_mutex_unlock(&cable->lock);
    return done;
}

static bool ignore_packet(void *context, enum rdma_lane lane, const void *data)
{
    (void)context, (void)lane, (void)data;
    return true;
}

/* Goodbyes carry the last report. Nothing answers them, so there are several. Their completions also end the
 * sender's wait. */
static void say_goodbye(struct cable *cable)
{
    double deadline = clock_now() + GOODBYE_SECONDS;
    bool ok = true;
    for (int said = 0; ok && (said < GOODBYES || port_sending(cable->port)) && clock_now() < deadline;) {
        cable->retransmit.spoke = false;
        ok = port_poll(cable->port, ignore_packet, NULL) >= 0 &&
             (said == GOODBYES || retransmit_note(&cable->retransmit, PACKET_GOODBYE));
        said += cable->retransmit.spoke;
        sched_yield();
    }
}

static void cable_close(struct link *link)
{
    struct cable *cable = (struct cable *)link;
    struct saved_error saved = error_save();
    lock(cable);
    cable->closing = true;
    if (!*cable->loss)
        say_goodbye(cable);
    pthread_cond_signal(&cable->needed);
    pthread_mutex_unlock(&cable->lock);
    if (cable->has_sender)
        pthread_join(cable->sender, NULL);
    port_close(cable->port, *cable->loss && strcmp(cable->loss, LINK_CLOSED) != 0);
    reassembly_free(&cable->reassembly);
    retransmit_free(&cable->retransmit);
    pthread_cond_destroy(&cable->arrived);
    pthread_cond_destroy(&cable->needed);
    pthread_mutex_destroy(&cable->lock);
    free(cable);
    error_restore(&saved);
}

static uint64_t cable_heard(struct link *link)
{
    return ((struct cable *)link)->heard;
}

struct link *port_link(struct port *port, uint64_t seed, double timeout)
{
    struct cable *cable = allocate(1, sizeof *cable);
    if (!cable) {
        port_close(port, false);
        return NULL;
    }
    cable->link = (struct link){cable_send, cable_receive, cable_settle, cable_close, cable_heard};
    cable->port = port;
    cable->retransmit =
        (struct retransmit){.port = port, .reassembly = &cable->reassembly, .seed = seed, .timeout = timeout};
    pthread_mutex_init(&cable->lock, NULL);
    pthread_cond_init(&cable->arrived, NULL);
    pthread_cond_init(&cable->needed, NULL);
    cable->has_sender = system_start_thread(&cable->sender, attend, cable);
    if (cable->has_sender)
        return &cable->link;
    cable_close(&cable->link);
    return NULL;
}
