#include "comm/rdma/verbs.h"

#include "base/error.h"

#ifndef YOKE_VERBS
enum device_search verbs_find(const char *name)
{
    error_set("cannot use %s: " VERBS_UNBUILT, name);
    return DEVICES_ABSENT;
}
#else
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"

enum { GIDS_SEARCHED = 32 };

struct verbs verbs;
static char load_error[ERROR_CAPACITY / 2]; /* empty if the library is loaded */

/* The library stays for good, since its drivers cannot be unloaded. */
static void load(void)
{
#define SYMBOL(name) "ibv_" #name, &verbs.name
    static const struct {
        const char *name;
        void *place;
        bool for_events;
    } symbols[] = {
        {SYMBOL(get_device_list), false},
        {SYMBOL(free_device_list), false},
        {SYMBOL(get_device_name), false},
        {SYMBOL(open_device), false},
        {SYMBOL(close_device), false},
        {SYMBOL(query_device), false},
        {SYMBOL(query_port), false},
        {SYMBOL(query_gid), false},
        {SYMBOL(alloc_pd), false},
        {SYMBOL(dealloc_pd), false},
        {SYMBOL(reg_mr), false},
        {SYMBOL(dereg_mr), false},
        {SYMBOL(create_cq), false},
        {SYMBOL(destroy_cq), false},
        {SYMBOL(create_qp), false},
        {SYMBOL(query_qp), false},
        {SYMBOL(modify_qp), false},
        {SYMBOL(destroy_qp), false},
        {SYMBOL(create_comp_channel), true},
        {SYMBOL(destroy_comp_channel), true},
        {SYMBOL(get_cq_event), true},
        {SYMBOL(ack_cq_events), true},
    };
    const char *path = getenv(VERBS_LIBRARY_VARIABLE);
    path = path ? path : SYSTEM_VERBS_LIBRARY;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        snprintf(load_error, sizeof load_error, "%s", dlerror());
    bool events = true;
    for (size_t i = 0; library && i < COUNT_OF(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        memcpy(symbols[i].place, &function, sizeof function);
        events = events && function;
        if (!function && !symbols[i].for_events)
            snprintf(load_error, sizeof load_error, "%s has no %s", path, symbols[i].name);
    }
    if (!events)
        verbs.create_comp_channel = NULL;
}

bool verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return !*load_error || failure("%s", load_error);
}

/* Opens the device too, if `context` is given. */
static enum device_search search(const char *name, struct ibv_context **context)
{
    if (!verbs_load()) {
        error_set("cannot use %s: %s; " SYSTEM_VERBS_LIBRARY_ADVICE, name, load_error);
        return DEVICES_ABSENT;
    }
    int count = 0, found = -1;
    struct ibv_device **devices = verbs.get_device_list(&count);
    struct buffer names = {0};
    for (int i = 0; devices && i < count; i++) {
        const char *other = verbs.get_device_name(devices[i]);
        buffer_print(&names, "%s%s", i ? ", " : "", other);
        found = strcmp(other, name) == 0 ? i : found;
    }
    enum device_search result = found >= 0 ? DEVICE_FOUND : names.size ? DEVICE_UNKNOWN : DEVICES_ABSENT;
    if (result == DEVICE_UNKNOWN)
        error_set("there is no RDMA device %s, only %s", name, names.data);
    else if (result == DEVICES_ABSENT)
        error_set("there is no RDMA device %s, nor any other; " SYSTEM_VERBS_DEVICE_ADVICE, name);
    else if (context && !(*context = verbs.open_device(devices[found])))
        error_set_system("cannot open %s", name);
    buffer_free(&names);
    if (devices)
        verbs.free_device_list(devices);
    return result;
}

enum device_search verbs_find(const char *name)
{
    return search(name, NULL);
}

struct ibv_context *verbs_open(const char *name)
{
    struct ibv_context *context = NULL;
    search(name, &context);
    return context;
}

uint8_t verbs_find_port(struct ibv_context *context, struct ibv_port_attr *state)
{
    struct ibv_device_attr device = {0};
    uint8_t port = 0;
    *state = (struct ibv_port_attr){0};
    if (verbs.query_device(context, &device) != 0)
        return 0;
    while (state->state != IBV_PORT_ACTIVE && port < larger(device.phys_port_cnt, 1))
        if (verbs.query_port(context, ++port, state) != 0)
            return 0;
    return port;
}

/* RoCE lists an address once for each of its versions, and the last one can be routed. */
int verbs_ipv4_gid(struct ibv_context *context, uint8_t port, int count)
{
    static const uint8_t prefix[12] = {[10] = 0xff, [11] = 0xff};
    union ibv_gid gid, first;
    int found = -1;
    for (int index = 0; index < count && index < GIDS_SEARCHED; index++) {
        if (verbs.query_gid(context, port, index, &gid) != 0 || memcmp(gid.raw, prefix, sizeof prefix) != 0)
            continue;
        first = found < 0 ? gid : first;
        found = memcmp(gid.raw, first.raw, sizeof gid.raw) == 0 ? index : found;
    }
    return found;
}
#endif
