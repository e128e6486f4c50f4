#include "comm/rdma/port.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "comm/rdma/verbs.h"
#include "comm/stream.h"

enum { HOP_LIMIT = 64, POLL_BATCH = 32 };

/* In packets. No queue comes near 1,023 frames, where Apple's driver is reported to stop whatever it grants.
 * The small lane's receives also take the notes that answer both lanes' data. */
static const struct {
    int window, notes, receives;
} WISHES[LANES] = {{MOST_WINDOW, NOTE_SLOTS, 160}, {16, 0, 24}};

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
    size_t stride;            /* of slots, in whole pages */
    char *sending, *arriving; /* [window + notes], [receives] */
    bool busy[MOST_WINDOW + NOTE_SLOTS];
};

struct port {
    char *device;
    struct port_route route;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_comp_channel *events; /* NULL if the driver has none */
    bool events_come;
    struct ibv_cq *completions;
    struct region memory;
    struct ibv_mr *registration;
    struct queue_pair lanes[LANES];
};

/* What a completion says of its request. Of a failed one, verbs keep nothing else. */
union request {
    uint64_t id;
    struct {
        uint16_t lane, receiving;
        uint32_t slot;
    };
};

static int frames_of(enum rdma_lane lane)
{
    return (int)(lane_bytes(lane) / FRAME_BYTES);
}

/* Some drivers return an errno, and others set it. */
static bool succeeded(const struct port *port, int result, const char *action)
{
    if (result > 0)
        errno = result;
    return result == 0 || system_failure("%s cannot %s", port->device, action);
}

static bool choose_route(struct port *port, const struct port_config *form)
{
    struct ibv_port_attr state = {0};
    if (!succeeded(port, verbs.query_port(port->context, PORT_NUMBER, &state), "describe its port"))
        return false;
    if (state.state != IBV_PORT_ACTIVE)
        return failure("%s is down; check its cable, and that its network interface is up", port->device);
    int told = form->tells_ipv4 ? verbs_ipv4_gid(port->context, state.gid_tbl_len) : 0;
    if (told < 0)
        return failure("%s has no IPv4 address; give its network interface one", port->device);
    union ibv_gid gid;
    if (!succeeded(port, verbs.query_gid(port->context, PORT_NUMBER, told, &gid), "tell its address"))
        return false;
    port->route = (struct port_route){
        .lid = state.lid,
        .gid_index = form->source < 0 ? told : form->source,
        .mtu = form->small_mtu && state.active_mtu > IBV_MTU_1024 ? IBV_MTU_1024 : state.active_mtu};
    memcpy(port->route.gid, gid.raw, sizeof gid.raw);
    return true;
}

static bool create_completions(struct port *port)
{
    int depth = 0;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        depth += WISHES[lane].window + WISHES[lane].notes + WISHES[lane].receives;
    if (verbs.create_comp_channel && port->context->ops.req_notify_cq)
        port->events = verbs.create_comp_channel(port->context);
    if (port->events &&
        (fcntl(port->events->fd, F_SETFL, O_NONBLOCK) != 0 ||
         !(port->completions = verbs.create_cq(port->context, depth, NULL, port->events, 0)))) {
        verbs.destroy_comp_channel(port->events);
        port->events = NULL;
    }
    if (!port->completions)
        port->completions = verbs.create_cq(port->context, depth, NULL, NULL, 0);
    return port->completions || system_failure("%s cannot create a completion queue", port->device);
}

static int least(int a, int b)
{
    return a < b ? a : b;
}

/* Depths count frames, and what is granted may be less than what was asked for. */
static bool create_lane(struct port *port, enum rdma_lane lane)
{
    struct queue_pair *pair = &port->lanes[lane];
    int frames = frames_of(lane), notes = WISHES[lane].notes;
    struct ibv_qp_init_attr wishes = {.qp_type = IBV_QPT_UC,
                                      .send_cq = port->completions,
                                      .recv_cq = port->completions,
                                      .cap = {.max_send_wr = (WISHES[lane].window + notes) * frames,
                                              .max_recv_wr = WISHES[lane].receives * frames,
                                              .max_send_sge = 1,
                                              .max_recv_sge = 1}};
    if (!(pair->handle = verbs.create_qp(port->domain, &wishes)))
        return errno == EBUSY
                   ? failure("%s has no queue pair left; end the other jobs that use it", port->device)
                   : system_failure("%s cannot create an unreliable connection (UC)", port->device);
    struct ibv_qp_attr grant = {0};
    if (!succeeded(port, verbs.query_qp(pair->handle, &grant, IBV_QP_CAP, &wishes), "tell its queues' depth"))
        return false;
    pair->window = least(WISHES[lane].window, (int)grant.cap.max_send_wr / frames - notes);
    pair->receives = least(WISHES[lane].receives, (int)grant.cap.max_recv_wr / frames);
    pair->stride = round_up(lane_bytes(lane), sysconf(_SC_PAGESIZE));
    return (pair->window >= 1 && pair->receives >= 2) ||
           failure("%s grants queues of %u and %u frames, which is too few", port->device,
                   grant.cap.max_send_wr, grant.cap.max_recv_wr);
}

