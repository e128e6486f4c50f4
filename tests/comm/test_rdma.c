/* Both ends of a cable in one process, on the shim. */
#include "unit.h"

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/address.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/system.h"
#include "comm/rdma.h"
#include "comm/rdma/packet.h"
#include "comm/rdma/proxy_pool.h"
#include "comm/rdma/verbs.h"
#include "comm/stream.h"
#include "comm/tcp.h"
#include "shim/shim.h"

enum { PATIENCE = 60, LARGEST = 3 << 20 };

static char folder[] = "/tmp/yoke-shim-XXXXXX";
static double timeout, trial;
static char noise[LARGEST + 4096];

static struct end {
    const char *device;
    struct link *side, *link;
    struct meter *meter;
    char error[ERROR_CAPACITY];
} ends[2];

static void *open_end(void *argument)
{
    struct end *end = argument;
    struct rdma_cable cable = rdma_cable(end->device, timeout);
    cable.trial = trial;
    end->link = rdma_open(&cable, end->side, clock_now() + PATIENCE);
    snprintf(end->error, sizeof end->error, "%s", error_message());
    return NULL;
}

static bool open_cable(const char *quirks, const char *second_device)
{
    const char *before = getenv("SHIM_QUIRKS");
    if (!before || strcmp(before, quirks) != 0)
        proxy_pool_clear();
    setenv("SHIM_QUIRKS", quirks, 1);
    ends[0].device = "rdma_0_1_0";
    ends[1].device = second_device ? second_device : "rdma_1_0_0";
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, open_end, &ends[1]), 0);
    open_end(&ends[0]);
    pthread_join(thread, NULL);
    assert_int_equal(!ends[0].link, !ends[1].link);
    error_set("%s", ends[0].error);
    return ends[0].link;
}

static void close_link(struct link **link)
{
    if (*link)
        (*link)->close(*link);
    *link = NULL;
}

static void close_cable(void)
{
    close_link(&ends[0].link);
    close_link(&ends[1].link);
}

/* A proxy keeps the variables with which it started. */
static void close_all(void)
{
    close_cable();
    proxy_pool_clear();
}

static bool take_violation(void)
{
    char path[sizeof folder + 16];
    snprintf(path, sizeof path, "%s/violation", folder);
    return unlink(path) == 0;
}

static int set_up(void **state)
{
    (void)state;
    timeout = PATIENCE;
    trial = rdma_cable("", timeout).trial;
    struct address address;
    assert_ok(address_make(&address, "127.0.0.1", 0));
    int listener = address_bind(&address);
    assert_int_equal(listen(listener, 1), 0);
    assert_ok(ends[0].side = tcp_link(address_dial(&address), NULL, PATIENCE));
    descriptors_wait(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, clock_now() + 1);
    assert_ok(ends[1].side = tcp_link(address_accept(listener), NULL, PATIENCE));
    close(listener);
    for (int i = 0; i < 2; i++)
        memset(ends[i].meter, 0, sizeof *ends[i].meter);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    close_all();
    setenv("YOKE_RDMA_PROXY", "1", 1);
    close_link(&ends[0].side);
    close_link(&ends[1].side);
    unsetenv("SHIM_LOSS");
    unsetenv("SHIM_DAMAGE");
    return take_violation();
}

/* A message is the stretch of noise that its number picks. */
static void send_noise(int from, size_t number, size_t size)
{
    char *data = noise + number % 4096;
    struct iovec parts[] = {{data, size / 3}, {NULL, 0}, {data + size / 3, size - size / 3}};
    assert_ok(ends[from].link->send(ends[from].link, parts, 3));
}

static void expect_noise(int at, size_t number, size_t size)
{
    struct buffer message = {0};
    assert_ok(link_receive(ends[at].link, &message, clock_now() + PATIENCE));
    assert_int_equal(message.size, size);
    assert_int_equal(memcmp(message.data, noise + number % 4096, size), 0);
    buffer_free(&message);
}

