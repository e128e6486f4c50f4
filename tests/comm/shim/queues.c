/* Queue pairs and completions. A queue pair's receiving side is a shared file that its peer writes to. */
#include "shim.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"

enum { SHALLOW_FRAMES = 40, FEW_PAIRS = 4, DESTROY_MICROSECONDS = 2000 };

struct wire {
    atomic_bool listening, armed;
    uint32_t bell; /* the number of a FIFO, or 0 */
    uint32_t depth;
    _Atomic uint64_t posted, arrived; /* receives */
    struct {
        uint32_t first_frame, frames, length;
    } receives[MOST_FRAMES];
    char frames[MOST_FRAMES][FRAME]; /* a circle of `depth` */
};

struct queue {
    struct request {
        uint64_t id;
        struct ibv_sge place;
        enum ibv_wc_status status;
    } requests[MOST_FRAMES];
    uint64_t posted, polled;
    uint32_t frames, depth;
};

struct pair {
    struct ibv_qp verbs;
    struct wire *ours, *theirs; /* theirs is NULL if the route leads nowhere */
    int their_bell;
    struct queue sends, receives;
    uint64_t sent, next_frame, seed, draws;
    double loss, damage;
    bool severed;
    bool held; /* whether a send waits for a receive, or is dropped as on RoCE */
};

struct channel {
    struct ibv_comp_channel verbs;
    uint32_t number;
    struct ibv_cq *queue;
};

struct completions {
    struct ibv_cq verbs;
    struct pair *pairs[FEW_PAIRS];
    atomic_int unacknowledged;
};

static _Atomic uint32_t *last_number;

static void map_numbers(void)
{
    last_number = map_file(shared_path("numbers"), sizeof *last_number, true);
}

/* No two on one computer are alike. */
static uint32_t new_number(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_numbers);
    return ++*last_number;
}

static int open_bell(uint32_t number)
{
    return open(shared_path("bell-%u", number), O_RDWR | O_NONBLOCK);
}

