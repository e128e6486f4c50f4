#include "doctor/topology.h"

#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch/shell.h"

struct topology *survey_create(const struct hosts *hosts)
{
    struct topology *survey = allocate(1, sizeof *survey);
    if (!survey)
        return NULL;
    survey->hosts = hosts;
    survey->count = hosts->count;
    survey->findings = json_new_array();
    for (int host = 0; host < hosts->count; host++)
        survey->sites[host] = (struct topology_host){
            .name = hosts->items[host].name, .computer = host, .ip = "", .commands = json_new_array()};
    if ((survey->pairs = allocate((size_t)hosts->count * hosts->count, sizeof *survey->pairs)))
        return survey;
    survey_free(survey);
    return NULL;
}

void survey_free(struct topology *survey)
{
    if (!survey)
        return;
    for (int i = 0; survey->pairs && i < survey->count * survey->count; i++)
        free(survey->pairs[i].paths);
    for (int host = 0; host < survey->count; host++) {
        json_decref(survey->sites[host].facts);
        json_decref(survey->sites[host].commands);
    }
    json_decref(survey->findings);
    free(survey->pairs);
    arena_free(&survey->arena);
    free(survey);
}

static bool read_outlet(struct outlet *outlet, int host, const json_t *facts)
{
    *outlet = (struct outlet){.host = host,
                              .facts = facts,
                              .interface = json_text(facts, "interface"),
                              .device = json_text(facts, "device")};
    outlet->active = outlet->device && outlet_is(outlet, "active") && !json_member(facts, "trouble");
    const json_t *addresses = json_member(facts, "addresses");
    for (size_t i = 0; i < smaller(json_array_size(addresses), OUTLET_MOST_ADDRESSES); i++) {
        struct network_address *address = &outlet->addresses[outlet->address_count++];
        address->prefix = (int)json_integer_value(json_member(json_array_get(addresses, i), "prefix"));
        if (!(address->ip = json_text(json_array_get(addresses, i), "ip")))
            return false;
        address->four = inet_pton(AF_INET, address->ip, &address->number) == 1;
        address->number = ntohl(address->number);
    }
    return outlet->interface || (outlet->device && !outlet->address_count);
}

bool survey_admit(struct topology *survey, int host, json_t *facts)
{
    struct topology_host *site = &survey->sites[host];
    const json_t *outlets = json_member(facts, "outlets");
    size_t count = json_array_size(outlets);
    bool ok = outlets && (site->outlets = arena_allocate(&survey->arena, count, sizeof *site->outlets));
    for (size_t i = 0; ok && i < count; i++)
        ok = read_outlet(&site->outlets[i], host, json_array_get(outlets, i));
    if (!ok) {
        site->outlets = NULL;
        return failure("its description makes no sense; install one build of yoke everywhere");
    }
    site->facts = json_incref(facts);
    site->end = site->outlets + count;
    site->mac = json_text_is(facts, "system", "macOS");
    for (int other = host - 1; other >= 0; other--)
        if (json_equal(json_member(facts, "identity"), json_member(survey->sites[other].facts, "identity")))
            site->computer = other;
    return true;
}

