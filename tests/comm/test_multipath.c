/* A new link that only one end takes, because the other gave its call up at the last moment. */
#include <fcntl.h>
#include <math.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/system.h"
#include "comm/multipath.h"
#include "comm/tcp.h"
#include "unit.h"

enum { TIMEOUT = 100 };

static void connect_pair(int sockets[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(bind(listener, any, size) == 0 && listen(listener, 1) == 0);
    assert_true(getsockname(listener, any, &size) == 0 && connect(sockets[0], any, size) == 0);
    assert_true((sockets[1] = accept(listener, NULL, NULL)) >= 0);
    close(listener);
}

static struct link *link_of(int descriptor)
{
    struct link *link;
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    assert_ok(link = tcp_link(descriptor, NULL, TIMEOUT));
    return link;
}

static void open_multipaths(struct multipath *multipaths[2])
{
    int sockets[2];
    connect_pair(sockets);
    for (size_t i = 0; i < 2; i++)
        assert_ok(multipaths[i] = multipath_open(
                      &(struct path_info){PATH_TCP, "TCP", .link = link_of(sockets[i])}, 1, TIMEOUT));
}

/* Returns once the multipath has taken the link, and closed it again. */
static void give_up_a_call(struct multipath *multipath)
{
    int sockets[2];
    char bytes[256];
    connect_pair(sockets);
    shutdown(sockets[0], SHUT_WR);
    multipath_replace(multipath, 0, link_of(sockets[1]));
    while (read(sockets[0], bytes, sizeof bytes) > 0)
        continue;
    close(sockets[0]);
}

static void messages_go_on_over_the_old_link(void **state)
{
    (void)state;
    struct multipath *multipaths[2];
    struct buffer message = {0};
    open_multipaths(multipaths);
    for (uint8_t turn = 0; turn < 4; turn++) {
        give_up_a_call(multipaths[1]);
        assert_ok(link_send(multipath_link(multipaths[turn % 2]), &turn, 1));
        assert_ok(link_receive(multipath_link(multipaths[!(turn % 2)]), &message, clock_now() + TIMEOUT));
        assert_true(message.size == 1 && *message.data == (char)turn);
    }
    links_close((struct link *[]){multipath_link(multipaths[0]), multipath_link(multipaths[1])}, 2);
    buffer_free(&message);
}

static void the_peers_end_is_still_seen(void **state)
{
    (void)state;
    struct multipath *multipaths[2];
    struct buffer message = {0};
    open_multipaths(multipaths);
    give_up_a_call(multipaths[1]);
    links_close((struct link *[]){multipath_link(multipaths[0])}, 1);
    assert_refused(link_receive(multipath_link(multipaths[1]), &message, INFINITY), LINK_CLOSED);
    links_close((struct link *[]){multipath_link(multipaths[1])}, 1);
    buffer_free(&message);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_go_on_over_the_old_link),
        cmocka_unit_test(the_peers_end_is_still_seen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
