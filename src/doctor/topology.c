#include "doctor/topology.h"

#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch/shell.h"

struct topology *topology_create(struct hosts *hosts)
{
    struct topology *topology = allocate(1, sizeof *topology);
    if (!topology)
        return NULL;
    topology->hosts = hosts;
    topology->count = hosts->count;
    topology->findings = json_new_array();
    for (int host = 0; host < hosts->count; host++)
        topology->sites[host] = (struct topology_host){
            .name = hosts->items[host].name, .computer = host, .ip = "", .commands = json_new_array()};
    if ((topology->pairs = allocate((size_t)hosts->count * hosts->count, sizeof *topology->pairs)))
        return topology;
    topology_free(topology);
    return NULL;
}

void topology_free(struct topology *topology)
{
    if (!topology)
        return;
    for (int i = 0; topology->pairs && i < topology->count * topology->count; i++)
        free(topology->pairs[i].paths);
    for (int host = 0; host < topology->count; host++) {
        json_decref(topology->sites[host].info);
        json_decref(topology->sites[host].commands);
    }
    json_decref(topology->findings);
    free(topology->pairs);
    arena_free(&topology->arena);
    free(topology);
}

static bool read_nic(struct nic *nic, int host, const json_t *info)
{
    *nic = (struct nic){.host = host,
                        .info = info,
                        .interface = json_text(info, "interface"),
                        .device = json_text(info, "device")};
    nic->active = nic->device && nic_is(nic, "active") && !json_member(info, "trouble");
    const json_t *addresses = json_member(info, "addresses");
    for (size_t i = 0; i < smaller(json_array_size(addresses), NIC_MOST_ADDRESSES); i++) {
        struct network_address *address = &nic->addresses[nic->address_count++];
        address->prefix = (int)json_integer_value(json_member(json_array_get(addresses, i), "prefix"));
        if (!(address->ip = json_text(json_array_get(addresses, i), "ip")))
            return false;
        address->four = inet_pton(AF_INET, address->ip, &address->number) == 1;
        address->number = ntohl(address->number);
    }
    return nic->interface || (nic->device && !nic->address_count);
}

bool topology_admit(struct topology *topology, int host, json_t *info)
{
    struct topology_host *site = &topology->sites[host];
    const json_t *nics = json_member(info, "outlets");
    size_t count = json_array_size(nics);
    bool ok = nics && (site->nics = arena_allocate(&topology->arena, count, sizeof *site->nics));
    for (size_t i = 0; ok && i < count; i++)
        ok = read_nic(&site->nics[i], host, json_array_get(nics, i));
    if (!ok) {
        site->nics = NULL;
        return failure("its description makes no sense; install one build of yoke everywhere");
    }
    site->info = json_incref(info);
    site->end = site->nics + count;
    site->mac = json_text_is(info, "system", "macOS");
    for (int other = host - 1; other >= 0; other--)
        if (json_equal(json_member(info, "identity"), json_member(topology->sites[other].info, "identity")))
            site->computer = other;
    return true;
}