/* All slots lie in one region, since a device has few. */
static bool register_slots(struct port *port)
{
    size_t starts[LANES + 1] = {0};
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        const struct queue_pair *pair = &port->lanes[lane];
        starts[lane + 1] = starts[lane] + (pair->receives + pair->window + WISHES[lane].notes) * pair->stride;
    }
    if (!region_map(&port->memory, starts[LANES], false))
        return false;
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        struct queue_pair *pair = &port->lanes[lane];
        pair->arriving = (char *)port->memory.data + starts[lane];
        pair->sending = pair->arriving + pair->receives * pair->stride;
    }
    for (size_t i = 0; i < COUNT_OF(ACCESS_FORMS) && !port->registration; i++)
        port->registration =
            verbs.reg_mr(port->domain, port->memory.data, port->memory.size, ACCESS_FORMS[i]);
    return port->registration || system_failure("%s cannot lock %zu KiB of memory (see `ulimit -l`)",
                                                port->device, port->memory.size >> 10);
}

size_t port_locked_bytes(void)
{
    size_t bytes = 0;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        bytes += (WISHES[lane].receives + WISHES[lane].window + WISHES[lane].notes) *
                 round_up(lane_bytes(lane), sysconf(_SC_PAGESIZE));
    return bytes;
}

static bool create_domain(struct port *port)
{
    port->domain = verbs.alloc_pd(port->context);
    return port->domain || system_failure("%s cannot create a protection domain", port->device);
}

struct port *port_open(const char *device, int form, struct port_address *address)
{
    struct port *port = allocate(1, sizeof *port);
    if (!port || !(port->device = format_text("%s", device)) || !(port->context = verbs_open(device)) ||
        !choose_route(port, &FORMS[form]) || !create_domain(port) || !create_completions(port) ||
        !create_lane(port, LANE_SMALL) || !create_lane(port, LANE_BULK) || !register_slots(port)) {
        port_close(port);
        return NULL;
    }
    address->route = port->route;
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        address->pairs[lane] = port->lanes[lane].handle->qp_num;
        address->receives[lane] = port->lanes[lane].receives;
    }
    return port;
}

static bool router_receive(struct port *port, enum rdma_lane lane, int slot)
{
    const struct queue_pair *pair = &port->lanes[lane];
    struct ibv_sge place = {(uintptr_t)(pair->arriving + slot * pair->stride), lane_bytes(lane),
                            port->registration->lkey};
    union request request = {.lane = lane, .receiving = true, .slot = slot};
    struct ibv_recv_wr work = {.wr_id = request.id, .sg_list = &place, .num_sge = 1}, *refused;
    return succeeded(port, ibv_post_recv(pair->handle, &work, &refused), "post a receive");
}

static bool connect_lane(struct port *port, enum rdma_lane lane, const struct port_address *peer)
{
    struct ibv_qp *handle = port->lanes[lane].handle;
    int result = EINVAL;
    for (size_t i = 0; i < COUNT_OF(ACCESS_FORMS) && result; i++) {
        struct ibv_qp_attr start = {
            .qp_state = IBV_QPS_INIT, .port_num = PORT_NUMBER, .qp_access_flags = ACCESS_FORMS[i]};
        result = verbs.modify_qp(handle, &start,
                                 IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    }
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = least(port->route.mtu, peer->route.mtu),
        .dest_qp_num = peer->pairs[lane],
        .ah_attr = {.grh = {.sgid_index = port->route.gid_index, .hop_limit = HOP_LIMIT},
                    .dlid = peer->route.lid,
                    .is_global = true,
                    .port_num = PORT_NUMBER}};
    memcpy(receiving.ah_attr.grh.dgid.raw, peer->route.gid, sizeof peer->route.gid);
    int route_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS};
    return succeeded(port, result, "start a queue pair") &&
           succeeded(port, verbs.modify_qp(handle, &receiving, route_mask),
                     "find a route to the other end") &&
           succeeded(port, verbs.modify_qp(handle, &sending, IBV_QP_STATE | IBV_QP_SQ_PSN), "start sending");
}

