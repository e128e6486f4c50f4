/* A thread that waits for a message reads the link itself, so the usual message is handed to nobody. It files
 * whatever it finds, and threads that want the same link meanwhile wait for it to do so. Only a rank that
 * forwards for others has threads of its own, one on each link, since it must read while it computes. */
#include "comm/router.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/message_queue.h"
#include "comm/rdma/cables.h"
#include "comm/string_pool.h"

enum { SILENT_CABLE_SECONDS = 9, JOIN_SECONDS = 60, LEAVE_SECONDS = 10 };

/* Waking costs more than a small message's journey. The long spin bridges a layer's work between two sums;
 * the short one is for when the peer may need this core. */
static const double LONG_SPIN = 2e-3, SHORT_SPIN = 50e-6;

static const double NAP = 0.1; /* how soon a thread that waits sees that it should stop */

/* A message in this lane is the reason why no more will come. It may be meant for every mailbox. */
enum { LANE_HANG_UP = LANES };
static const uint32_t EVERY_MAILBOX = UINT32_MAX;

struct mailbox {
    struct mailbox *next;
    uint32_t number;
    struct message_queue from[][LANES + 1];
};

struct peer {
    struct post *post;
    int arrives_by;        /* the rank whose link brings this one's messages */
    struct message_queue hung_up;  /* on every mailbox */
    bool reading, relayed; /* whether some thread reads the link, and whether that is `relay` */
    pthread_t relay;
    uint64_t heard;
};

struct post {
    struct wiring wiring;
    struct routes routes;
    int rank, size;
    double spin;
    bool forwards;
    atomic_bool stopping;

    pthread_mutex_t lock; /* guards the rest, and is never held while a link is in use */
    pthread_cond_t changed;
    struct mailbox *mailboxes;
    uint32_t mailboxes_opened;
    struct spares spares;
    uint64_t naps;
    struct saying *sayings;
    char abandonment[ERROR_CAPACITY]; /* its reason, or empty */
    struct peer peers[GROUP_MOST_RANKS];
};

/* These two need the lock. */
static struct mailbox **find_mailbox(struct post *post, uint32_t number)
{
    struct mailbox **found = &post->mailboxes;
    while (*found && (*found)->number != number)
        found = &(*found)->next;
    return found;
}

static void file(struct post *post, struct queued_message *letter)
{
    struct envelope label = letter->label;
    struct mailbox *mailbox = *find_mailbox(post, label.mailbox);
    struct message_queue *hung_up = &post->peers[label.from].hung_up;
    bool wanted = label.to == post->rank && !hung_up->first;
    post->peers[label.from].heard++;
    if (wanted && label.mailbox == EVERY_MAILBOX)
        queue_push(hung_up, letter);
    else if (wanted && mailbox)
        queue_push(&mailbox->from[label.from][label.lane], letter);
    else
        spares_return(&post->spares, letter);
}

static bool dispatch(struct post *post, struct envelope label, const void *data, size_t size)
{
    struct link *link = post->wiring.links[post->routes.next[post->rank][label.to]];
    return link->send(link, (struct iovec[]){{(void *)data, size}, {&label, sizeof label}}, 2);
}

static struct envelope hang_up_label(int from, int to, uint32_t mailbox)
{
    return (struct envelope){.mailbox = mailbox, .from = from, .to = to, .lane = LANE_HANG_UP};
}

/* A full link refuses a message and works on, so the addressee must learn of the gap. A broken one is
 * reported by the rank at its other end. */
static void forward(struct post *post, const struct queued_message *letter)
{
    if (dispatch(post, letter->label, letter->data.data, letter->data.size))
        return;
    error_add_context("rank %d could not forward its message", post->rank);
    dispatch(post, hang_up_label(letter->label.from, letter->label.to, EVERY_MAILBOX), error_message(),
             strlen(error_message()));
}