const char *survey_text(struct topology *survey, const char *format, ...)
{
    char text[2 * ERROR_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const char *copy = arena_copy(&survey->arena, text, strlen(text));
    survey->failed |= !copy;
    return copy ? copy : "";
}

const char *survey_command(struct topology *survey, const char *const *words)
{
    struct buffer line = {0};
    survey->failed |= !shell_append(&line, words);
    const char *text = survey_text(survey, "%s", line.failed ? "" : line.data);
    buffer_free(&line);
    return text;
}

const char *survey_place(struct topology *survey, const struct outlet *outlet)
{
    return survey_text(survey, "%s on %s", outlet_name(outlet), survey->sites[outlet->host].name);
}

void survey_find(struct topology *survey, enum severity severity, int host, const char *problem,
                 const char *fix)
{
    json_t *finding = json_pack("{s:s, s:o?, s:o, s:o}", "severity", severity == FAULT ? "fault" : "note",
                                "host", host < 0 ? NULL : json_of_text(survey->sites[host].name), "problem",
                                json_of_text(problem), "fix", json_of_text(fix));
    survey->failed |= json_array_append_new(survey->findings, finding) != 0;
}

void survey_explain(struct topology *survey, const struct outlet *outlet)
{
    for (int host = 0; host < survey->count; host++)
        for (struct outlet *twin = survey->sites[host].outlets; twin != survey->sites[host].end; twin++)
            twin->explained |= survey_together(survey, host, outlet->host) &&
                               strcmp(outlet_name(twin), outlet_name(outlet)) == 0;
}

int survey_faults(const struct topology *survey)
{
    int faults = 0;
    for (size_t i = 0; i < json_array_size(survey->findings); i++)
        faults += json_text_is(json_array_get(survey->findings, i), "severity", "fault");
    return faults;
}

static json_t *json_of_site(const struct topology_host *site)
{
    json_t *object = json_pack("{s:o, s:b, s:O}", "ssh", json_of_text(site->name), "reached", !site->lost,
                               "commands", site->commands);
    json_object_update(object, site->facts);
    json_object_del(object, "beacon");
    json_object_del(object, "identity");
    return object;
}

static json_t *json_of_end(const struct topology *survey, const struct path *path, int end, int host)
{
    const struct outlet *outlet = path->ends[end];
    return json_pack("{s:i, s:o, s:s*, s:s*, s:s*}", "index", host, "host",
                     json_of_text(survey->sites[host].name), "interface", outlet ? outlet->interface : NULL,
                     "device", outlet && path->kind == LINK_RDMA ? outlet->device : NULL, "ip",
                     path->ips[end]);
}

static json_t *json_of_path(const struct topology *survey, const struct path *path, int a, int b)
{
    static const char *const kinds[] = {"TCP", "RDMA", "shared memory"};
    return json_pack("{s:s, s:[o, o], s:f, s:f}", "kind", kinds[path->kind], "ends",
                     json_of_end(survey, path, 0, a), json_of_end(survey, path, 1, b), "latency_us",
                     path->gauge.round_trip / 2 * 1e6, "gbit_s", path->gauge.speed * 8e-9);
}

json_t *survey_json(const struct topology *survey)
{
    json_t *hosts = json_new_array(), *links = json_new_array();
    int failed = survey->failed;
    for (int a = 0; a < survey->count; a++) {
        failed |= json_array_append_new(hosts, json_of_site(&survey->sites[a]));
        for (int b = a + 1; b < survey->count; b++) {
            const struct host_pair *pair = survey_pair(survey, a, b);
            for (size_t i = 0; i < pair->count; i++)
                if (!pair->paths[i].failure)
                    failed |= json_array_append_new(links, json_of_path(survey, &pair->paths[i], a, b));
        }
    }
    json_t *object = json_pack("{s:b, s:o, s:o, s:O}", "ok", !survey_faults(survey), "hosts", hosts, "links",
                               links, "findings", survey->findings);
    if (object && !failed)
        return object;
    json_decref(object);
    error_set("out of memory");
    return NULL;
}

struct host_pair *survey_pair(const struct topology *survey, int a, int b)
{
    return &survey->pairs[smaller(a, b) * survey->count + larger(a, b)];
}

bool survey_together(const struct topology *survey, int a, int b)
{
    return survey->sites[a].computer == survey->sites[b].computer;
}

int pair_working(const struct host_pair *pair, enum link_kind kind)
{
    int count = 0;
    for (size_t i = 0; i < pair->count; i++)
        count += pair->paths[i].kind == kind && !pair->paths[i].failure;
    return count;
}

struct outlet *site_device(const struct topology_host *site, const char *device)
{
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++)
        if (outlet->device && strcmp(outlet->device, device) == 0)
            return outlet;
    return NULL;
}

struct outlet *site_address(const struct topology_host *site, const char *ip)
{
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++)
        for (int i = 0; i < outlet->address_count; i++)
            if (strcmp(outlet->addresses[i].ip, ip) == 0)
                return outlet;
    return NULL;
}

const char *outlet_name(const struct outlet *outlet)
{
    return outlet->device ? outlet->device : outlet->interface;
}

bool outlet_is(const struct outlet *outlet, const char *fact)
{
    return json_is_true(json_member(outlet->facts, fact));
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

const struct network_address *outlets_network(const struct outlet *a, const struct outlet *b)
{
    for (const struct network_address *ours = a->addresses; ours < a->addresses + a->address_count; ours++)
        for (const struct network_address *theirs = b->addresses; theirs < b->addresses + b->address_count;
             theirs++)
            if (network_deliberate(ours) && networks_overlap(ours, theirs) && ours->number != theirs->number)
                return ours;
    return NULL;
}
