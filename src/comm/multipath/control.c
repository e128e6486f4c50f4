/* The reconnectors' words pass the program's messages, which may wait unread. Each goes over every path, and
 * is never sent again: a talk that stalls is given up, and another is begun. */
#include <math.h>

#include "base/system.h"
#include "comm/multipath/internal.h"

static const double NAP = 2e-3;

static bool say(struct link *link, const struct iovec *parts, int count)
{
    struct path_control *talk = (struct path_control *)link;
    struct multipath *multipath = talk->multipath;
    struct trailer trailer = {
        .number = talk->said++, .call = talk->call, .stripe_buffer = STRIPE_BUFFER_TALK};
    pthread_mutex_lock(&multipath->outgoing.lock);
    for (int path = 0; path < multipath->count; path++)
        multipath_transmit(multipath, path, parts, count, trailer);
    pthread_mutex_unlock(&multipath->outgoing.lock);
    return true;
}

static enum arrival listen_for_words(struct link *link, struct buffer *message, double deadline)
{
    struct path_control *talk = (struct path_control *)link;
    struct multipath *multipath = talk->multipath;
    enum arrival arrival = LATE;
    do {
        incoming_sweep(multipath, UINT32_MAX);
        pthread_mutex_lock(&multipath->lock);
        if (multipath->ended || talk->call != talk->latest_call) {
            error_set("the talk is over");
            arrival = LOST;
        } else if (talk->read < talk->heard) {
            link_hand_over(&talk->words[talk->read++ % TALK_DEPTH], message);
            arrival = ARRIVED;
        } else {
            clock_await(&multipath->changed, &multipath->lock, fmin(deadline, clock_now() + NAP));
        }
        pthread_mutex_unlock(&multipath->lock);
    } while (arrival == LATE && clock_now() < deadline);
    return arrival;
}

void talk_start(struct multipath *multipath)
{
    multipath->talk =
        (struct path_control){.link = {.send = say, .receive = listen_for_words}, .multipath = multipath};
}

void talk_hear(struct multipath *multipath, const struct trailer *trailer, struct buffer *words)
{
    struct path_control *talk = &multipath->talk;
    if (trailer->call > talk->latest_call) {
        talk->latest_call = trailer->call;
        talk->heard = talk->read = 0;
    }
    if (trailer->call == talk->latest_call && trailer->number == talk->heard &&
        talk->heard - talk->read < TALK_DEPTH)
        link_hand_over(words, &talk->words[talk->heard++ % TALK_DEPTH]);
    pthread_cond_broadcast(&multipath->changed);
}

struct link *multipath_call(struct multipath *multipath)
{
    struct path_control *talk = &multipath->talk;
    pthread_mutex_lock(&multipath->lock);
    talk->call = ++talk->latest_call;
    talk->said = talk->heard = talk->read = 0;
    pthread_mutex_unlock(&multipath->lock);
    return &talk->link;
}

struct link *multipath_answer(struct multipath *multipath)
{
    struct path_control *talk = &multipath->talk;
    pthread_mutex_lock(&multipath->lock);
    while (!multipath->ended && talk->call == talk->latest_call)
        clock_await(&multipath->changed, &multipath->lock, INFINITY);
    talk->call = talk->latest_call;
    talk->said = 0;
    pthread_mutex_unlock(&multipath->lock);
    return multipath->ended ? NULL : &talk->link;
}