/* Hangs up for every rank whose messages came over the link, behind the last of them. */
static void report_loss(struct post *post, int neighbour)
{
    char cause[ERROR_CAPACITY], hearsay[2 * ERROR_CAPACITY];
    error_copy(cause);
    snprintf(hearsay, sizeof hearsay, "its messages come through rank %d on %s, and %s", neighbour,
             post->wiring.roster.ranks[neighbour].host, cause);
    for (int from = 0; from < post->size; from++) {
        const char *reason = from == neighbour ? cause : hearsay;
        for (int to = 0; to < post->size; to++)
            if (to != post->rank && routes_before(&post->routes, from, to, post->rank) == neighbour)
                dispatch(post, hang_up_label(from, to, EVERY_MAILBOX), reason, strlen(reason));
        struct queued_message *letter =
            post->peers[from].arrives_by == neighbour ? allocate(1, sizeof *letter) : NULL;
        if (letter) {
            buffer_append_text(&letter->data, reason);
            pthread_mutex_lock(&post->lock);
            queue_push(&post->peers[from].hung_up, letter);
            pthread_mutex_unlock(&post->lock);
        }
    }
}

static bool take_label(const struct post *post, struct queued_message *letter)
{
    struct envelope *label = &letter->label;
    if (letter->data.size < sizeof *label)
        return failure("it sent a message without a label");
    size_t size = letter->data.size - sizeof *label;
    memcpy(label, letter->data.data + size, sizeof *label);
    buffer_truncate(&letter->data, size);
    return (label->from < post->size && label->to < post->size && label->lane <= LANE_HANG_UP) ||
           failure("it sent a message with a wrong label");
}

/* Files or forwards a link's next message. The caller is the link's reader, and has the lock. */
static enum arrival read_link(struct post *post, int neighbour, double deadline)
{
    struct link *link = post->wiring.links[neighbour];
    struct queued_message *letter = spares_take(&post->spares);
    pthread_mutex_unlock(&post->lock);
    enum arrival arrival = letter ? link->receive(link, &letter->data, deadline) : LOST;
    if (arrival == ARRIVED && !take_label(post, letter))
        arrival = LOST;
    if (arrival == ARRIVED && letter->label.to != post->rank)
        forward(post, letter);
    if (arrival == LOST)
        report_loss(post, neighbour);
    pthread_mutex_lock(&post->lock);
    if (arrival == ARRIVED)
        file(post, letter);
    else if (letter)
        spares_return(&post->spares, letter);
    pthread_cond_broadcast(&post->changed);
    return arrival;
}

static void *relay(void *argument)
{
    struct peer *peer = argument;
    struct post *post = peer->post;
    pthread_mutex_lock(&post->lock);
    while (!post->stopping && read_link(post, (int)(peer - post->peers), clock_now() + NAP) != LOST)
        continue;
    pthread_mutex_unlock(&post->lock);
    return NULL;
}

/* If a rank has hung up, makes its first reason the error. */
static bool hung_up(const struct message_queue *queue)
{
    if (queue->first)
        error_set("%s", queue->first->data.data ? queue->first->data.data : "out of memory");
    return queue->first;
}

static bool is_abandoned(const struct post *post, enum lane lane)
{
    if (*post->abandonment && lane != LANE_PULSE)
        error_set("%s", post->abandonment);
    return *post->abandonment && lane != LANE_PULSE;
}

enum arrival post_receive(struct post *post, uint32_t mailbox, enum lane lane, int from, uint64_t *subject,
                          struct buffer *message, double deadline)
{
    double spin_until = fmin(clock_now() + post->spin, deadline);
    int neighbour = post->peers[from].arrives_by;
    pthread_mutex_lock(&post->lock);
    struct message_queue *queues = (*find_mailbox(post, mailbox))->from[from];
    enum arrival arrival = ARRIVED;
    for (bool idle = false; !queues[lane].first;) {
        if (is_abandoned(post, lane) || hung_up(&queues[LANE_HANG_UP]) ||
            hung_up(&post->peers[from].hung_up)) {
            arrival = LOST;
            break;
        }
        double now = clock_now();
        if (idle && now >= deadline) {
            arrival = LATE;
            break;
        }
        bool spinning = now < spin_until;
        post->naps += !spinning && now < deadline;
        if (idle && spinning) {
            pthread_mutex_unlock(&post->lock);
            sched_yield();
            pthread_mutex_lock(&post->lock);
            idle = false;
        } else if (post->peers[neighbour].reading) {
            if (!spinning && now < deadline)
                clock_await(&post->changed, &post->lock, fmin(deadline, now + NAP));
            idle = true;
        } else {
            post->peers[neighbour].reading = true;
            idle = read_link(post, neighbour, spinning ? 0 : fmin(deadline, now + NAP)) != ARRIVED;
            post->peers[neighbour].reading = false;
        }
    }
    if (arrival == ARRIVED) {
        struct queued_message *letter = queue_pop(&queues[lane]);
        *subject = letter->label.subject;
        link_hand_over(&letter->data, message);
        spares_return(&post->spares, letter);
    }
    pthread_mutex_unlock(&post->lock);
    return arrival;
}

