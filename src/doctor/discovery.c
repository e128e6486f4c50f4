#include "doctor/discovery.h"

#include <fcntl.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "base/system.h"
#include "comm/stream.h"

enum { REPEATS = 3, LARGEST_DISCOVERY = 256, MOST_HEARD = 4096, RECEIVE_BYTES = 2 << 20 };

/* It is enough that one of two hosts hears the other, and the later finds the earlier's discovery packets
 * waiting. */
static const double PAUSE_SECONDS = 0.03;

int discovery_open(int *port)
{
    struct sockaddr_in6 address = {.sin6_family = AF_INET6};
    int descriptor = socket(AF_INET6, SOCK_DGRAM, 0);
    if (descriptor < 0 || bind(descriptor, (struct sockaddr *)&address, sizeof address) != 0 ||
        getsockname(descriptor, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0) {
        descriptor_close(&descriptor);
        return -1;
    }
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    setsockopt(descriptor, IPPROTO_IPV6, IPV6_MULTICAST_LOOP, &(unsigned){0}, sizeof(unsigned));
    setsockopt(descriptor, SOL_SOCKET, SO_RCVBUF, &(int){RECEIVE_BYTES}, sizeof(int));
    *port = ntohs(address.sin6_port);
    return descriptor;
}

/* An interface that cannot send is simply not heard. */
static void send_through(int socket, const json_t *order, json_t *interface)
{
    unsigned index = json_is_string(interface) ? if_nametoindex(json_string_value(interface)) : 0;
    json_t *discovery =
        json_pack("[O, O, O]", json_member(order, "token"), json_member(order, "host"), interface);
    struct buffer text = {0};
    bool ready = index && discovery && json_append(&text, discovery) &&
                 setsockopt(socket, IPPROTO_IPV6, IPV6_MULTICAST_IF, &index, sizeof index) == 0;
    const json_t *ports = json_member(order, "ports");
    for (size_t i = 0; ready && i < json_array_size(ports); i++) {
        struct sockaddr_in6 everyone = {.sin6_family = AF_INET6,
                                        .sin6_port = htons(json_integer_value(json_array_get(ports, i))),
                                        .sin6_addr.s6_addr = {0xff, 0x02, [15] = 1},
                                        .sin6_scope_id = index};
        sendto(socket, text.data, text.size, 0, (struct sockaddr *)&everyone, sizeof everyone);
    }
    buffer_free(&text);
    json_decref(discovery);
}

static void add_once(json_t *list, json_t *item)
{
    bool wanted = item && json_array_size(list) < MOST_HEARD;
    for (size_t i = 0; wanted && i < json_array_size(list); i++)
        wanted = !json_equal(item, json_array_get(list, i));
    if (wanted)
        json_array_append(list, item);
    json_decref(item);
}

/* The scope of a link-local sender is the interface through which it came. */
static bool hear(int socket, const json_t *order, json_t *heard)
{
    char text[LARGEST_DISCOVERY], ours[IF_NAMESIZE];
    struct sockaddr_in6 sender = {0};
    ssize_t size =
        recvfrom(socket, text, sizeof text, 0, (struct sockaddr *)&sender, &(socklen_t){sizeof sender});
    json_t *discovery = size > 0 ? json_parse("a beacon", text, size) : NULL;
    if (json_equal(json_array_get(discovery, 0), json_member(order, "token")) &&
        if_indextoname(sender.sin6_scope_id, ours))
        add_once(heard, json_pack("[o, O, O]", json_of_text(ours), json_array_get(discovery, 1),
                                  json_array_get(discovery, 2)));
    json_decref(discovery);
    return size >= 0;
}

json_t *discovery_exchange(int socket, const json_t *order)
{
    const json_t *interfaces = json_member(order, "interfaces");
    json_t *heard = json_new_array();
    for (int repeat = 0; socket >= 0 && repeat < REPEATS; repeat++) {
        for (size_t i = 0; i < json_array_size(interfaces); i++)
            send_through(socket, order, json_array_get(interfaces, i));
        double end = clock_now() + PAUSE_SECONDS;
        do {
            if (!hear(socket, order, heard))
                descriptors_wait(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, end);
        } while (clock_now() < end);
    }
    return heard;
}