/* While one end receives, the other makes no calls. */
static void exchange(void)
{
    size_t small = packet_room(LANE_SMALL), bulk = packet_room(LANE_BULK);
    size_t sizes[] = {0,    1,        small - 1,    small,   small + 1, bulk / 2 - 1, bulk / 2,
                      bulk, bulk + 1, 3 * bulk - 1, LARGEST, 0,         20000};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++)
        send_noise((int)(i % 2), i, sizes[i / 2]);
    for (int at = 0; at < 2; at++)
        for (size_t i = 1 - at; i < 2 * COUNT_OF(sizes); i += 2)
            expect_noise(at, i, sizes[i / 2]);
}

static void every_variant_of_the_driver_carries_messages(void **state)
{
    (void)state;
    const char *variants[] = {"",          "remote-access,late-receives",
                              "mtu-1024",  "source-gid-1,mtu-1024",
                              "no-ipv4",   "mtu-1024,silent",
                              "no-events", "shallow",
                              "port-2",    "no-flow-control"};
    for (size_t i = 0; i < 2 * COUNT_OF(variants); i++) {
        setenv("YOKE_RDMA_PROXY", i % 2 ? "1" : "0", 1);
        assert_ok(open_cable(variants[i / 2], NULL));
        exchange();
        close_all();
    }
    assert_int_equal(ends[0].meter->dropped, 0); /* the windows never outran the receives */
}

static void lost_and_damaged_packets_are_sent_again(void **state)
{
    (void)state;
    setenv("SHIM_LOSS", "0.1", 1);
    setenv("SHIM_DAMAGE", "0.1", 1);
    const char *variants[] = {"", "no-events", "mute-events", "shallow,no-flow-control"};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        assert_ok(open_cable(variants[i], NULL));
        exchange();
        for (size_t turn = 0; turn < 100; turn++) {
            send_noise((int)(turn % 2), turn, turn);
            expect_noise((int)(1 - turn % 2), turn, turn);
        }
        close_cable();
    }
    assert_true(ends[0].meter->dropped > 10 && ends[0].meter->damaged > 10);
}

static void unread_messages_wait_at_the_sender(void **state)
{
    (void)state;
    assert_ok(open_cable("", NULL));
    size_t counts[] = {3 * MOST_UNREAD, 2 * CREDIT / LARGEST}, sizes[] = {100, LARGEST};
    for (size_t round = 0; round < 2; round++) {
        for (size_t i = 0; i < counts[round]; i++)
            send_noise(0, i, sizes[round]);
        assert_false(ends[0].link->settle(ends[0].link));
        assert_true(ends[0].meter->bytes < 3 * CREDIT / 2);
        for (size_t i = 0; i < counts[round]; i++)
            expect_noise(1, i, sizes[round]);
    }
}

static void expect_loss(int at, const char *words)
{
    struct buffer message = {0};
    assert_int_equal(ends[at].link->receive(ends[at].link, &message, clock_now() + PATIENCE), LOST);
    assert_refused(false, words);
    assert_refused(link_send(ends[at].link, "x", 1), words);
}

static void what_was_sent_before_closing_arrives(void **state)
{
    (void)state;
    assert_ok(open_cable("", NULL));
    struct buffer message = {0};
    assert_int_equal(ends[1].link->receive(ends[1].link, &message, clock_now() + 0.01), LATE);
    send_noise(0, 7, LARGEST);
    while (!ends[0].link->settle(ends[0].link))
        usleep(1000);
    close_link(&ends[0].link);
    expect_noise(1, 7, LARGEST);
    expect_loss(1, "it closed the connection");
}

static void a_cut_cable_is_an_error_at_both_ends(void **state)
{
    (void)state;
    timeout = 1;
    assert_ok(open_cable("", NULL));
    ends[0].meter->fault = ends[1].meter->fault = FAULT_CUT;
    send_noise(0, 0, LARGEST);
    expect_loss(0, "nothing has come through rdma_0_1_0 for 1 s");
    expect_loss(1, "nothing has come through rdma_1_0_0");
}

static void a_failed_completion_is_an_error(void **state)
{
    (void)state;
    assert_ok(open_cable("", NULL));
    ends[0].meter->fault = FAULT_BROKEN;
    expect_loss(0, "a send on rdma_0_1_0 failed");
}