/* Apple's driver is reported to refuse receives until a queue pair can send. Every driver takes them then. */
bool port_connect(struct port *port, const struct port_address *peer)
{
    for (enum rdma_lane lane = 0; lane < LANES; lane++) {
        struct queue_pair *pair = &port->lanes[lane];
        pair->window = least(
            pair->window, (int)divide_up(peer->receives[lane] * WISHES[lane].window, WISHES[lane].receives));
        if (!connect_lane(port, lane, peer))
            return false;
        for (int slot = 0; slot < pair->receives; slot++)
            if (!router_receive(port, lane, slot))
                return false;
    }
    return true;
}

/* No queue pair is flushed through the error state, which is reported to break Apple's deregistration. */
void port_close(struct port *port)
{
    if (!port)
        return;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        if (port->lanes[lane].handle)
            verbs.destroy_qp(port->lanes[lane].handle);
    if (port->registration)
        verbs.dereg_mr(port->registration);
    if (port->completions)
        verbs.destroy_cq(port->completions);
    if (port->events)
        verbs.destroy_comp_channel(port->events);
    if (port->domain)
        verbs.dealloc_pd(port->domain);
    if (port->context)
        verbs.close_device(port->context);
    region_unmap(&port->memory);
    free(port->device);
    free(port);
}

const char *port_device(const struct port *port)
{
    return port->device;
}

int port_window(const struct port *port, enum rdma_lane lane)
{
    return port->lanes[lane].window;
}

void *port_slot(const struct port *port, enum rdma_lane lane, int slot)
{
    const struct queue_pair *pair = &port->lanes[lane];
    return pair->busy[slot] ? NULL : pair->sending + slot * pair->stride;
}

bool port_send(struct port *port, enum rdma_lane lane, int slot, size_t size)
{
    struct queue_pair *pair = &port->lanes[lane];
    size_t into_last_frame = lane_bytes(lane) - FRAME_BYTES + 1;
    struct ibv_sge place = {(uintptr_t)(pair->sending + slot * pair->stride), larger(size, into_last_frame),
                            port->registration->lkey};
    union request request = {.lane = lane, .slot = slot};
    struct ibv_send_wr work = {.wr_id = request.id,
                               .sg_list = &place,
                               .num_sge = 1,
                               .opcode = IBV_WR_SEND,
                               .send_flags = IBV_SEND_SIGNALED},
                       *refused;
    pair->busy[slot] = true;
    return succeeded(port, ibv_post_send(pair->handle, &work, &refused), "post a send");
}

bool port_sending(const struct port *port)
{
    bool sending = false;
    for (enum rdma_lane lane = 0; lane < LANES; lane++)
        sending = sending || memchr(port->lanes[lane].busy, true, sizeof port->lanes[lane].busy);
    return sending;
}

/* A packet that lost a frame has the wrong length, and is merely lost. If that broke the queue pair too,
 * the next completion says so. */
static bool complete(struct port *port, const struct ibv_wc *completion, port_taker *take, void *context)
{
    union request request = {completion->wr_id};
    bool maimed = request.receiving && completion->status == IBV_WC_LOC_LEN_ERR;
    if (completion->status != IBV_WC_SUCCESS && !maimed)
        return failure("a %s on %s failed: status %d, vendor's code %u; check the cable",
                       request.receiving ? "receive" : "send", port->device, completion->status,
                       completion->vendor_err);
    struct queue_pair *pair = &port->lanes[request.lane];
    if (!request.receiving) {
        pair->busy[request.slot] = false;
        return true;
    }
    return (maimed || take(context, request.lane, pair->arriving + request.slot * pair->stride)) &&
           router_receive(port, request.lane, (int)request.slot);
}

int port_poll(struct port *port, port_taker *take, void *context)
{
    struct ibv_wc completions[POLL_BATCH];
    int count = ibv_poll_cq(port->completions, POLL_BATCH, completions);
    if (count < 0)
        error_set("%s cannot read its completions; check the cable", port->device);
    for (int i = 0; i < count; i++)
        if (!complete(port, &completions[i], take, context))
            return -1;
    return count < 0 ? -1 : count;
}

static bool take_event(struct port *port, double deadline)
{
    struct pollfd watch = {.fd = port->events->fd, .events = POLLIN};
    descriptors_wait(&watch, 1, deadline);
    struct ibv_cq *queue;
    void *owner;
    if (!watch.revents || verbs.get_cq_event(port->events, &queue, &owner) != 0)
        return false;
    verbs.ack_cq_events(queue, 1);
    return true;
}

/* A driver might take these calls and never send an event, so nobody sleeps on them before the first. */
bool port_arm(struct port *port)
{
    port->events_come = port->events && (port->events_come || take_event(port, 0));
    return port->events && ibv_req_notify_cq(port->completions, 0) == 0 && port->events_come;
}

void port_wait(struct port *port, double deadline)
{
    take_event(port, deadline);
}
