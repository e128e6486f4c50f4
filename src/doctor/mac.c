/* A port of the Thunderbolt Bridge has no address and passes no packet up, so on a Mac that was never set up,
 * only the system knows where its cables lead. */
#include "doctor/mac.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "launch/channel.h"
#include "launch/process.h"

enum { LARGEST_OUTPUT = 4 << 20 };

/* Fills an empty buffer with what a program prints. */
static bool capture(const char *const *command, struct buffer *output, double deadline)
{
    struct process process;
    if (!process_start(&process, command, (struct process_options){.detached = true, .mortal = true}))
        return false;
    int *pipe = &process.pipes[STDOUT_FILENO];
    while (*pipe >= 0 && output->size < LARGEST_OUTPUT && clock_now() < deadline) {
        descriptors_wait(&(struct pollfd){.fd = *pipe, .events = POLLIN}, 1, deadline);
        channel_read(pipe, output);
    }
    bool whole = *pipe < 0;
    process_free(&process);
    return (whole && output->size) || failure("%s gave no answer", command[0]);
}

/* networksetup prints "Hardware Port: Thunderbolt 2", and on the next line "Device: en3". */
static json_t *nic_of(const json_t *nics, const char *ports, const char *receptacle)
{
    char heading[64];
    snprintf(heading, sizeof heading, "Hardware Port: Thunderbolt %.8s\nDevice: ", receptacle);
    const char *name = strstr(ports, heading);
    if (!name)
        return NULL;
    name += strlen(heading);
    size_t length = strcspn(name, "\n");
    for (size_t i = 0; i < json_array_size(nics); i++) {
        const char *interface = json_text(json_array_get(nics, i), "interface");
        if (interface && strlen(interface) == length && strncmp(interface, name, length) == 0)
            return json_array_get(nics, i);
    }
    return NULL;
}

/* Docks and displays are items too, but only a computer has a domain. */
static void take_bus(const json_t *nics, const char *ports, const json_t *bus)
{
    const char *receptacle = json_text(json_member(bus, "receptacle_1_tag"), "receptacle_id_key");
    json_t *nic = receptacle ? nic_of(nics, ports, receptacle) : NULL;
    if (!nic)
        return;
    json_object_set(nic, "thunderbolt", json_member(bus, "domain_uuid_key"));
    const json_t *items = json_member(bus, "_items");
    for (size_t i = 0; i < json_array_size(items) && !json_member(nic, "faces"); i++)
        json_object_set(nic, "faces", json_member(json_array_get(items, i), "domain_uuid_key"));
}

static bool add_thunderbolt(const json_t *nics, double deadline)
{
    struct buffer ports = {0}, text = {0};
    bool ok =
        capture((const char *[]){"networksetup", "-listallhardwareports", NULL}, &ports, deadline) &&
        capture((const char *[]){"system_profiler", "SPThunderboltDataType", "-json", NULL}, &text, deadline);
    json_t *profile = ok ? json_parse("system_profiler's answer", text.data, text.size) : NULL;
    const json_t *buses = json_member(profile, "SPThunderboltDataType");
    for (size_t i = 0; ok && i < json_array_size(buses); i++)
        take_bus(nics, ports.data, json_array_get(buses, i));
    ok = profile;
    json_decref(profile);
    buffer_free(&ports);
    buffer_free(&text);
    return ok;
}

void mac_describe(json_t *info, double deadline)
{
    struct buffer release = {0};
    if (capture((const char *[]){"sw_vers", "-productVersion", NULL}, &release, deadline)) {
        json_object_set_new(info, "system", json_of_text("macOS"));
        json_object_set_new(info, "release", json_of_bytes(release.data, strcspn(release.data, "\n")));
        if (!add_thunderbolt(json_member(info, "outlets"), deadline))
            json_object_set_new(info, "no_thunderbolt", json_of_text(error_message()));
    }
    buffer_free(&release);
}
