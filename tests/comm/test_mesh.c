#include "unit.h"

#include <unistd.h>

#include "comm/mesh.h"

static void addresses_are_parsed_and_printed_alike(void **state)
{
    (void)state;
    struct address address;
    assert_ok(address_parse(&address, "10.0.0.1:65535"));
    assert_string_equal(address.ip, "10.0.0.1");
    assert_string_equal(address.text, "10.0.0.1:65535");
    assert_ok(address_parse(&address, "[0::1]:80"));
    assert_string_equal(address.text, "[::1]:80");
    assert_true(address_is_loopback(&address));
    assert_refused(address_parse(&address, "10.0.0.1"), "IP:PORT");
    assert_refused(address_parse(&address, "10.0.0.1:8x"), "IP:PORT");
    assert_refused(address_parse(&address, "10.0.0.1:65536"), "65536");
    assert_refused(address_parse(&address, "studio:80"), "'studio' is not an IP address");
    assert_refused(address_parse(&address, "[]:80"), "not an IP address");
    assert_refused(address_parse(&address, ":80"), "not an IP address");
}

static void joining_has_a_deadline(void **state)
{
    (void)state;
    static struct job_env job_env = {.size = 2, .ranks = {{.host = "ash"}, {.host = "elm"}}};
    struct address *address = job_env.ranks[1].addresses;
    assert_ok(job_env_add_address(&job_env, 0, "127.0.0.1:0") &&
              job_env_add_address(&job_env, 1, "127.0.0.1:0"));
    int silent = address_bind(address);
    assert_ok(silent >= 0);
    assert_int_equal(listen(silent, 1), 0);

    struct connections connections[2];
    assert_refused(mesh_connect(&job_env, false, 0.05, connections), "within 0.05 s: no answer");
    job_env.rank = 1;
    assert_refused(mesh_connect(&job_env, false, 0.05, connections), "cannot listen on 127.0.0.1:");
    close(silent);
    assert_refused(mesh_connect(&job_env, false, 0.05, connections), "rank 0 on ash did not connect");
    job_env.rank = 0;
    assert_refused(mesh_connect(&job_env, false, 0.05, connections),
                   "cannot reach rank 1 on elm at 127.0.0.1:");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(addresses_are_parsed_and_printed_alike),
        cmocka_unit_test(joining_has_a_deadline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
