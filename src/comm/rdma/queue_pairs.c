#include "comm/rdma/queue_pairs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "comm/rdma/verbs.h"
#include "comm/stream.h"

enum { HOP_LIMIT = 64 };

/* Apple's sample uses GID 1 and the port's MTU. MLX tells its peer the IPv4 GID, yet sends from GID 1, with
 * an MTU of 1024. GID 0 needs no IP address. */
static const struct port_config {
    bool tells_ipv4;
    int source; /* the index of a GID, or -1 for the one told */
    bool small_mtu;
} FORMS[PORT_FORMS] = {
    {true, -1, false}, {true, -1, true},  {true, 1, false},
    {true, 1, true},   {false, 0, false}, {false, 0, true},
};

/* Apple's note registers memory for local writes only. Others report that its driver refuses just that. */
static const int ACCESS_FORMS[] = {IBV_ACCESS_LOCAL_WRITE,
                                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};

struct queue_pair {
    struct ibv_qp *handle;
    int window, receives;
    struct slots slots;
};

struct queue_pairs {
    char *device, *memory;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_mr *registration;

    /* Of the latest link */
    uint8_t port_number;
    struct port_route route;
    struct ibv_comp_channel *events; /* NULL if the driver has none */
    bool events_come;
    struct ibv_cq *completions;
    struct queue_pair lanes[LANES];
};

/* What a completion says of its request. Of a failed one, verbs keep nothing else. */
union request {
    uint64_t id;
    struct slot_completion of;
};

static int frames_of(enum rdma_lane lane)
{
    return (int)(lane_bytes(lane) / FRAME_BYTES);
}

/* Some drivers return an errno, and others set it. */
static bool succeeded(const struct queue_pairs *self, int result, const char *action)
{
    if (result > 0)
        errno = result;
    return result == 0 || system_failure("%s cannot %s", self->device, action);
}

static bool choose_route(struct queue_pairs *self, const struct port_config *form)
{
    struct ibv_port_attr state = {0};
    if (!(self->port_number = verbs_find_port(self->context, &state)))
        return system_failure("%s cannot describe its ports", self->device);
    if (state.state != IBV_PORT_ACTIVE)
        return failure("%s is down; check its cable, and that its network interface is up", self->device);
    int told = form->tells_ipv4 ? verbs_ipv4_gid(self->context, self->port_number, state.gid_tbl_len) : 0;
    if (told < 0)
        return failure("%s has no IPv4 address; give its network interface one", self->device);
    union ibv_gid gid;
    if (!succeeded(self, verbs.query_gid(self->context, self->port_number, told, &gid), "tell its address"))
        return false;
    self->route = (struct port_route){
        .lid = state.lid,
        .gid_index = form->source < 0 ? told : form->source,
        .mtu = form->small_mtu && state.active_mtu > IBV_MTU_1024 ? IBV_MTU_1024 : state.active_mtu};
    memcpy(self->route.gid, gid.raw, sizeof gid.raw);
    return true;
}

static bool create_completions(struct queue_pairs *self)
{
    int depth = 0;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        depth += WISHES[lane].window + WISHES[lane].notes + WISHES[lane].receives;
    if (verbs.create_comp_channel && self->context->ops.req_notify_cq)
        self->events = verbs.create_comp_channel(self->context);
    if (self->events &&
        (fcntl(self->events->fd, F_SETFL, O_NONBLOCK) != 0 ||
         !(self->completions = verbs.create_cq(self->context, depth, NULL, self->events, 0)))) {
        verbs.destroy_comp_channel(self->events);
        self->events = NULL;
    }
    if (!self->completions)
        self->completions = verbs.create_cq(self->context, depth, NULL, NULL, 0);
    return self->completions || system_failure("%s cannot create a completion queue", self->device);
}

static int least(int a, int b)
{
    return a < b ? a : b;
}

/* Depths count frames, and what is granted may be less than what was asked for. */
static bool create_lane(struct queue_pairs *self, enum rdma_lane lane)
{
    struct queue_pair *pair = &self->lanes[lane];
    int frames = frames_of(lane), notes = WISHES[lane].notes;
    struct ibv_qp_init_attr wishes = {.qp_type = IBV_QPT_UC,
                                      .send_cq = self->completions,
                                      .recv_cq = self->completions,
                                      .cap = {.max_send_wr = (WISHES[lane].window + notes) * frames,
                                              .max_recv_wr = WISHES[lane].receives * frames,
                                              .max_send_sge = 1,
                                              .max_recv_sge = 1}};
    if (!(pair->handle = verbs.create_qp(self->domain, &wishes)))
        return errno == EBUSY
                   ? failure("%s has no queue pair left; end the other jobs that use it", self->device)
                   : system_failure("%s cannot create an unreliable connection (UC)", self->device);
    struct ibv_qp_attr grant = {0};
    if (!succeeded(self, verbs.query_qp(pair->handle, &grant, IBV_QP_CAP, &wishes), "tell its queues' depth"))
        return false;
    pair->window = least(WISHES[lane].window, (int)grant.cap.max_send_wr / frames - notes);
    pair->receives = least(WISHES[lane].receives, (int)grant.cap.max_recv_wr / frames);
    return (pair->window >= 1 && pair->receives >= 2) ||
           failure("%s grants queues of %u and %u frames, which is too few", self->device,
                   grant.cap.max_send_wr, grant.cap.max_recv_wr);
}

