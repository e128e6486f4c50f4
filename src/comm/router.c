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

/* Waking costs more than a small message's transfer. The long spin bridges a layer's work between two
 * sums; the short one is for when the peer may need this core. */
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
    struct router *router;
    int arrives_by;               /* the rank whose link brings this one's messages */
    struct message_queue hung_up; /* on every mailbox */
    bool reading, relayed;        /* whether some thread reads the link, and whether that is `relay` */
    pthread_t relay;
    uint64_t heard;
};

struct router {
    struct link_setup link_setup;
    struct routes routes;
    int rank, size;
    double spin;
    bool forwards;
    atomic_bool stopping, lost_any;

    pthread_mutex_t lock; /* guards the rest, and is never held while a link is in use */
    pthread_cond_t changed;
    struct mailbox *mailboxes;
    uint32_t mailboxes_opened;
    struct free_list free_list;
    uint64_t naps;
    struct pooled_string *pooled_strings;
    char abandonment[ERROR_CAPACITY]; /* its reason, or empty */
    struct peer peers[GROUP_MOST_RANKS];
};

/* These two need the lock. */
static struct mailbox **find_mailbox(struct router *router, uint32_t number)
{
    struct mailbox **found = &router->mailboxes;
    while (*found && (*found)->number != number)
        found = &(*found)->next;
    return found;
}

static void file(struct router *router, struct queued_message *queued_message)
{
    struct envelope label = queued_message->label;
    struct mailbox *mailbox = *find_mailbox(router, label.mailbox);
    struct message_queue *hung_up = &router->peers[label.from].hung_up;
    bool wanted = label.to == router->rank && !hung_up->first;
    router->peers[label.from].heard++;
    if (wanted && label.mailbox == EVERY_MAILBOX)
        queue_push(hung_up, queued_message);
    else if (wanted && mailbox)
        queue_push(&mailbox->from[label.from][label.lane], queued_message);
    else
        free_list_return(&router->free_list, queued_message);
}

static bool dispatch(struct router *router, struct envelope label, const void *data, size_t size)
{
    struct link *link = router->link_setup.links[router->routes.next[router->rank][label.to]];
    return link->send(link, (struct iovec[]){{(void *)data, size}, {&label, sizeof label}}, 2);
}

static struct envelope hang_up_label(int from, int to, uint32_t mailbox)
{
    return (struct envelope){.mailbox = mailbox, .from = from, .to = to, .lane = LANE_HANG_UP};
}

/* A full link refuses a message and works on, so the addressee must learn of the gap. A broken one is
 * reported by the rank at its other end. */
static void forward(struct router *router, const struct queued_message *queued_message)
{
    if (dispatch(router, queued_message->label, queued_message->data.data, queued_message->data.size))
        return;
    error_add_context("rank %d could not forward its message", router->rank);
    dispatch(router, hang_up_label(queued_message->label.from, queued_message->label.to, EVERY_MAILBOX),
             error_message(), strlen(error_message()));
}

/* Hangs up for every rank whose messages came over the link, behind the last of them. */
static void report_loss(struct router *router, int neighbour)
{
    char cause[ERROR_CAPACITY], hearsay[2 * ERROR_CAPACITY];
    error_copy(cause);
    snprintf(hearsay, sizeof hearsay, "its messages come through rank %d on %s, and %s", neighbour,
             router->link_setup.job_env.ranks[neighbour].host, cause);
    for (int from = 0; from < router->size; from++) {
        const char *reason = from == neighbour ? cause : hearsay;
        for (int to = 0; to < router->size; to++)
            if (to != router->rank && routes_before(&router->routes, from, to, router->rank) == neighbour)
                dispatch(router, hang_up_label(from, to, EVERY_MAILBOX), reason, strlen(reason));
        struct queued_message *queued_message =
            router->peers[from].arrives_by == neighbour ? allocate(1, sizeof *queued_message) : NULL;
        if (queued_message) {
            buffer_append_text(&queued_message->data, reason);
            pthread_mutex_lock(&router->lock);
            queue_push(&router->peers[from].hung_up, queued_message);
            pthread_mutex_unlock(&router->lock);
        }
    }
}

