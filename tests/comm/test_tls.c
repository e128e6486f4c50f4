#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "base/random.h"
#include "comm/tls.h"
#include "unit.h"

struct tls_pair {
    int sockets[2];
    struct tls *ends[2];
    int statuses[2];
};

static struct tls_pair shake_hands(uint8_t client_key, uint8_t server_key)
{
    struct tls_pair pair = {0};
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.sockets), 0);
    for (int i = 0; i < 2; i++) {
        fcntl(pair.sockets[i], F_SETFL, O_NONBLOCK);
        assert_ok(pair.ends[i] = tls_create(pair.sockets[i], i == 0,
                                            (uint8_t[TLS_KEY_BYTES]){i ? server_key : client_key}));
    }
    for (int turn = 0; turn < 4; turn++)
        if (pair.statuses[turn % 2] == 0)
            pair.statuses[turn % 2] = tls_handshake(pair.ends[turn % 2]);
    return pair;
}

static void close_pair(struct tls_pair *pair)
{
    for (int i = 0; i < 2; i++) {
        tls_free(pair->ends[i]);
        descriptor_close(&pair->sockets[i]);
    }
}

static void another_key_is_refused_at_both_ends(void **state)
{
    (void)state;
    struct tls_pair pair = shake_hands(1, 2);
    assert_true(pair.statuses[0] == -EBADMSG && pair.statuses[1] == -EBADMSG);
    close_pair(&pair);
}

static void bytes_after_a_record_stay_in_the_socket(void **state)
{
    (void)state;
    struct tls_pair pair = shake_hands(1, 1);
    assert_true(pair.statuses[0] == 1 && pair.statuses[1] == 1);
    char text[8] = "";
    assert_int_equal(tls_write(pair.ends[0], &(struct iovec){"inside", 6}, 1), 6);
    assert_int_equal(write(pair.sockets[0], "after", 5), 5);
    assert_int_equal(tls_read(pair.ends[1], text, sizeof text), 6);
    assert_int_equal(read(pair.sockets[1], text, sizeof text), 5);
    assert_memory_equal(text, "after", 5);
    close_pair(&pair);
}

/* The first messages are larger than the socket's buffer, and the rest so many that the keys change twice. */
static void any_sizes_arrive_whole_across_key_updates(void **state)
{
    (void)state;
    enum { LARGEST = 700000 };
    static uint8_t sent[LARGEST], received[LARGEST];
    for (size_t i = 0; i < LARGEST; i++)
        sent[i] = (uint8_t)random_bits(1, i);
    struct tls_pair pair = shake_hands(1, 1);
    tls_read_ahead(pair.ends[1]);
    for (size_t message = 0, turn = 0; message < 140000; message++) {
        size_t size = 1 + random_bits(2, message) % (message < 50 ? LARGEST : 40);
        for (size_t written = 0, taken = 0; taken < size; turn++) {
            size_t middle = written + random_bits(3, turn) % (size - written + 1);
            struct iovec parts[] = {{sent + written, middle - written}, {sent + middle, size - middle}};
            ssize_t put = tls_write(pair.ends[0], parts, 2);
            ssize_t got = tls_read(pair.ends[1], received + taken, 1 + random_bits(4, turn) % (size - taken));
            assert_true(put >= 0 && got >= 0);
            written += put;
            taken += got;
        }
        assert_memory_equal(sent, received, size);
    }
    close_pair(&pair);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_key_is_refused_at_both_ends),
        cmocka_unit_test(bytes_after_a_record_stay_in_the_socket),
        cmocka_unit_test(any_sizes_arrive_whole_across_key_updates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