const char *topology_text(struct topology *topology, const char *format, ...)
{
    char text[2 * ERROR_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const char *copy = arena_copy(&topology->arena, text, strlen(text));
    topology->failed |= !copy;
    return copy ? copy : "";
}

const char *topology_command(struct topology *topology, const char *const *words)
{
    struct buffer line = {0};
    topology->failed |= !shell_append(&line, words);
    const char *text = topology_text(topology, "%s", line.failed ? "" : line.data);
    buffer_free(&line);
    return text;
}

const char *topology_place(struct topology *topology, const struct nic *nic)
{
    return topology_text(topology, "%s on %s", nic_name(nic), topology->sites[nic->host].name);
}

void topology_find(struct topology *topology, enum severity severity, int host, const char *problem,
                   const char *fix)
{
    json_t *finding = json_pack("{s:s, s:o?, s:o, s:o}", "severity", severity == FAULT ? "fault" : "note",
                                "host", host < 0 ? NULL : json_of_text(topology->sites[host].name), "problem",
                                json_of_text(problem), "fix", json_of_text(fix));
    topology->failed |= json_array_append_new(topology->findings, finding) != 0;
}

void topology_explain(struct topology *topology, const struct nic *nic)
{
    for (int host = 0; host < topology->count; host++)
        for (struct nic *twin = topology->sites[host].nics; twin != topology->sites[host].end; twin++)
            twin->explained |=
                topology_together(topology, host, nic->host) && strcmp(nic_name(twin), nic_name(nic)) == 0;
}

int topology_faults(const struct topology *topology)
{
    int faults = 0;
    for (size_t i = 0; i < json_array_size(topology->findings); i++)
        faults += json_text_is(json_array_get(topology->findings, i), "severity", "fault");
    return faults;
}

static json_t *json_of_site(const struct topology_host *site)
{
    json_t *object = json_pack("{s:o, s:b, s:O}", "ssh", json_of_text(site->name), "reached", !site->lost,
                               "commands", site->commands);
    json_object_update(object, site->info);
    json_object_del(object, "beacon");
    json_object_del(object, "identity");
    return object;
}

static json_t *json_of_end(const struct topology *topology, const struct path *path, int end, int host)
{
    const struct nic *nic = path->ends[end];
    return json_pack("{s:i, s:o, s:s*, s:s*, s:s*}", "index", host, "host",
                     json_of_text(topology->sites[host].name), "interface", nic ? nic->interface : NULL,
                     "device", nic && path->kind == LINK_RDMA ? nic->device : NULL, "ip", path->ips[end]);
}

static json_t *json_of_path(const struct topology *topology, const struct path *path, int a, int b)
{
    static const char *const kinds[] = {"TCP", "RDMA", "shared memory"};
    return json_pack("{s:s, s:[o, o], s:f, s:f}", "kind", kinds[path->kind], "ends",
                     json_of_end(topology, path, 0, a), json_of_end(topology, path, 1, b), "latency_us",
                     path->link_benchmark.round_trip / 2 * 1e6, "gbit_s", path->link_benchmark.speed * 8e-9);
}

json_t *topology_json(const struct topology *topology)
{
    json_t *hosts = json_new_array(), *links = json_new_array();
    int failed = topology->failed;
    for (int a = 0; a < topology->count; a++) {
        failed |= json_array_append_new(hosts, json_of_site(&topology->sites[a]));
        for (int b = a + 1; b < topology->count; b++) {
            const struct host_pair *pair = topology_pair(topology, a, b);
            for (size_t i = 0; i < pair->count; i++)
                if (!pair->paths[i].failure)
                    failed |= json_array_append_new(links, json_of_path(topology, &pair->paths[i], a, b));
        }
    }
    json_t *object = json_pack("{s:b, s:o, s:o, s:O}", "ok", !topology_faults(topology), "hosts", hosts,
                               "links", links, "findings", topology->findings);
    if (object && !failed)
        return object;
    json_decref(object);
    error_set("out of memory");
    return NULL;
}

struct host_pair *topology_pair(const struct topology *topology, int a, int b)
{
    return &topology->pairs[smaller(a, b) * topology->count + larger(a, b)];
}

bool topology_together(const struct topology *topology, int a, int b)
{
    return topology->sites[a].computer == topology->sites[b].computer;
}

int pair_working(const struct host_pair *pair, enum link_kind kind)
{
    int count = 0;
    for (size_t i = 0; i < pair->count; i++)
        count += pair->paths[i].kind == kind && !pair->paths[i].failure;
    return count;
}

struct nic *site_device(const struct topology_host *site, const char *device)
{
    for (struct nic *nic = site->nics; nic != site->end; nic++)
        if (nic->device && strcmp(nic->device, device) == 0)
            return nic;
    return NULL;
}

struct nic *site_address(const struct topology_host *site, const char *ip)
{
    for (struct nic *nic = site->nics; nic != site->end; nic++)
        for (int i = 0; i < nic->address_count; i++)
            if (strcmp(nic->addresses[i].ip, ip) == 0)
                return nic;
    return NULL;
}

const char *nic_name(const struct nic *nic)
{
    return nic->device ? nic->device : nic->interface;
}

bool nic_is(const struct nic *nic, const char *fact)
{
    return json_is_true(json_member(nic->info, fact));
}

bool network_deliberate(const struct network_address *address)
{
    return address->four && address->number >> 16 != (169 << 8 | 254);
}

bool networks_overlap(const struct network_address *a, const struct network_address *b)
{
    size_t prefix = smaller(smaller(a->prefix, b->prefix), 32);
    return a->four && b->four && (uint64_t)(a->number ^ b->number) >> (32 - prefix) == 0;
}

const struct network_address *nics_network(const struct nic *a, const struct nic *b)
{
    for (const struct network_address *ours = a->addresses; ours < a->addresses + a->address_count; ours++)
        for (const struct network_address *theirs = b->addresses; theirs < b->addresses + b->address_count;
             theirs++)
            if (network_deliberate(ours) && networks_overlap(ours, theirs) && ours->number != theirs->number)
                return ours;
    return NULL;
}