static bool register_memory(struct queue_pairs *self)
{
    if (!self->domain && !(self->domain = verbs.alloc_pd(self->context)))
        return system_failure("%s cannot create a protection domain", self->device);
    for (size_t i = 0; i < COUNT_OF(ACCESS_FORMS) && !self->registration; i++)
        self->registration = verbs.reg_mr(self->domain, self->memory, lane_start(LANES), ACCESS_FORMS[i]);
    return self->registration || system_failure("%s cannot lock %zu KiB of memory (see `ulimit -l`)",
                                                self->device, lane_start(LANES) >> 10);
}

/* No queue pair is flushed through the error state, which is reported to break Apple's deregistration. */
static void destroy_queues(struct queue_pairs *self)
{
    for (struct queue_pair *pair = self->lanes; pair < self->lanes + LANES; pair++->handle = NULL)
        if (pair->handle)
            verbs.destroy_qp(pair->handle);
    if (self->completions)
        verbs.destroy_cq(self->completions);
    if (self->events)
        verbs.destroy_comp_channel(self->events);
    self->completions = NULL;
    self->events = NULL;
    self->events_come = false;
}

bool queue_pairs_open(struct queue_pairs *self, int form, struct port_address *address)
{
    if ((!self->context && !(self->context = verbs_open(self->device))) || !choose_route(self, &FORMS[form]))
        return false;
    destroy_queues(self);
    if (!register_memory(self) || !create_completions(self) || !create_lane(self, LANE_SMALL) ||
        !create_lane(self, LANE_BULK))
        return false;
    address->route = self->route;
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        address->pairs[lane] = self->lanes[lane].handle->qp_num;
        address->receives[lane] = self->lanes[lane].receives;
    }
    return true;
}

bool queue_pairs_receive(struct queue_pairs *self, enum rdma_lane lane, int slot)
{
    const struct queue_pair *pair = &self->lanes[lane];
    struct ibv_sge place = {(uintptr_t)(pair->slots.arriving + slot * pair->slots.stride), lane_bytes(lane),
                            self->registration->lkey};
    union request request = {.of = {lane, true, slot}};
    struct ibv_recv_wr work = {.wr_id = request.id, .sg_list = &place, .num_sge = 1}, *refused;
    return succeeded(self, ibv_post_recv(pair->handle, &work, &refused), "post a receive");
}

/* Apple's devices are called rdma_enN, and their driver gives these two errors meanings of its own. */
static bool check_route(const struct queue_pairs *self, int result)
{
    if (succeeded(self, result, "find a route to the other end"))
        return true;
    if (strncmp(self->device, "rdma_", 5) == 0 && errno == EBUSY)
        return failure("%s is busy with what an earlier process left; restart this Mac", self->device);
    if (strncmp(self->device, "rdma_", 5) == 0 && errno == EINVAL)
        return failure("%s; make sure that the Thunderbolt Bridge is off, as `yoke doctor` explains",
                       error_message());
    return false;
}

static bool connect_lane(struct queue_pairs *self, enum rdma_lane lane, const struct port_address *peer)
{
    struct ibv_qp *handle = self->lanes[lane].handle;
    int result = EINVAL;
    for (size_t i = 0; i < COUNT_OF(ACCESS_FORMS) && result; i++) {
        struct ibv_qp_attr start = {
            .qp_state = IBV_QPS_INIT, .port_num = self->port_number, .qp_access_flags = ACCESS_FORMS[i]};
        result = verbs.modify_qp(handle, &start,
                                 IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    }
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = least(self->route.mtu, peer->route.mtu),
        .dest_qp_num = peer->pairs[lane],
        .ah_attr = {.grh = {.sgid_index = self->route.gid_index, .hop_limit = HOP_LIMIT},
                    .dlid = peer->route.lid,
                    .is_global = true,
                    .port_num = self->port_number}};
    memcpy(receiving.ah_attr.grh.dgid.raw, peer->route.gid, sizeof peer->route.gid);
    int route_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS};
    return succeeded(self, result, "start a queue pair") &&
           check_route(self, verbs.modify_qp(handle, &receiving, route_mask)) &&
           succeeded(self, verbs.modify_qp(handle, &sending, IBV_QP_STATE | IBV_QP_SQ_PSN), "start sending");
}

