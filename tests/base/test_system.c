/* The machine, and random numbers. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "base/system.h"
#include "folder.h"

static void the_program_and_its_cores_are_found(void **state)
{
    (void)state;
    char *path = system_program_path();
    assert_true(path[0] == '/');
    assert_string_equal(strrchr(path, '/'), "/test_system");
    free(path);
    assert_in_range(system_cores(), 1, sysconf(_SC_NPROCESSORS_CONF));
}

static void the_tightest_quota_above_a_group_counts(void **state)
{
    (void)state;
    assert_int_equal(system_quota("."), SIZE_MAX);
    put_file("0::/jobs/ours\n", "proc/self/cgroup");
    put_file("max 100000\n", "sys/fs/cgroup/jobs/ours/cpu.max");
    assert_int_equal(system_quota("."), SIZE_MAX);
    put_file("650000 100000\n", "sys/fs/cgroup/jobs/cpu.max");
    assert_int_equal(system_quota("."), 6);
    put_file("5000 100000\n", "sys/fs/cgroup/cpu.max");
    assert_int_equal(system_quota("."), 1);
}

static void a_quota_of_version_1_counts(void **state)
{
    (void)state;
    put_file("3:cpuset:/other\n2:cpu,cpuacct:/ours\n", "proc/self/cgroup");
    static const char *const groups[][2] = {{"", "-1\n"}, {"/ours", "150000\n"}, {"/other", "50000\n"}};
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        put_file(groups[i][1], "sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", groups[i][0]);
        put_file("50000\n", "sys/fs/cgroup/cpu%s/cpu.cfs_period_us", groups[i][0]);
    }
    assert_int_equal(system_quota("."), 3);
}

static void the_tightest_memory_limit_of_either_version_counts(void **state)
{
    (void)state;
    put_file("4:cpu:/other\n3:blkio,memory:/old\n0::/jobs/ours\n", "proc/self/cgroup");
    put_file("max\n", "sys/fs/cgroup/jobs/ours/memory.max");
    put_file("1000\n", "sys/fs/cgroup/memory/other/memory.limit_in_bytes");
    assert_int_equal(system_memory_quota("."), SIZE_MAX);
    put_file("9000000000\n", "sys/fs/cgroup/jobs/memory.max");
    assert_int_equal(system_memory_quota("."), 9000000000);
    put_file("8000000000\n", "sys/fs/cgroup/jobs/ours/memory.high");
    assert_int_equal(system_memory_quota("."), 8000000000);
    put_file("7000000000\n", "sys/fs/cgroup/memory/old/memory.limit_in_bytes");
    assert_int_equal(system_memory_quota("."), 7000000000);
}

static void only_touched_pages_count_as_memory(void **state)
{
    (void)state;
    const size_t touched = 64 << 20, mapped = 16 * touched;
    struct region region;
    assert_ok(region_map(&region, mapped, false));
    memset(region.data, 1, touched);
    assert_in_range(system_peak_memory(), touched, mapped / 2);
    assert_true(system_memory() > system_peak_memory());
    assert_int_equal(((char *)region.data)[mapped - 1], 0);
    region_unmap(&region);
    assert_null(region.data);
}

static void less_memory_is_available_than_installed(void **state)
{
    (void)state;
    size_t available;
    assert_true(system_available_memory(&available));
    assert_in_range(available, 1 << 20, system_installed_memory());
}

static void *fill_stack(void *filled)
{
    volatile char room[2 << 20];
    for (size_t i = sizeof room; i > 0; i -= 1024)
        room[i - 1] = 1;
    *(bool *)filled = room[1023];
    return NULL;
}

static void a_thread_has_megabytes_of_stack(void **state)
{
    (void)state;
    pthread_t thread;
    bool filled = false;
    assert_ok(system_start_thread(&thread, fill_stack, &filled));
    pthread_join(thread, NULL);
    assert_true(filled);
}

static void a_device_can_be_polled(void **state)
{
    (void)state;
    struct pollfd watches[] = {{.fd = -1, .events = POLLIN}, {open("/dev/null", O_RDWR), POLLOUT, 0}};
    assert_int_equal(system_poll(watches, COUNT_OF(watches), 10000), 1);
    assert_int_equal(watches[1].revents, POLLOUT);
    close(watches[1].fd);
}

/* Only its end closes the child's copy of the pipe. */
static void a_child_ends_with_its_parent(void **state)
{
    (void)state;
    int life[2], ready[2];
    assert_int_equal(pipe(life), 0);
    assert_int_equal(pipe(ready), 0);
    pid_t parent = fork();
    if (parent == 0) {
        if (fork() != 0)
            _exit(read(ready[0], &(char){0}, 1) != 1);
        system_end_with_parent();
        if (write(ready[1], "", 1) == 1)
            sleep(60);
        _exit(0);
    }
    close(life[1]);
    assert_int_equal(waitpid(parent, NULL, 0), parent);
    assert_int_equal(system_poll(&(struct pollfd){life[0], POLLIN, 0}, 1, 30000), 1);
    close(life[0]);
    close(ready[0]);
    close(ready[1]);
}

static void random_numbers_are_splitmix64(void **state)
{
    (void)state;
    assert_int_equal(random_bits(0, 0), 0xe220a8397b1dcdaf);
    assert_int_equal(random_bits(0, 1), 0x6e789e6aa1b965f4);
    assert_int_equal(hash_bytes(0, "foobar", 6), random_mix(0x85944171f73967e8)); /* FNV-1a's test vector */
}

static void units_are_uniform_along_seeds_and_indices(void **state)
{
    (void)state;
    size_t along_index[10] = {0}, along_seed[10] = {0};
    for (uint64_t i = 0; i < 100000; i++) {
        along_index[(size_t)(random_unit(7, i) * 10)]++;
        along_seed[(size_t)(random_unit(i, 7) * 10)]++;
    }
    for (size_t bin = 0; bin < 10; bin++) { /* four standard deviations */
        assert_in_range(along_index[bin], 9620, 10380);
        assert_in_range(along_seed[bin], 9620, 10380);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_program_and_its_cores_are_found),
        unit_test_in_folder(the_tightest_quota_above_a_group_counts),
        unit_test_in_folder(a_quota_of_version_1_counts),
        unit_test_in_folder(the_tightest_memory_limit_of_either_version_counts),
        cmocka_unit_test(only_touched_pages_count_as_memory),
        cmocka_unit_test(less_memory_is_available_than_installed),
        cmocka_unit_test(a_thread_has_megabytes_of_stack),
        cmocka_unit_test(a_device_can_be_polled),
        cmocka_unit_test(a_child_ends_with_its_parent),
        cmocka_unit_test(random_numbers_are_splitmix64),
        cmocka_unit_test(units_are_uniform_along_seeds_and_indices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