static bool take_label(const struct router *router, struct queued_message *queued_message)
{
    struct envelope *label = &queued_message->label;
    if (queued_message->data.size < sizeof *label)
        return failure("it sent a message without a label");
    size_t size = queued_message->data.size - sizeof *label;
    memcpy(label, queued_message->data.data + size, sizeof *label);
    buffer_truncate(&queued_message->data, size);
    return (label->from < router->size && label->to < router->size && label->lane <= LANE_HANG_UP) ||
           failure("it sent a message with a wrong label");
}

/* Files or forwards a link's next message. The caller is the link's reader, and has the lock. */
static enum arrival read_link(struct router *router, int neighbour, double deadline)
{
    struct link *link = router->link_setup.links[neighbour];
    struct queued_message *queued_message = free_list_take(&router->free_list);
    pthread_mutex_unlock(&router->lock);
    enum arrival arrival = queued_message ? link->receive(link, &queued_message->data, deadline) : LOST;
    if (arrival == ARRIVED && !take_label(router, queued_message))
        arrival = LOST;
    if (arrival == ARRIVED && queued_message->label.to != router->rank)
        forward(router, queued_message);
    if (arrival == LOST)
        report_loss(router, neighbour);
    pthread_mutex_lock(&router->lock);
    if (arrival == ARRIVED)
        file(router, queued_message);
    else if (queued_message)
        free_list_return(&router->free_list, queued_message);
    pthread_cond_broadcast(&router->changed);
    return arrival;
}

static void *relay(void *argument)
{
    struct peer *peer = argument;
    struct router *router = peer->router;
    pthread_mutex_lock(&router->lock);
    while (!router->stopping && read_link(router, (int)(peer - router->peers), clock_now() + NAP) != LOST)
        continue;
    pthread_mutex_unlock(&router->lock);
    return NULL;
}

/* If a rank has hung up, makes its first reason the error. */
static bool hung_up(const struct message_queue *queue)
{
    if (queue->first)
        error_set("%s", queue->first->data.data ? queue->first->data.data : "out of memory");
    return queue->first;
}

static bool is_abandoned(const struct router *router, enum lane lane)
{
    if (*router->abandonment && lane != LANE_HEARTBEAT)
        error_set("%s", router->abandonment);
    return *router->abandonment && lane != LANE_HEARTBEAT;
}

enum arrival router_receive(struct router *router, uint32_t mailbox, enum lane lane, int from,
                            uint64_t *subject, struct buffer *message, double deadline)
{
    double spin_until = fmin(clock_now() + router->spin, deadline);
    int neighbour = router->peers[from].arrives_by;
    pthread_mutex_lock(&router->lock);
    struct message_queue *queues = (*find_mailbox(router, mailbox))->from[from];
    enum arrival arrival = ARRIVED;
    for (bool idle = false; !queues[lane].first;) {
        if (is_abandoned(router, lane) || hung_up(&queues[LANE_HANG_UP]) ||
            hung_up(&router->peers[from].hung_up)) {
            arrival = LOST;
            router->lost_any = true;
            break;
        }
        double now = clock_now();
        if (idle && now >= deadline) {
            arrival = LATE;
            break;
        }
        bool spinning = now < spin_until;
        router->naps += !spinning && now < deadline;
        if (idle && spinning) {
            pthread_mutex_unlock(&router->lock);
            sched_yield();
            pthread_mutex_lock(&router->lock);
            idle = false;
        } else if (router->peers[neighbour].reading) {
            if (!spinning && now < deadline)
                clock_await(&router->changed, &router->lock, fmin(deadline, now + NAP));
            idle = true;
        } else {
            router->peers[neighbour].reading = true;
            idle = read_link(router, neighbour, spinning ? 0 : fmin(deadline, now + NAP)) != ARRIVED;
            router->peers[neighbour].reading = false;
        }
    }
    if (arrival == ARRIVED) {
        struct queued_message *queued_message = queue_pop(&queues[lane]);
        *subject = queued_message->label.subject;
        link_hand_over(&queued_message->data, message);
        free_list_return(&router->free_list, queued_message);
    }
    pthread_mutex_unlock(&router->lock);
    return arrival;
}