/* Apple's driver is reported to refuse receives until a queue pair can send. Every driver takes them then. */
bool queue_pairs_connect(struct queue_pairs *self, const struct port_address *peer, int windows[LANES])
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        struct queue_pair *pair = &self->lanes[lane];
        windows[lane] = least(
            pair->window, (int)divide_up(peer->receives[lane] * WISHES[lane].window, WISHES[lane].receives));
        if (!connect_lane(self, lane, peer))
            return false;
        for (int slot = 0; slot < pair->receives; slot++)
            if (!queue_pairs_receive(self, lane, slot))
                return false;
    }
    return true;
}

struct queue_pairs *queue_pairs_create(const char *device, char *memory)
{
    struct queue_pairs *self = allocate(1, sizeof *self);
    if (!self || !(self->device = format_text("%s", device))) {
        free(self);
        return NULL;
    }
    self->memory = memory;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        self->lanes[lane].slots = slots_of(memory, lane);
    return self;
}

void queue_pairs_free(struct queue_pairs *self, bool after_loss)
{
    struct ibv_port_attr state;
    if (!self)
        return;
    if (self->context && !after_loss && verbs_find_port(self->context, &state) &&
        state.state == IBV_PORT_ACTIVE) {
        destroy_queues(self);
        if (self->registration)
            verbs.dereg_mr(self->registration);
        if (self->domain)
            verbs.dealloc_pd(self->domain);
        verbs.close_device(self->context);
    }
    free(self->device);
    free(self);
}

bool queue_pairs_send(struct queue_pairs *self, enum rdma_lane lane, int slot, size_t size)
{
    const struct queue_pair *pair = &self->lanes[lane];
    size_t into_last_frame = lane_bytes(lane) - FRAME_BYTES + 1;
    struct ibv_sge place = {(uintptr_t)(pair->slots.sending + slot * pair->slots.stride),
                            larger(size, into_last_frame), self->registration->lkey};
    union request request = {.of = {lane, false, slot}};
    struct ibv_send_wr work = {.wr_id = request.id,
                               .sg_list = &place,
                               .num_sge = 1,
                               .opcode = IBV_WR_SEND,
                               .send_flags = IBV_SEND_SIGNALED},
                       *refused;
    return succeeded(self, ibv_post_send(pair->handle, &work, &refused), "post a send");
}

/* A packet that lost a frame has the wrong length, and is merely lost. If that broke the queue pair too,
 * the next completion says so. */
int queue_pairs_poll(struct queue_pairs *self, struct slot_completion completions[static POLL_BATCH])
{
    struct ibv_wc found[POLL_BATCH];
    int count = ibv_poll_cq(self->completions, POLL_BATCH, found), kept = 0;
    bool ok = count >= 0 || failure("%s cannot read its completions; check the cable", self->device);
    for (int i = 0; ok && i < count; i++) {
        struct slot_completion request = (union request){found[i].wr_id}.of;
        if (found[i].status == IBV_WC_SUCCESS)
            completions[kept++] = request;
        else if (request.receiving && found[i].status == IBV_WC_LOC_LEN_ERR)
            ok = queue_pairs_receive(self, request.lane, (int)request.slot);
        else
            ok = failure("a %s on %s failed: status %d, vendor's code %u; check the cable",
                         request.receiving ? "receive" : "send", self->device, found[i].status,
                         found[i].vendor_err);
    }
    return ok ? kept : -1;
}

static bool take_event(struct queue_pairs *self, int other, double deadline)
{
    struct pollfd watches[] = {{.fd = self->events ? self->events->fd : -1, .events = POLLIN},
                               {.fd = other, .events = POLLIN}};
    descriptors_wait(watches, COUNT_OF(watches), deadline);
    struct ibv_cq *queue;
    void *owner;
    if (!watches[0].revents || verbs.get_cq_event(self->events, &queue, &owner) != 0)
        return false;
    verbs.ack_cq_events(queue, 1);
    return true;
}

/* A driver might take these calls and never send an event, so nobody sleeps on them before the first. */
bool queue_pairs_arm(struct queue_pairs *self)
{
    self->events_come = self->events && (self->events_come || take_event(self, -1, 0));
    return self->events && ibv_req_notify_cq(self->completions, 0) == 0 && self->events_come;
}

void queue_pairs_wait(struct queue_pairs *self, int other, double deadline)
{
    take_event(self, other, deadline);
}
