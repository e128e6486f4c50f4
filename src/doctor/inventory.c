#include "doctor/inventory.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "base/address.h"
#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/devices.h"
#include "doctor/mac.h"

static json_t *available_memory(void)
{
    size_t bytes;
    return system_available_memory(&bytes) ? json_integer((json_int_t)bytes) : NULL;
}

static json_t *find_nic(const json_t *nics, const json_t *interface)
{
    for (size_t i = 0; interface && i < json_array_size(nics); i++)
        if (json_equal(json_member(json_array_get(nics, i), "interface"), interface))
            return json_array_get(nics, i);
    return NULL;
}

/* The mask's own family is not set on every system. */
static int prefix_of(const struct address *address, const struct sockaddr *mask)
{
    bool four = address->any.sa_family == AF_INET;
    size_t start = four ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);
    size_t end = start + (four ? sizeof(struct in_addr) : sizeof(struct in6_addr));
    int prefix = 0;
    for (size_t i = start; mask && i < smaller(end, system_netmask_size(mask)); i++)
        prefix += __builtin_popcount(((const uint8_t *)mask)[i]);
    return prefix;
}

static bool add_interface(json_t *nics, json_t *identity, const struct ifaddrs *entry)
{
    json_t *name = json_of_text(entry->ifa_name), *nic = find_nic(nics, name);
    if (!nic) {
        nic = json_pack("{s:O, s:b, s:b, s:b, s:[]}", "interface", name, "up", entry->ifa_flags & IFF_UP,
                        "carrier", entry->ifa_flags & IFF_RUNNING, "broadcast",
                        entry->ifa_flags & IFF_BROADCAST, "addresses");
        nic = json_array_append_new(nics, nic) == 0 ? nic : NULL;
    }
    json_decref(name);
    struct address address;
    if (!address_copy(&address, entry->ifa_addr))
        return nic;
    json_array_append_new(identity, json_of_text(address.ip));
    if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.six.sin6_addr))
        return nic;
    json_t *item =
        json_pack("{s:s, s:i}", "ip", address.ip, "prefix", prefix_of(&address, entry->ifa_netmask));
    return json_array_append_new(json_member(nic, "addresses"), item) == 0;
}

static bool add_interfaces(json_t *nics, json_t *identity)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return system_failure("cannot list the network interfaces");
    bool ok = true;
    for (const struct ifaddrs *entry = all; ok && entry; entry = entry->ifa_next)
        ok = entry->ifa_flags & IFF_LOOPBACK || add_interface(nics, identity, entry);
    freeifaddrs(all);
    return ok || failure("out of memory");
}

/* A device joins its network interface. A second one on that interface gets a copy. */
static bool add_device(json_t *nics, json_t *device)
{
    json_t *nic = find_nic(nics, json_member(device, "interface"));
    if (nic && !json_member(nic, "device"))
        return json_object_update(nic, device) == 0;
    static const char *const shared[] = {"up", "carrier", "broadcast", "addresses"};
    for (size_t i = 0; nic && i < sizeof shared / sizeof *shared; i++)
        json_object_set(device, shared[i], json_member(nic, shared[i]));
    return json_array_append(nics, device) == 0;
}

static bool add_devices(json_t *info, json_t *nics)
{
    json_t *devices = json_new_array();
    bool ok = devices_describe(devices) ||
              json_object_set_new(info, "no_verbs", json_of_text(error_message())) == 0;
    for (size_t i = 0; ok && i < json_array_size(devices); i++)
        ok = add_device(nics, json_array_get(devices, i));
    json_decref(devices);
    return ok || failure("out of memory");
}

json_t *inventory_take(double deadline)
{
    struct utsname system = {0};
    uname(&system);
    size_t lockable = devices_lockable_bytes();
    json_t *info = json_pack(
        "{s:s, s:o, s:o, s:o, s:o, s:I, s:I, s:I, s:o*, s:o*, s:I, s:[o], s:[]}", "version", YOKE_VERSION,
        "name", json_of_text(system.nodename), "system", json_of_text(system.sysname), "release",
        json_of_text(system.release), "processor", json_of_text(system.machine), "cores",
        (json_int_t)system_cores(), "memory_bytes", (json_int_t)system_memory(), "installed_bytes",
        (json_int_t)system_installed_memory(), "available_bytes", available_memory(), "lockable_bytes",
        lockable > INT64_MAX ? NULL : json_integer((json_int_t)lockable), "cable_locks_bytes",
        (json_int_t)devices_cable_bytes(), "identity", json_of_text(system.nodename), "outlets");
    json_t *nics = json_member(info, "outlets");
    if ((info || failure("out of memory")) && add_interfaces(nics, json_member(info, "identity")) &&
        add_devices(info, nics)) {
        mac_describe(info, deadline);
        return info;
    }
    json_decref(info);
    return NULL;
}