static void ring(struct wire *wire, int bell)
{
    if (atomic_exchange(&wire->armed, false) && bell >= 0)
        require(write(bell, "", 1) == 1, "events must be read");
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    if (quirk("no-events")) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    struct channel *channel = calloc(1, sizeof *channel);
    channel->number = new_number();
    require(mkfifo(shared_path("bell-%u", channel->number), 0600) == 0, "cannot make a FIFO");
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = open_bell(channel->number)};
    count_object(context, 1);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    unlink(shared_path("bell-%u", ((struct channel *)channel)->number));
    close(channel->fd);
    count_object(channel->context, -1);
    free(channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    char event;
    if (read(channel->fd, &event, 1) != 1)
        return -1;
    *cq = ((struct channel *)channel)->queue;
    *cq_context = (*cq)->cq_context;
    ((struct completions *)*cq)->unacknowledged++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
    ((struct completions *)cq)->unacknowledged -= (int)nevents;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    require(comp_vector == 0, "there is one completion vector");
    struct completions *completions = calloc(1, sizeof *completions);
    completions->verbs =
        (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    if (channel)
        ((struct channel *)channel)->queue = &completions->verbs;
    count_object(context, 1);
    return &completions->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct completions *completions = (struct completions *)cq;
    require(completions->unacknowledged == 0, "every event must be acknowledged");
    for (int i = 0; i < FEW_PAIRS; i++)
        require(!completions->pairs[i], "a completion queue must outlive its queue pairs");
    count_object(cq->context, -1);
    free(cq);
    return 0;
}

static struct pair **place_of(struct ibv_cq *cq, const struct pair *pair)
{
    for (int i = 0; i < FEW_PAIRS; i++)
        if (((struct completions *)cq)->pairs[i] == pair)
            return &((struct completions *)cq)->pairs[i];
    violation("this shim has at most %d queue pairs on a completion queue", FEW_PAIRS);
}

static const char *wire_path(int rank, int peer, int cable, uint32_t number)
{
    return shared_path("wire-%d-%d-%d-%u", rank, peer, cable, number);
}

/* The wishes are left as they are, so that only ibv_query_qp tells the grant. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct device *device = device_of(pd->context);
    const struct ibv_qp_cap *wish = &qp_init_attr->cap;
    struct ibv_cq *cq = qp_init_attr->send_cq;
    require(qp_init_attr->qp_type == IBV_QPT_UC, "queue pairs must be UC");
    require(!qp_init_attr->srq, "there are no shared receive queues");
    require(cq == qp_init_attr->recv_cq, "this shim has one completion queue for a queue pair");
    require(wish->max_send_sge == 1 && wish->max_recv_sge == 1 && !wish->max_inline_data,
            "a request has one SGE, and no inline data");
    require(wish->max_send_wr <= MOST_FRAMES && wish->max_recv_wr <= MOST_FRAMES, "a depth is at most 4095");
    if (quirk("busy")) {
        errno = EBUSY;
        return NULL;
    }
    require(++device->pairs <= MOST_PAIRS, "a device has at most %d queue pairs", MOST_PAIRS);

    struct pair *pair = calloc(1, sizeof *pair);
    pair->verbs = (struct ibv_qp){
        .context = pd->context, .pd = pd, .send_cq = cq, .recv_cq = cq, .qp_num = new_number()};
    uint32_t most = quirk("shallow") ? SHALLOW_FRAMES : MOST_FRAMES;
    pair->sends.depth = smaller(wish->max_send_wr, most);
    pair->receives.depth = smaller(wish->max_recv_wr, most);
    pair->ours = map_file(wire_path(device->rank, device->peer, device->cable, pair->verbs.qp_num),
                          sizeof *pair->ours, true);
    pair->ours->depth = pair->receives.depth;
    pair->ours->bell = cq->channel ? ((struct channel *)cq->channel)->number : 0;
    pair->their_bell = -1;
    pair->seed = hash_bytes((uint64_t)setting("SHIM_SEED") + device->pairs, device->verbs.name,
                            strlen(device->verbs.name));
    pair->loss = setting("SHIM_LOSS");
    pair->damage = setting("SHIM_DAMAGE");
    pair->held = !quirk("no-flow-control");
    *place_of(cq, NULL) = pair;
    count_object(pd->context, 1);
    return &pair->verbs;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct pair *pair = (struct pair *)qp;
    struct device *device = device_of(qp->context);
    require_peer_alive(qp->context);
    device->destroying++;
    usleep(DESTROY_MICROSECONDS);
    device->destroying--;
    pair->ours->listening = false;
    unlink(wire_path(device->rank, device->peer, device->cable, qp->qp_num));
    munmap(pair->ours, sizeof *pair->ours);
    if (pair->theirs)
        munmap(pair->theirs, sizeof *pair->theirs);
    if (pair->their_bell >= 0)
        close(pair->their_bell);
    device->pairs--;
    *place_of(qp->send_cq, pair) = NULL;
    count_object(qp->context, -1);
    free(pair);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    require(attr_mask & IBV_QP_CAP, "this shim tells only a queue pair's depths");
    struct pair *pair = (struct pair *)qp;
    attr->cap = init_attr->cap = (struct ibv_qp_cap){pair->sends.depth, pair->receives.depth, 1, 1, 0};
    return 0;
}

/* There is no routing: a packet reaches the other end of the cable, or nothing. */
static int route(struct pair *pair, const struct ibv_qp_attr *attr)
{
    const struct device *device = device_of(pair->verbs.context);
    const struct ibv_global_route *global = &attr->ah_attr.grh;
    require(attr->ah_attr.is_global && attr->ah_attr.port_num == active_port(),
            "a route is global, through the active port");
    if (quirk("stale") || quirk("bridge"))
        return quirk("stale") ? EBUSY : EINVAL;
    int source = quirk("no-ipv4") ? 0 : 1;
    union ibv_gid target =
        gid_of(device->peer, device->rank, device->cable, quirk("source-gid-1") ? 2 : source);
    bool suits =
        global->sgid_index == source && attr->path_mtu == (quirk("mtu-1024") ? IBV_MTU_1024 : IBV_MTU_4096);
    if (!suits && !quirk("silent"))
        return EINVAL;
    if (suits && memcmp(global->dgid.raw, target.raw, sizeof target.raw) == 0)
        pair->theirs = map_file(wire_path(device->peer, device->rank, device->cable, attr->dest_qp_num),
                                sizeof *pair->theirs, false);
    if (pair->theirs && pair->theirs->bell)
        pair->their_bell = open_bell(pair->theirs->bell);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN,
    };
    struct pair *pair = (struct pair *)qp;
    require(attr->qp_state == qp->state + 1 && attr->qp_state <= IBV_QPS_RTS,
            "a queue pair goes to INIT, RTR and RTS, and never to ERR");
    require(attr_mask == (IBV_QP_STATE | masks[attr->qp_state]), "state %d has another mask", attr->qp_state);
    if (attr->qp_state == IBV_QPS_INIT && !access_suits((int)attr->qp_access_flags))
        return EINVAL;
    int refusal = attr->qp_state == IBV_QPS_RTR ? route(pair, attr) : 0;
    if (refusal)
        return refusal;
    qp->state = attr->qp_state;
    pair->ours->listening = qp->state >= IBV_QPS_RTR;
    return 0;
}