static void set_fault(enum fault fault)
{
    ends[0].meter->fault = ends[1].meter->fault = fault;
}

/* The crash is in the proxies. Only their successors make new protection domains. */
static void a_pulled_cable_crashes_no_rank_and_works_again(void **state)
{
    (void)state;
    assert_ok(open_cable("", NULL));
    set_fault(FAULT_UNPLUGGED);
    expect_loss(0, "the RDMA library has crashed on rdma_0_1_0");
    expect_loss(1, "the RDMA library has crashed on rdma_1_0_0");
    close_cable();
    assert_refused(open_cable("", NULL), "is down");
    set_fault(FAULT_NONE);
    for (int link = 0; link < 3; link++) {
        assert_ok(open_cable("", NULL));
        exchange();
        close_cable();
    }
    assert_int_equal(ends[0].meter->domains, 2);
}

static void nothing_is_released_after_the_peer_lost_power(void **state)
{
    (void)state;
    timeout = 0.5;
    assert_ok(open_cable("", NULL));
    set_fault(FAULT_POWER_LOST);
    expect_loss(0, "nothing has come through");
    close_cable();
    assert_refused(open_cable("", NULL), "is down");
    close_all();
    assert_false(take_violation());
}

static void a_hung_driver_is_replaced(void **state)
{
    (void)state;
    timeout = 0.5;
    assert_ok(open_cable("", NULL));
    ends[0].meter->fault = FAULT_HUNG;
    expect_loss(0, "nothing has come through");
    close_cable();
    set_fault(FAULT_NONE);
    timeout = PATIENCE;
    assert_ok(open_cable("", NULL));
    exchange();
}

static void a_region_never_crosses_4_gib(void **state)
{
    (void)state;
    struct proxy_channel *channels[1200];
    for (size_t i = 0; i < COUNT_OF(channels); i++) {
        assert_ok(channels[i] = proxy_channel_map(-1));
        assert_int_equal((uintptr_t)channels[i] >> 32,
                         ((uintptr_t)channels[i] + proxy_channel_bytes() - 1) >> 32);
    }
    assert_int_not_equal((uintptr_t)channels[0] >> 32, (uintptr_t)channels[COUNT_OF(channels) - 1] >> 32);
    for (size_t i = 0; i < COUNT_OF(channels); i++)
        munmap(channels[i], proxy_channel_bytes());
}

static void both_ends_learn_why_a_cable_cannot_open(void **state)
{
    (void)state;
    assert_refused(open_cable("", "rdma_en9"),
                   "at the other end, there is no RDMA device rdma_en9, only rdma_0");
    assert_refused(open_cable("down", NULL), "rdma_0_1_0 is down");
    assert_refused(open_cable("busy", NULL), "no queue pair left");
    assert_refused(open_cable("stale", NULL), "restart this Mac");
    assert_refused(open_cable("bridge", NULL), "Thunderbolt Bridge is off");
    trial = RDMA_BRIEF_TRIAL;
    assert_refused(open_cable("", "rdma_1_0_1"), "nothing arrives through rdma_0_1_0");
    assert_non_null(strstr(ends[1].error, "nothing arrives through rdma_1_0_1"));
    assert_ok(open_cable("", NULL));
    close_cable();
    struct rdma_cable cable = rdma_cable("rdma_0_1_0", timeout);
    assert_refused(rdma_open(&cable, ends[0].side, clock_now() + 0.05), "did not answer");
}

static uint64_t sum_of(const struct packet *packet)
{
    return packet_sum(packet, packet_sum_data(packet, 1));
}