bool post_send(struct router *router, struct mailbox_address to, enum lane lane, uint64_t subject,
               const void *data, size_t size)
{
    pthread_mutex_lock(&router->lock);
    bool gone = is_abandoned(router, lane) || hung_up(&router->peers[to.rank].hung_up);
    pthread_mutex_unlock(&router->lock);
    struct envelope label = {
        .subject = subject, .mailbox = to.mailbox, .from = router->rank, .to = to.rank, .lane = lane};
    if (!gone && dispatch(router, label, data, size))
        return true;
    router->lost_any = true;
    return false;
}

bool router_lost_any(const struct router *router)
{
    return router->lost_any;
}

void router_abandon(struct router *router, const char *reason)
{
    router->lost_any = true;
    pthread_mutex_lock(&router->lock);
    if (!*router->abandonment)
        snprintf(router->abandonment, sizeof router->abandonment, "%s", reason);
    pthread_cond_broadcast(&router->changed);
    pthread_mutex_unlock(&router->lock);
}

bool router_abandoned(struct router *router)
{
    pthread_mutex_lock(&router->lock);
    bool abandoned = is_abandoned(router, LANE_MESSAGES);
    pthread_mutex_unlock(&router->lock);
    return abandoned;
}

uint64_t router_heard(struct router *router, int from)
{
    pthread_mutex_lock(&router->lock);
    uint64_t heard = router->peers[from].heard;
    pthread_mutex_unlock(&router->lock);
    return heard;
}

uint64_t router_naps(struct router *router)
{
    pthread_mutex_lock(&router->lock);
    uint64_t naps = router->naps;
    pthread_mutex_unlock(&router->lock);
    return naps;
}

void router_hang_up(struct router *router, struct mailbox_address to, const char *reason)
{
    if (to.rank != router->rank)
        dispatch(router, hang_up_label(router->rank, to.rank, to.mailbox), reason, strlen(reason));
}

/* A rank that forwards stays until the others have left. So it must be told when they do, and must tell them
 * what its open links do not show. */
static void await_departures(struct router *router, double deadline)
{
    for (int peer = 0; peer < router->size; peer++)
        if (router->forwards || routes_pass(&router->routes, peer))
            router_hang_up(router, (struct mailbox_address){peer, EVERY_MAILBOX}, "it left the job");
    pthread_mutex_lock(&router->lock);
    for (int peer = 0; router->forwards && peer < router->size; peer++)
        while (peer != router->rank && !router->peers[peer].hung_up.first && clock_now() < deadline)
            clock_await(&router->changed, &router->lock, deadline);
    pthread_mutex_unlock(&router->lock);
}

static void free_mailbox(const struct router *router, struct mailbox *mailbox)
{
    for (int from = 0; mailbox && from < router->size; from++)
        for (int lane = 0; lane <= LANE_HANG_UP; lane++)
            queue_free(&mailbox->from[from][lane]);
    free(mailbox);
}

static void free_router(struct router *router, double deadline)
{
    router->stopping = true;
    for (int peer = 0; peer < router->size; peer++)
        if (router->peers[peer].relayed)
            pthread_join(router->peers[peer].relay, NULL);
    link_setup_close(&router->link_setup, deadline);
    for (int peer = 0; peer < router->size; peer++)
        queue_free(&router->peers[peer].hung_up);
    free_mailbox(router, router->mailboxes);
    queue_free(&router->free_list.queue);
    string_pool_free(router->pooled_strings);
    pthread_cond_destroy(&router->changed);
    pthread_mutex_destroy(&router->lock);
    free(router);
}

bool router_open_mailbox(struct router *router, uint32_t *mailbox)
{
    struct mailbox *opened = allocate(1, sizeof *opened + router->size * sizeof *opened->from);
    if (!opened)
        return false;
    pthread_mutex_lock(&router->lock);
    *mailbox = opened->number = router->mailboxes_opened++;
    opened->next = router->mailboxes;
    router->mailboxes = opened;
    pthread_mutex_unlock(&router->lock);
    return true;
}