static uint32_t frames_in(const struct ibv_sge *place)
{
    return divide_up(place->length, FRAME);
}

static void enqueue(struct pair *pair, struct queue *queue, uint64_t id, const struct ibv_sge *places,
                    int count)
{
    const struct device *device = device_of(pair->verbs.context);
    require(!device->destroying, "a post crashes while a queue pair of its device is destroyed");
    while (device->meter->fault == FAULT_HUNG)
        pause();
    if (device->meter->fault == FAULT_UNPLUGGED) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    require(count == 1 && places->length > 0, "a request has one SGE, of a frame or more");
    require_registered(pair->verbs.pd, places);
    queue->frames += frames_in(places);
    require(queue->frames <= queue->depth, "%u frames are posted, but %u were granted", queue->frames,
            queue->depth);
    queue->requests[queue->posted++ % MOST_FRAMES] = (struct request){id, *places, IBV_WC_SUCCESS};
    uint64_t owed = 0;
    for (int i = 0; i < FEW_PAIRS; i++) {
        const struct pair *other = ((struct completions *)pair->verbs.send_cq)->pairs[i];
        owed += other ? other->sends.posted - other->sends.polled + other->receives.posted -
                            other->receives.polled
                      : 0;
    }
    require(owed <= (uint64_t)pair->verbs.send_cq->cqe, "the completion queue could overflow");
}

static char *memory_of(const struct ibv_sge *place)
{
    return (char *)(uintptr_t)place->addr; // NOLINT(performance-no-int-to-ptr)
}

static bool chance(struct pair *pair, double probability)
{
    return random_unit(pair->seed, pair->draws++) < probability;
}

static void deliver(struct pair *pair, const struct ibv_sge *place, struct meter *meter)
{
    struct wire *wire = pair->theirs;
    uint32_t index = wire->arrived % MOST_FRAMES, first = wire->receives[index].first_frame;
    require(wire->receives[index].frames == frames_in(place), "a send of %u frames met a receive of %u",
            frames_in(place), wire->receives[index].frames);
    for (size_t done = 0; done < place->length; done += FRAME)
        memcpy(wire->frames[(first + done / FRAME) % wire->depth], memory_of(place) + done,
               smaller(FRAME, place->length - done));
    if (place->length && chance(pair, pair->damage)) {
        uint64_t bit = random_bits(pair->seed, pair->draws++) % (8 * (uint64_t)place->length);
        wire->frames[(first + bit / 8 / FRAME) % wire->depth][bit / 8 % FRAME] ^= (char)(1 << bit % 8);
        meter->damaged++;
    }
    wire->receives[index].length = place->length;
    wire->arrived++;
    meter->packets++;
    meter->bytes += place->length;
    ring(wire, pair->their_bell);
}