bool post_send(struct post *post, struct mailbox_address to, enum lane lane, uint64_t subject, const void *data,
               size_t size)
{
    pthread_mutex_lock(&post->lock);
    bool gone = is_abandoned(post, lane) || hung_up(&post->peers[to.rank].hung_up);
    pthread_mutex_unlock(&post->lock);
    struct envelope label = {
        .subject = subject, .mailbox = to.mailbox, .from = post->rank, .to = to.rank, .lane = lane};
    return !gone && dispatch(post, label, data, size);
}

void post_abandon(struct post *post, const char *reason)
{
    pthread_mutex_lock(&post->lock);
    if (!*post->abandonment)
        snprintf(post->abandonment, sizeof post->abandonment, "%s", reason);
    pthread_cond_broadcast(&post->changed);
    pthread_mutex_unlock(&post->lock);
}

bool post_abandoned(struct post *post)
{
    pthread_mutex_lock(&post->lock);
    bool abandoned = is_abandoned(post, LANE_MESSAGES);
    pthread_mutex_unlock(&post->lock);
    return abandoned;
}

uint64_t post_heard(struct post *post, int from)
{
    pthread_mutex_lock(&post->lock);
    uint64_t heard = post->peers[from].heard;
    pthread_mutex_unlock(&post->lock);
    return heard;
}

uint64_t post_naps(struct post *post)
{
    pthread_mutex_lock(&post->lock);
    uint64_t naps = post->naps;
    pthread_mutex_unlock(&post->lock);
    return naps;
}

void post_hang_up(struct post *post, struct mailbox_address to, const char *reason)
{
    if (to.rank != post->rank)
        dispatch(post, hang_up_label(post->rank, to.rank, to.mailbox), reason, strlen(reason));
}

/* A rank that forwards stays until the others have left. So it must be told when they do, and must tell them
 * what its open links do not show. */
static void await_departures(struct post *post, double deadline)
{
    for (int peer = 0; peer < post->size; peer++)
        if (post->forwards || routes_pass(&post->routes, peer))
            post_hang_up(post, (struct mailbox_address){peer, EVERY_MAILBOX}, "it left the job");
    pthread_mutex_lock(&post->lock);
    for (int peer = 0; post->forwards && peer < post->size; peer++)
        while (peer != post->rank && !post->peers[peer].hung_up.first && clock_now() < deadline)
            clock_await(&post->changed, &post->lock, deadline);
    pthread_mutex_unlock(&post->lock);
}

static void free_mailbox(const struct post *post, struct mailbox *mailbox)
{
    for (int from = 0; mailbox && from < post->size; from++)
        for (int lane = 0; lane <= LANE_HANG_UP; lane++)
            queue_free(&mailbox->from[from][lane]);
    free(mailbox);
}

static void free_post(struct post *post, double deadline)
{
    post->stopping = true;
    for (int peer = 0; peer < post->size; peer++)
        if (post->peers[peer].relayed)
            pthread_join(post->peers[peer].relay, NULL);
    wiring_close(&post->wiring, deadline);
    for (int peer = 0; peer < post->size; peer++)
        queue_free(&post->peers[peer].hung_up);
    free_mailbox(post, post->mailboxes);
    queue_free(&post->spares.queue);
    sayings_free(post->sayings);
    pthread_cond_destroy(&post->changed);
    pthread_mutex_destroy(&post->lock);
    free(post);
}

bool post_open_mailbox(struct post *post, uint32_t *mailbox)
{
    struct mailbox *opened = allocate(1, sizeof *opened + post->size * sizeof *opened->from);
    if (!opened)
        return false;
    pthread_mutex_lock(&post->lock);
    *mailbox = opened->number = post->mailboxes_opened++;
    opened->next = post->mailboxes;
    post->mailboxes = opened;
    pthread_mutex_unlock(&post->lock);
    return true;
}

