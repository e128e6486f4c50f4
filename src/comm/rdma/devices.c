#include "comm/rdma/devices.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <net/if.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/rdma/port.h"
#include "comm/rdma/verbs.h"

size_t devices_lockable_bytes(void)
{
    struct rlimit limit;
    bool bound = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return bound && !system_may_lock_any_memory() ? limit.rlim_cur : SIZE_MAX;
}

#ifndef YOKE_VERBS
bool devices_describe(json_t *list)
{
    (void)list;
    return failure(VERBS_UNBUILT);
}

size_t devices_cable_bytes(void)
{
    return 0;
}
#else
#define DEVICE_FOLDER "/sys/class/infiniband/%s/"

static json_t *first_in_folder(const char *path)
{
    DIR *folder = path ? opendir(path) : NULL;
    json_t *name = NULL;
    for (const struct dirent *entry; folder && !name && (entry = readdir(folder));)
        name = entry->d_name[0] == '.' ? NULL : json_of_text(entry->d_name);
    if (folder)
        closedir(folder);
    return name;
}

/* Apple's rdma_enX belongs to enX. Linux tells through the GIDs of a port that is up, and otherwise through
 * the parent of a software device, or the card of a real one. */
static json_t *interface_of(const char *device, uint8_t port)
{
    static const char apple[] = "rdma_";
    char name[IF_NAMESIZE + 1];
    if (system_read_line(name, sizeof name, DEVICE_FOLDER "ports/%d/gid_attrs/ndevs/0", device, port) ||
        system_read_line(name, sizeof name, DEVICE_FOLDER "parent", device))
        return json_of_text(name);
    char *path = format_text(DEVICE_FOLDER "device/net", device);
    json_t *found = first_in_folder(path);
    free(path);
    return found || strncmp(device, apple, strlen(apple)) != 0 ? found : json_of_text(device + strlen(apple));
}

static json_t *ipv4_of(struct ibv_context *context, uint8_t port, int gids)
{
    int index = verbs_ipv4_gid(context, port, gids);
    union ibv_gid gid;
    char text[INET_ADDRSTRLEN];
    bool found = index >= 0 && verbs.query_gid(context, port, index, &gid) == 0 &&
                 inet_ntop(AF_INET, gid.raw + sizeof gid.raw - sizeof(struct in_addr), text, sizeof text);
    return found ? json_of_text(text) : NULL;
}

/* The last form needs no address, so its failure is the device's own. */
static bool opens(const char *device)
{
    struct port_address address;
    struct port *port = port_open(device, PORT_FORMS - 1, &address);
    bool opened = port;
    port_close(port, false);
    return opened;
}

static json_t *describe(const char *device)
{
    struct ibv_port_attr state = {0};
    struct ibv_context *context = verbs_open(device);
    uint8_t port = context ? verbs_find_port(context, &state) : 0;
    bool known = context && (port || failure("%s cannot describe its port", device));
    json_t *gid = known ? ipv4_of(context, port, state.gid_tbl_len) : NULL;
    if (context)
        verbs.close_device(context);
    bool active = known && state.state == IBV_PORT_ACTIVE;
    json_t *trouble = known && (!active || opens(device)) ? NULL : json_of_text(error_message());
    return json_pack("{s:o, s:o*, s:b, s:b, s:i, s:o*, s:o*}", "device", json_of_text(device), "interface",
                     interface_of(device, port), "active", active, "infiniband",
                     state.link_layer == IBV_LINK_LAYER_INFINIBAND, "mtu",
                     state.active_mtu ? 128 << state.active_mtu : 0, "gid", gid, "trouble", trouble);
}

bool devices_describe(json_t *list)
{
    if (!verbs_load())
        return false;
    int count = 0;
    struct ibv_device **devices = verbs.get_device_list(&count);
    bool ok = true;
    for (int i = 0; ok && devices && i < count; i++)
        ok = json_array_append_new(list, describe(verbs.get_device_name(devices[i]))) == 0;
    if (devices)
        verbs.free_device_list(devices);
    return ok || failure("out of memory");
}

size_t devices_cable_bytes(void)
{
    return port_locked_bytes();
}
#endif