static void transmit(struct pair *pair)
{
    struct meter *meter = device_of(pair->verbs.context)->meter;
    const struct ibv_comp_channel *channel = pair->verbs.send_cq->channel;
    for (; pair->sent < pair->sends.posted; pair->sent++) {
        struct request *send = &pair->sends.requests[pair->sent % MOST_FRAMES];
        pair->severed = pair->severed || is_down(device_of(pair->verbs.context));
        bool open = !pair->severed && pair->theirs && pair->theirs->listening && meter->fault == FAULT_NONE;
        bool awaited = open && pair->theirs->arrived < pair->theirs->posted;
        if (open && !awaited && pair->held)
            return;
        if (awaited && !chance(pair, pair->loss))
            deliver(pair, &send->place, meter);
        else
            meter->dropped += open;
        send->status = meter->fault == FAULT_BROKEN ? IBV_WC_GENERAL_ERR : IBV_WC_SUCCESS;
        ring(pair->ours, channel ? channel->fd : -1);
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    (void)refused;
    struct pair *pair = (struct pair *)qp;
    require(qp->state == IBV_QPS_RTS, "a send needs the state RTS");
    for (; work; work = work->next) {
        require(work->opcode == IBV_WR_SEND && work->send_flags == IBV_SEND_SIGNALED,
                "there are only plain, signalled sends");
        enqueue(pair, &pair->sends, work->wr_id, work->sg_list, work->num_sge);
    }
    transmit(pair);
    return 0;
}

static int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    struct pair *pair = (struct pair *)qp;
    struct wire *wire = pair->ours;
    *refused = work;
    if (qp->state != IBV_QPS_RTS && (qp->state == IBV_QPS_RESET || quirk("late-receives")))
        return EINVAL;
    for (; work; work = work->next) {
        enqueue(pair, &pair->receives, work->wr_id, work->sg_list, work->num_sge);
        wire->receives[wire->posted % MOST_FRAMES].first_frame = pair->next_frame % wire->depth;
        wire->receives[wire->posted % MOST_FRAMES].frames = frames_in(work->sg_list);
        pair->next_frame += frames_in(work->sg_list);
        wire->posted++;
    }
    return 0;
}

/* It leaves out the length and the opcode, which no source promises. */
static struct ibv_wc dequeue(struct queue *queue)
{
    const struct request *request = &queue->requests[queue->polled++ % MOST_FRAMES];
    queue->frames -= frames_in(&request->place);
    return (struct ibv_wc){.wr_id = request->id, .status = request->status};
}

static struct ibv_wc land(struct pair *pair)
{
    const struct wire *wire = pair->ours;
    uint32_t index = pair->receives.polled % MOST_FRAMES, length = wire->receives[index].length;
    const struct ibv_sge *place = &pair->receives.requests[index].place;
    require_registered(pair->verbs.pd, place);
    require(length <= place->length, "a send was longer than its receive");
    for (size_t done = 0; done < length; done += FRAME)
        memcpy(memory_of(place) + done,
               wire->frames[(wire->receives[index].first_frame + done / FRAME) % wire->depth],
               smaller(FRAME, length - done));
    return dequeue(&pair->receives);
}

static int poll_completions(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    int count = 0;
    for (int i = 0; i < FEW_PAIRS; i++) {
        struct pair *pair = ((struct completions *)cq)->pairs[i];
        if (pair)
            transmit(pair);
        while (pair && count < most && pair->sends.polled < pair->sent)
            completions[count++] = dequeue(&pair->sends);
        while (pair && count < most && pair->receives.polled < pair->ours->arrived)
            completions[count++] = land(pair);
    }
    return count;
}

static int arm(struct ibv_cq *cq, int solicited_only)
{
    require(cq->channel && !solicited_only, "events need a channel, and none is solicited");
    for (int i = 0; i < FEW_PAIRS && !quirk("mute-events"); i++)
        if (((struct completions *)cq)->pairs[i])
            ((struct completions *)cq)->pairs[i]->ours->armed = true;
    return 0;
}

const struct ibv_context_ops operations = {
    .poll_cq = poll_completions, .req_notify_cq = arm, .post_send = post_send, .post_recv = post_receive};