static void the_checksum_sees_every_bit_and_its_place(void **state)
{
    (void)state;
    enum { SIZE = 1001 };
    struct packet *packet = allocate(1, sizeof *packet + SIZE);
    uint8_t *bytes = (uint8_t *)packet;
    packet->size = SIZE;
    static uint64_t sums[8 * (sizeof *packet + SIZE)];
    size_t count = 0;
    sums[count++] = sum_of(packet);
    for (size_t bit = 8 * sizeof packet->checksum; bit < COUNT_OF(sums); bit++) {
        bytes[bit / 8] ^= 1 << bit % 8;
        if (packet->size <= SIZE)
            sums[count++] = sum_of(packet);
        bytes[bit / 8] ^= 1 << bit % 8;
    }
    size_t equal = 0;
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; k < i; k++)
            equal += sums[i] == sums[k];
    assert_int_equal(equal, 0);
    assert_int_not_equal(packet_sum_data(packet, 1), packet_sum_data(packet, 2));
    free(packet);
}

static void *destroy_pair(void *pair)
{
    verbs.destroy_qp(pair);
    return NULL;
}

/* Connects two queue pairs by hand and sends a frame, with the one mistake that is named. */
static void misbehave(const char *mistake)
{
#define MISTAKE(name) (strcmp(mistake, name) == 0)
    struct ibv_qp *pairs[2];
    struct ibv_sge places[2];
    union ibv_gid gids[2];
    for (int i = 0; i < 2; i++) {
        struct ibv_context *context = verbs_open(i ? "rdma_1_0_0" : "rdma_0_1_0");
        struct ibv_pd *domain = verbs.alloc_pd(context);
        if (MISTAKE("one protection domain"))
            verbs.alloc_pd(context);
        while (MISTAKE("need a reboot") && verbs.dealloc_pd(domain) == 0)
            domain = verbs.alloc_pd(context);
        struct ibv_qp_init_attr wish = {.cap = {MISTAKE("4095") ? 4096 : 2, 2, 1 + MISTAKE("one SGE"), 1, 0},
                                        .qp_type = MISTAKE("UC") ? IBV_QPT_RC : IBV_QPT_UC};
        for (int k = 0; k < (MISTAKE("10 queue pairs") ? 11 : 1); k++) {
            wish.send_cq = wish.recv_cq = verbs.create_cq(context, 8, NULL, NULL, 0);
            pairs[i] = verbs.create_qp(domain, &wish);
        }
        struct region memory;
        region_map(&memory, 1 << 16, false);
        char *start = (char *)memory.data + MISTAKE("whole pages");
        if (MISTAKE("4 GiB"))
            start -= ((uintptr_t)start & UINT32_MAX) + memory.size / 2;
        if (MISTAKE("one region"))
            verbs.reg_mr(domain, start, memory.size, IBV_ACCESS_LOCAL_WRITE);
        places[i] = (struct ibv_sge){(uintptr_t)start, FRAME,
                                     verbs.reg_mr(domain, start, memory.size, IBV_ACCESS_LOCAL_WRITE)->lkey};
        verbs.query_gid(context, 1, 1, &gids[i]);
    }
    for (int i = 0; i < 2; i++) {
        struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT,
                                    .qp_access_flags = IBV_ACCESS_LOCAL_WRITE,
                                    .path_mtu = IBV_MTU_4096,
                                    .dest_qp_num = pairs[!i]->qp_num,
                                    .ah_attr = {{gids[!i], .sgid_index = 1}, .is_global = 1, .port_num = 1}};
        verbs.modify_qp(pairs[i], &state,
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
        state.qp_state = IBV_QPS_RTR;
        verbs.modify_qp(pairs[i], &state,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN);
        state.qp_state = MISTAKE("ERR") ? IBV_QPS_ERR : IBV_QPS_RTS;
        verbs.modify_qp(pairs[i], &state, IBV_QP_STATE | IBV_QP_SQ_PSN);
    }
    places[1].length += MISTAKE("met a receive of 2") ? 1 : MISTAKE("were granted") ? 2 * FRAME : 0;
    places[0].lkey += MISTAKE("registered");
    struct ibv_recv_wr receive = {.sg_list = &places[1], .num_sge = 1}, *refused_receive;
    struct ibv_send_wr send = {.sg_list = &places[0],
                               .num_sge = 1,
                               .opcode = MISTAKE("only plain") ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
                               .send_flags = IBV_SEND_SIGNALED},
                       *refused_send;
    ends[0].meter->fault = MISTAKE("lost power") ? FAULT_POWER_LOST : FAULT_NONE;
    if (MISTAKE("lost power"))
        verbs.dealloc_pd(pairs[0]->pd);
    struct ibv_qp_init_attr wish = {NULL, pairs[1]->send_cq, pairs[1]->send_cq, .cap = {2, 2, 1, 1, 0},
                                    IBV_QPT_UC};
    for (pthread_t thread; MISTAKE("is destroyed"); pthread_join(thread, NULL)) {
        pthread_create(&thread, NULL, destroy_pair, verbs.create_qp(pairs[1]->pd, &wish));
        while (!device_of(pairs[1]->context)->destroying && device_of(pairs[1]->context)->pairs > 1)
            continue;
        if (device_of(pairs[1]->context)->destroying)
            break;
    }
    ibv_post_recv(pairs[1], &receive, &refused_receive);
    ibv_post_send(pairs[0], &send, &refused_send);
}