void post_close_mailbox(struct post *post, uint32_t mailbox, const struct mailbox_address *places, int count)
{
    pthread_mutex_lock(&post->lock);
    bool others = post->mailboxes->next;
    pthread_mutex_unlock(&post->lock);
    /* Closing the links says as much. Once the mailbox is gone, another thread may free the post. */
    for (int i = 0; others && i < count; i++)
        post_hang_up(post, places[i], "it left the group");

    pthread_mutex_lock(&post->lock);
    struct mailbox **found = find_mailbox(post, mailbox), *closed = *found;
    *found = closed ? closed->next : NULL;
    free_mailbox(post, closed);
    others = post->mailboxes;
    double deadline = clock_now() + (*post->abandonment ? 0 : LEAVE_SECONDS);
    pthread_mutex_unlock(&post->lock);
    if (others)
        return;
    await_departures(post, deadline);
    free_post(post, deadline);
}

static bool start(struct post *post, double deadline)
{
    const struct roster *roster = &post->wiring.roster;
    post->rank = roster->rank;
    post->size = roster->size;
    uint32_t first;
    if (!routes_learn(&post->routes, &post->wiring, deadline) || !post_open_mailbox(post, &first))
        return false;
    size_t neighbours = roster_count_local(roster, post->size);
    post->spin = post->size > 1 && neighbours <= system_cores() ? LONG_SPIN : SHORT_SPIN;
    post->forwards = routes_pass(&post->routes, post->rank);
    for (int rank = 0; rank < post->size; rank++)
        post->peers[rank] = (struct peer){
            .post = post, .arrives_by = routes_before(&post->routes, rank, post->rank, post->rank)};
    for (int rank = 0; post->forwards && rank < post->size; rank++) {
        struct peer *peer = &post->peers[rank];
        peer->reading = post->wiring.links[rank];
        if (peer->reading && !(peer->relayed = system_start_thread(&peer->relay, relay, peer)))
            return false;
    }
    return true;
}

static struct post *make(bool alone, const char *backend, const struct invitation *invitation, double seconds)
{
    struct post *post = allocate(1, sizeof *post);
    if (!post)
        return NULL;
    pthread_mutex_init(&post->lock, NULL);
    pthread_cond_init(&post->changed, NULL);
    if (alone)
        roster_of_one(&post->wiring.roster);
    if ((alone || wiring_open(&post->wiring, backend, invitation, seconds)) &&
        start(post, clock_now() + seconds))
        return post;
    char cause[ERROR_CAPACITY];
    error_copy(cause);
    free_post(post, clock_now() + (invitation ? 0 : LEAVE_SECONDS));
    error_set("%s", cause);
    return NULL;
}

struct post *post_join(const char *backend)
{
    return make(false, backend, NULL, JOIN_SECONDS);
}

/* Invited ranks start together, so they need only the time to try their cables. */
struct post *post_accept(const struct invitation *invitation)
{
    double seconds;
    if (!roster_read_timeout(&seconds))
        return NULL;
    int size = (int)json_array_size(invitation->addresses);
    for (int peer = 0; peer < size; peer++)
        seconds += 1 + SILENT_CABLE_SECONDS * cables_count(invitation->cables, 0, peer);
    return make(false, invitation->backend, invitation, seconds);
}

struct post *post_alone(void)
{
    return make(true, NULL, NULL, 0);
}

const struct roster *post_roster(const struct post *post)
{
    return &post->wiring.roster;
}

const struct routes *post_routes(const struct post *post)
{
    return &post->routes;
}

const char *post_describe(struct post *post, int peer)
{
    if (peer == post->rank)
        return "this rank";
    struct buffer text = {0};
    int next = post->routes.next[post->rank][peer];
    if (next != peer)
        buffer_print(&text, "forwarded by rank %d, over ", next);
    wiring_describe(&post->wiring, next, &text);
    pthread_mutex_lock(&post->lock);
    const char *kept = text.failed ? NULL : sayings_keep(&post->sayings, text.data);
    pthread_mutex_unlock(&post->lock);
    buffer_free(&text);
    return kept ? kept : "out of memory";
}
