/* The menders' words pass the program's messages, which may wait unread. Each goes over every way, and is
 * never sent again: a talk that stalls is given up, and another is begun. */
#include <math.h>

#include "base/system.h"
#include "comm/multipath/internal.h"

static const double NAP = 2e-3;

static bool say(struct link *link, const struct iovec *parts, int count)
{
    struct path_control *talk = (struct path_control *)link;
    struct multipath *bond = talk->bond;
    struct trailer trailer = {.number = talk->said++, .call = talk->call, .parcel = PARCEL_TALK};
    pthread_mutex_lock(&bond->outgoing.lock);
    for (int way = 0; way < bond->count; way++)
        bond_transmit(bond, way, parts, count, trailer);
    pthread_mutex_unlock(&bond->outgoing.lock);
    return true;
}

static enum arrival listen_for_words(struct link *link, struct buffer *message, double deadline)
{
    struct path_control *talk = (struct path_control *)link;
    struct multipath *bond = talk->bond;
    enum arrival arrival = LATE;
    do {
        incoming_sweep(bond, UINT32_MAX);
        pthread_mutex_lock(&bond->lock);
        if (bond->ended || talk->call != talk->latest_call) {
            error_set("the talk is over");
            arrival = LOST;
        } else if (talk->read < talk->heard) {
            link_hand_over(&talk->words[talk->read++ % TALK_DEPTH], message);
            arrival = ARRIVED;
        } else {
            clock_await(&bond->changed, &bond->lock, fmin(deadline, clock_now() + NAP));
        }
        pthread_mutex_unlock(&bond->lock);
    } while (arrival == LATE && clock_now() < deadline);
    return arrival;
}

void talk_start(struct multipath *bond)
{
    bond->talk = (struct path_control){.link = {.send = say, .receive = listen_for_words}, .bond = bond};
}

void talk_hear(struct multipath *bond, const struct trailer *trailer, struct buffer *words)
{
    struct path_control *talk = &bond->talk;
    if (trailer->call > talk->latest_call) {
        talk->latest_call = trailer->call;
        talk->heard = talk->read = 0;
    }
    if (trailer->call == talk->latest_call && trailer->number == talk->heard &&
        talk->heard - talk->read < TALK_DEPTH)
        link_hand_over(words, &talk->words[talk->heard++ % TALK_DEPTH]);
    pthread_cond_broadcast(&bond->changed);
}

struct link *bond_call(struct multipath *bond)
{
    struct path_control *talk = &bond->talk;
    pthread_mutex_lock(&bond->lock);
    talk->call = ++talk->latest_call;
    talk->said = talk->heard = talk->read = 0;
    pthread_mutex_unlock(&bond->lock);
    return &talk->link;
}

struct link *bond_answer(struct multipath *bond)
{
    struct path_control *talk = &bond->talk;
    pthread_mutex_lock(&bond->lock);
    while (!bond->ended && talk->call == talk->latest_call)
        clock_await(&bond->changed, &bond->lock, INFINITY);
    talk->call = talk->latest_call;
    talk->said = 0;
    pthread_mutex_unlock(&bond->lock);
    return bond->ended ? NULL : &talk->link;
}