static void the_shim_fails_what_breaks_a_rule(void **state)
{
    (void)state;
    setenv("SHIM_QUIRKS", "", 1);
    const char *mistakes[] = {"",
                              "UC",
                              "4095",
                              "one SGE",
                              "10 queue pairs",
                              "whole pages",
                              "ERR",
                              "were granted",
                              "registered",
                              "only plain",
                              "met a receive of 2",
                              "one protection domain",
                              "one region",
                              "4 GiB",
                              "lost power",
                              "is destroyed",
                              "need a reboot"};
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        int said[2], status;
        assert_int_equal(pipe(said), 0);
        pid_t child = fork();
        if (child == 0) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0});
            dup2(said[1], STDERR_FILENO);
            misbehave(mistakes[i]);
            _exit(0);
        }
        close(said[1]);
        waitpid(child, &status, 0);
        char rule[256] = "";
        assert_int_equal(read(said[0], rule, sizeof rule - 1) > 0, i > 0);
        close(said[0]);
        assert_int_equal(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT, i > 0);
        assert_non_null(strstr(rule, mistakes[i]));
        assert_int_equal(take_violation(), i > 0);
    }
}

static int install_shim(void **state)
{
    (void)state;
    assert_non_null(mkdtemp(folder));
    setenv(VERBS_LIBRARY_VARIABLE, SHIM_LIBRARY, 1);
    setenv("YOKE_RDMA_PROXY", "1", 1);
    setenv("YOKE_PROGRAM", PROGRAM, 1);
    setenv("SHIM_FOLDER", folder, 1);
    setenv("SHIM_RANKS", "2", 1);
    setenv("SHIM_CABLES", "2", 1);
    for (int i = 0; i < 2; i++) {
        char *path = format_text("%s/rdma_%d_%d_0", folder, i, !i);
        int file = open(path, O_RDWR | O_CREAT, 0600);
        assert_int_equal(ftruncate(file, sizeof(struct meter)), 0);
        ends[i].meter = mmap(NULL, sizeof(struct meter), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        free(path);
    }
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)random_bits(1, i);
    return 0;
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_shim(void **state)
{
    (void)state;
    return nftw(folder, remove_one, 4, FTW_DEPTH | FTW_PHYS);
}

#define cable_test(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_checksum_sees_every_bit_and_its_place),
        cmocka_unit_test(the_shim_fails_what_breaks_a_rule),
        cable_test(every_variant_of_the_driver_carries_messages),
        cable_test(lost_and_damaged_packets_are_sent_again),
        cable_test(unread_messages_wait_at_the_sender),
        cable_test(what_was_sent_before_closing_arrives),
        cable_test(a_cut_cable_is_an_error_at_both_ends),
        cable_test(a_failed_completion_is_an_error),
        cable_test(a_pulled_cable_crashes_no_rank_and_works_again),
        cable_test(nothing_is_released_after_the_peer_lost_power),
        cable_test(a_hung_driver_is_replaced),
        cmocka_unit_test(a_region_never_crosses_4_gib),
        cable_test(both_ends_learn_why_a_cable_cannot_open),
    };
    return cmocka_run_group_tests(tests, install_shim, remove_shim);
}