void router_close_mailbox(struct router *router, uint32_t mailbox, const struct mailbox_address *places,
                          int count)
{
    pthread_mutex_lock(&router->lock);
    bool others = router->mailboxes->next;
    pthread_mutex_unlock(&router->lock);
    /* Closing the links says as much. Once the mailbox is gone, another thread may free the router. */
    for (int i = 0; others && i < count; i++)
        router_hang_up(router, places[i], "it left the group");

    pthread_mutex_lock(&router->lock);
    struct mailbox **found = find_mailbox(router, mailbox), *closed = *found;
    *found = closed ? closed->next : NULL;
    free_mailbox(router, closed);
    others = router->mailboxes;
    double deadline = clock_now() + (*router->abandonment ? 0 : LEAVE_SECONDS);
    pthread_mutex_unlock(&router->lock);
    if (others)
        return;
    await_departures(router, deadline);
    free_router(router, deadline);
}

static bool start(struct router *router, double deadline)
{
    const struct job_env *job_env = &router->link_setup.job_env;
    router->rank = job_env->rank;
    router->size = job_env->size;
    uint32_t first;
    if (!routes_learn(&router->routes, &router->link_setup, deadline) || !router_open_mailbox(router, &first))
        return false;
    size_t neighbours = job_env_count_local(job_env, router->size);
    router->spin = router->size > 1 && neighbours <= system_cores() ? LONG_SPIN : SHORT_SPIN;
    router->forwards = routes_pass(&router->routes, router->rank);
    for (int rank = 0; rank < router->size; rank++)
        router->peers[rank] = (struct peer){
            .router = router, .arrives_by = routes_before(&router->routes, rank, router->rank, router->rank)};
    for (int rank = 0; router->forwards && rank < router->size; rank++) {
        struct peer *peer = &router->peers[rank];
        peer->reading = router->link_setup.links[rank];
        if (peer->reading && !(peer->relayed = system_start_thread(&peer->relay, relay, peer)))
            return false;
    }
    return true;
}

static struct router *make(bool alone, const char *backend, const struct join_info *join_info, double seconds)
{
    struct router *router = allocate(1, sizeof *router);
    if (!router)
        return NULL;
    pthread_mutex_init(&router->lock, NULL);
    pthread_cond_init(&router->changed, NULL);
    if (alone)
        job_env_of_one(&router->link_setup.job_env);
    if ((alone || link_setup_open(&router->link_setup, backend, join_info, seconds)) &&
        start(router, clock_now() + seconds))
        return router;
    struct saved_error saved = error_save();
    free_router(router, clock_now() + (join_info ? 0 : LEAVE_SECONDS));
    error_restore(&saved);
    return NULL;
}

struct router *router_join(const char *backend)
{
    return make(false, backend, NULL, JOIN_SECONDS);
}

/* Invited ranks start together, so they need only the time to try their cables. */
struct router *router_accept(const struct join_info *join_info)
{
    double seconds;
    if (!job_env_read_timeout(&seconds))
        return NULL;
    int size = (int)json_array_size(join_info->addresses);
    for (int peer = 0; peer < size; peer++)
        seconds += 1 + SILENT_CABLE_SECONDS * cables_count(join_info->cables, 0, peer);
    return make(false, join_info->backend, join_info, seconds);
}

struct router *router_alone(void)
{
    return make(true, NULL, NULL, 0);
}

const struct job_env *router_job_env(const struct router *router)
{
    return &router->link_setup.job_env;
}

const struct routes *router_routes(const struct router *router)
{
    return &router->routes;
}

const char *router_describe(struct router *router, int peer)
{
    if (peer == router->rank)
        return "this rank";
    struct buffer text = {0};
    int next = router->routes.next[router->rank][peer];
    if (next != peer)
        buffer_print(&text, "forwarded by rank %d, over ", next);
    link_setup_describe(&router->link_setup, next, &text);
    pthread_mutex_lock(&router->lock);
    const char *kept = text.failed ? NULL : string_pool_keep(&router->pooled_strings, text.data);
    pthread_mutex_unlock(&router->lock);
    buffer_free(&text);
    return kept ? kept : "out of memory";
}
