/* Energy, from a folder of counters that the tests make. */
#include <stdio.h>
#include <stdlib.h>

#include "base/energy.h"
#include "base/json.h"
#include "folder.h"

#define RAPL "class/powercap/intel-rapl"
#define HWMON "class/hwmon/hwmon"

static struct energy *open_here(void)
{
    setenv("YOKE_SYSFS", ".", 1);
    struct energy *energy = energy_open();
    assert_ok(energy);
    return energy;
}

static void assert_reading(struct energy *energy, const char *expected)
{
    json_t *reading = energy_read(energy);
    char *text = json_dumps(reading, JSON_COMPACT);
    assert_string_equal(text, expected);
    free(text);
    json_decref(reading);
}

static void packages_and_memory_add_up_across_a_wrap(void **state)
{
    (void)state;
    static const char *const zones[][2] = {
        {":0", "package-0"}, {":0:0", "core"}, {":0:1", "dram"}, {":1", "psys"}, {"-mmio:0", "package-0"}};
    for (size_t i = 0; i < COUNT_OF(zones); i++) {
        put_file(zones[i][1], RAPL "%s/name", zones[i][0]);
        put_file("9000000\n", RAPL "%s/energy_uj", zones[i][0]);
        put_file("10000000\n", RAPL "%s/max_energy_range_uj", zones[i][0]);
    }
    put_file("0\n", HWMON "0/energy1_input");
    struct energy *energy = open_here();
    for (size_t i = 0; i < COUNT_OF(zones); i++)
        put_file(i ? "9500000\n" : "2000000\n", RAPL "%s/energy_uj", zones[i][0]);
    put_file("70000000\n", HWMON "0/energy1_input");
    assert_reading(energy, "{\"joules\":3.5,\"counters\":[\"package-0\",\"dram\"]}");
    energy_close(energy);
}

static void a_socket_stands_for_its_cores_and_may_restart(void **state)
{
    (void)state;
    put_file("Ecore000\n", HWMON "3/energy1_label");
    put_file("Esocket0\n", HWMON "3/energy2_label");
    put_file("1000000\n", HWMON "3/energy1_input");
    put_file("8000000\n", HWMON "3/energy2_input");
    struct energy *energy = open_here();
    put_file("2000000\n", HWMON "3/energy1_input");
    put_file("250000\n", HWMON "3/energy2_input");
    assert_reading(energy, "{\"joules\":0.25,\"counters\":[\"Esocket0\"]}");
    energy_close(energy);
}

static void a_counter_that_cannot_be_read_is_named(void **state)
{
    (void)state;
    put_file("package-0\n", RAPL ":0/name");
    assert_ok(folder_create(RAPL ":0/energy_uj"));
    struct energy *energy = open_here();
    assert_reading(energy, "{\"absent\":\"cannot read ./" RAPL ":0/energy_uj: Is a directory\"}");
    energy_close(energy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        unit_test_in_folder(packages_and_memory_add_up_across_a_wrap),
        unit_test_in_folder(a_socket_stands_for_its_cores_and_may_restart),
        unit_test_in_folder(a_counter_that_cannot_be_read_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
