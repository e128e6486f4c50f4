/* Devices, their addresses and their memory. */
#include "shim.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { MOST_DEVICES = 512 };

static struct device devices[MOST_DEVICES];
static int device_count;

void violation(const char *format, ...)
{
    char rule[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof rule, format, arguments);
    va_end(arguments);
    fprintf(stderr, "verbs shim: %s\n", rule);
    FILE *record = getenv("SHIM_FOLDER") ? fopen(shared_path("violation"), "w") : NULL;
    if (record && fputs(rule, record) >= 0)
        fclose(record);
    abort();
}

double setting(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtod(text, NULL) : 0;
}

bool quirk(const char *name)
{
    const char *quirks = getenv("SHIM_QUIRKS");
    return quirks && strstr(quirks, name);
}

const char *shared_path(const char *format, ...)
{
    static _Thread_local char path[PATH_MAX];
    const char *folder = getenv("SHIM_FOLDER");
    require(folder, "SHIM_FOLDER is not set");
    int length = snprintf(path, sizeof path / 2, "%s/", folder);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + length, sizeof path / 2, format, arguments);
    va_end(arguments);
    return path;
}

void *map_file(const char *path, size_t size, bool create)
{
    int file = open(path, O_RDWR | (create ? O_CREAT : 0), 0600);
    if (file < 0 && !create)
        return NULL;
    require(file >= 0 && ftruncate(file, (off_t)size) == 0, "cannot make %s", path);
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(data != MAP_FAILED, "cannot map %s", path);
    close(file);
    return data;
}

__attribute__((constructor)) static void make_devices(void)
{
    int ranks = (int)setting("SHIM_RANKS"), cables = (int)setting("SHIM_CABLES");
    require(ranks * ranks * cables <= MOST_DEVICES, "too many devices");
    bool apart = getenv("SHIM_HOST");
    for (int i = 0; i < ranks * ranks * cables; i++) {
        int rank = i / cables / ranks, peer = i / cables % ranks,
            cable = apart && rank > peer ? cables - 1 - i % cables : i % cables;
        if (rank == peer || (apart && rank != (int)setting("SHIM_HOST")))
            continue;
        struct device *device = &devices[device_count++];
        *device = (struct device){.rank = rank, .peer = peer, .cable = cable};
        if (apart)
            snprintf(device->verbs.name, sizeof device->verbs.name, "rdma_en%d", device_count + 1);
        else
            snprintf(device->verbs.name, sizeof device->verbs.name, "rdma_%d_%d_%d", rank, peer, cable);
    }
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = calloc(device_count + 1, sizeof *list);
    for (int i = 0; i < device_count; i++)
        list[i] = &devices[i].verbs;
    *num_devices = device_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct device *ours = (struct device *)device;
    if (!ours->meter)
        ours->meter = map_file(shared_path("rdma_%d_%d_%d", ours->rank, ours->peer, ours->cable),
                               sizeof *ours->meter, true);
    struct context *context = calloc(1, sizeof *context);
    context->verbs = (struct ibv_context){.device = device, .ops = operations};
    return &context->verbs;
}

void count_object(struct ibv_context *context, int change)
{
    ((struct context *)context)->objects += change;
}

int ibv_close_device(struct ibv_context *context)
{
    require(((struct context *)context)->objects == 0, "a device was closed before what was made from it");
    free(context);
    return 0;
}

bool is_down(const struct device *device)
{
    uint64_t fault = device->meter->fault;
    return fault == FAULT_DOWN || fault == FAULT_UNPLUGGED || fault == FAULT_POWER_LOST;
}

int active_port(void)
{
    return quirk("port-2") ? 2 : 1;
}

void require_peer_alive(const struct ibv_context *context)
{
    require(device_of(context)->meter->fault != FAULT_POWER_LOST,
            "a release after the peer lost power deadlocks the kernel");
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    (void)context;
    *device_attr = (struct ibv_device_attr){.phys_port_cnt = active_port()};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num, struct _compat_ibv_port_attr *port_attr)
{
    require(port_num >= 1 && port_num <= active_port(), "there is no port %d", port_num);
    bool unplugged = getenv("SHIM_UNPLUGGED") && device_of(context)->peer == (int)setting("SHIM_UNPLUGGED");
    unplugged = unplugged || is_down(device_of(context)) || port_num != active_port();
    struct ibv_port_attr *state = (struct ibv_port_attr *)port_attr;
    state->state = quirk("down") || unplugged ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    state->max_mtu = state->active_mtu = IBV_MTU_4096;
    state->gid_tbl_len = GIDS;
    state->lid = 1;
    return 0;
}

union ibv_gid gid_of(int rank, int peer, int cable, int index)
{
    bool ipv4 = !quirk("no-ipv4") && index == (quirk("source-gid-1") ? 2 : 1);
    union ibv_gid mapped = {.raw = {[10] = 0xff, 0xff, 10, rank, peer, cable}};
    return ipv4 ? mapped : (union ibv_gid){.raw = {0xfe, 0x80, [12] = index, rank, peer, cable}};
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    require(port_num <= active_port() && index >= 0 && index < GIDS, "there is no GID %d of port %d", index,
            port_num);
    const struct device *device = device_of(context);
    *gid = gid_of(device->rank, device->peer, device->cable, index);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct device *device = device_of(context);
    require(device->domains++ == 0, "a process keeps one protection domain for a device");
    require(++device->meter->domains <= MOST_DOMAINS, "so many protection domains need a reboot");
    device->regions_made = 0;
    struct ibv_pd *domain = calloc(1, sizeof *domain);
    domain->context = context;
    count_object(context, 1);
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    require_peer_alive(pd->context);
    device_of(pd->context)->domains--;
    count_object(pd->context, -1);
    free(pd);
    return 0;
}

bool access_suits(int access)
{
    int remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    require((access & ~remote) == IBV_ACCESS_LOCAL_WRITE, "access flags %#x are in no source", access);
    return (access & remote) == (quirk("remote-access") ? remote : 0);
}

static bool page_aligned(uintptr_t address)
{
    return address % sysconf(_SC_PAGESIZE) == 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    require(page_aligned((uintptr_t)addr) && page_aligned(length), "memory must be whole pages");
    if (!access_suits(access)) {
        errno = EINVAL;
        return NULL;
    }
    struct device *device = device_of(pd->context);
    require((uintptr_t)addr >> 32 == ((uintptr_t)addr + length - 1) >> 32,
            "receives into a region across a multiple of 4 GiB land 4 GiB too low");
    require(device->regions_made++ == 0, "a protection domain keeps one region");
    uint32_t key = 0;
    while (key < MOST_REGIONS && device->regions[key])
        key++;
    require(key < MOST_REGIONS, "a device has at most %d memory regions", MOST_REGIONS);
    struct ibv_mr *region = malloc(sizeof *region);
    *region = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = addr, .length = length, .lkey = key};
    count_object(pd->context, 1);
    device->regions[key] = region;
    return region;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    require_peer_alive(mr->context);
    device_of(mr->context)->regions[mr->lkey] = NULL;
    count_object(mr->context, -1);
    free(mr);
    return 0;
}

void require_registered(const struct ibv_pd *domain, const struct ibv_sge *place)
{
    const struct ibv_mr *region =
        place->lkey < MOST_REGIONS ? device_of(domain->context)->regions[place->lkey] : NULL;
    require(region && region->pd == domain && place->addr >= (uintptr_t)region->addr &&
                place->addr + place->length <= (uintptr_t)region->addr + region->length,
            "a request's memory must be registered with its device");
    require(page_aligned(place->addr), "a request's memory must start a page");
}
