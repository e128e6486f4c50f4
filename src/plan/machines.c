#include "plan/machines.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/memory.h"
#include "plan/presets.h"

/* A number in a description. A table of them ends with a zeroed one. */
struct field {
    const char *key;
    size_t offset;
    double unit;
    bool optional; /* and so may be 0 */
};

static const struct field MACHINE_FIELDS[] = {
    {"memory_gb", offsetof(struct machine_info, memory), .unit = 1e9},
    {"installed_memory_gb", offsetof(struct machine_info, installed_memory), 1e9, true},
    {"bandwidth_gb_s", offsetof(struct machine_info, speeds.bandwidth), .unit = 1e9},
    {"tflops", offsetof(struct machine_info, speeds.float_products), .unit = 0.5e12},
    {"quantized_tflops", offsetof(struct machine_info, speeds.quantized_products), 0.5e12, true},
    {"attention_tflops", offsetof(struct machine_info, speeds.cache_products), 0.5e12, true},
    {"items_per_ns", offsetof(struct machine_info, speeds.items), 1e9, true},
    {"operation_us", offsetof(struct machine_info, operation_seconds), 1e-6, true},
    {"synchronisation_us", offsetof(struct machine_info, synchronisation_seconds), 1e-6, true},
    {"watts", offsetof(struct machine_info, watts), 1, true},
    {0},
};

static const struct field LINK_FIELDS[] = {
    {"latency_us", offsetof(struct link_info, latency), .unit = 1e-6},
    {"speed_gb_s", offsetof(struct link_info, speed), .unit = 1e9},
    {"ports", offsetof(struct link_info, ports), 1, true},
    {0},
};

static const double LEAST_FIGURE = 1e-9, MOST_FIGURE = 1e9;

static json_t *fields_to_json(const void *info, const struct field *fields, json_t *object)
{
    for (const struct field *field = fields; field->key; field++) {
        double value = *(const double *)((const char *)info + field->offset);
        if (value > 0)
            json_object_set_new(object, field->key, json_real(value / field->unit));
    }
    return object;
}

static bool is_listed(const char *key, const char *const *list)
{
    while (*list && strcmp(key, *list) != 0)
        list++;
    return *list;
}

/* Overwrites those that `json` has. It may also have the `others`. */
static bool fields_from_json(void *info, const struct field *fields, const char *const *others,
                             const json_t *json)
{
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)json, key, value)
    {
        const struct field *field = fields;
        while (field->key && strcmp(field->key, key) != 0)
            field++;
        double number = json_number_value(value);
        if (!field->key && !is_listed(key, others))
            return failure("'%.80s' is no member that yoke knows; docs/reference/planning.md lists them",
                           key);
        if (!field->key)
            continue;
        if (!json_is_number(value) || number > MOST_FIGURE ||
            (number < LEAST_FIGURE && (number || !field->optional)))
            return failure("%s must be a number from %g to %g", key, LEAST_FIGURE, MOST_FIGURE);
        *(double *)((char *)info + field->offset) = number * field->unit;
    }
    for (const struct field *field = fields; field->key; field++)
        if (!field->optional && !*(double *)((char *)info + field->offset))
            return failure("%s is missing", field->key);
    return true;
}

json_t *machine_to_json(const struct machine_info *machine)
{
    return fields_to_json(machine, MACHINE_FIELDS,
                          json_pack("{s:o, s:s}", "name", json_of_text(machine->name), "device",
                                    device_kind_info(machine->kind)->name));
}

json_t *link_to_json(const struct link_info *link)
{
    return fields_to_json(link, LINK_FIELDS, json_new_object());
}

json_t *cluster_to_json(const struct cluster *cluster)
{
    json_t *machines = json_new_array(), *links = json_new_array();
    for (size_t rank = 0; rank < cluster->count; rank++) {
        json_array_append_new(machines, machine_to_json(&cluster->machines[rank]));
        if (cluster->count > 1)
            json_array_append_new(links, link_to_json(&cluster->links[rank]));
    }
    return json_pack("{s:o, s:o}", "machines", machines, "links", links);
}

/* A description is a preset's name, or an object that may start from a preset. */
static const char *preset_in(const json_t *json)
{
    return json_is_string(json) ? json_string_value(json) : json_text(json, "preset");
}

static bool read_kind(enum device_kind *kind, const json_t *json)
{
    for (enum device_kind each = 0; each < DEVICE_KINDS; each++)
        if (json_is_string(json) && strcmp(json_string_value(json), device_kind_info(each)->name) == 0) {
            *kind = each;
            return true;
        }
    return !json || failure("device must be cpu, gpu-native, gpu or gpu-without-nvfp4");
}

static bool read_machine(struct machine_info *machine, const char **link, const json_t *json)
{
    static const char *const others[] = {"preset", "name", "count", "device", NULL};
    *machine = (struct machine_info){.name = "unnamed"};
    *link = NULL;
    if ((preset_in(json) && !preset_machine(preset_in(json), machine, link)) ||
        !fields_from_json(machine, MACHINE_FIELDS, others, json) ||
        !read_kind(&machine->kind, json_member(json, "device")))
        return false;
    if (json_text(json, "name"))
        snprintf(machine->name, sizeof machine->name, "%s", json_text(json, "name"));
    struct speeds *speeds = &machine->speeds, usual = speeds_from(speeds->bandwidth, speeds->float_products);
    speeds->quantized_products =
        speeds->quantized_products ? speeds->quantized_products : usual.quantized_products;
    speeds->cache_products = speeds->cache_products ? speeds->cache_products : usual.cache_products;
    speeds->items = speeds->items ? speeds->items : usual.items;
    return true;
}

bool machine_from_json(struct machine_info *machine, const json_t *json)
{
    const char *link;
    return read_machine(machine, &link, json);
}

bool link_from_json(struct link_info *link, const json_t *json)
{
    static const char *const others[] = {"preset", NULL};
    *link = (struct link_info){0};
    if ((preset_in(json) && !preset_link(preset_in(json), link)) ||
        !fields_from_json(link, LINK_FIELDS, others, json))
        return false;
    link->ports = link->ports < 1 ? 1 : floor(link->ports);
    return true;
}

/* Two Macs get the newest Thunderbolt that both have, and other neighbours Ethernet. */
static bool read_machines(struct cluster *cluster, const json_t *list)
{
    const char *best[GROUP_MOST_RANKS] = {0};
    if (json_array_size(list) == 0)
        return failure("machines must be a list of at least one");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i), *count = json_member(item, "count");
        double copies = count ? json_number_value(count) : 1;
        if (copies < 1 || copies > GROUP_MOST_RANKS - (double)cluster->count || copies != (int)copies)
            return failure("there may be 1 to %d machines, in whole numbers", GROUP_MOST_RANKS);
        for (int copy = 0; copy < (int)copies; copy++, cluster->count++)
            if (!read_machine(&cluster->machines[cluster->count], &best[cluster->count], item))
                return failure_within("machine %zu", i + 1);
    }
    for (size_t rank = 0; rank < cluster->count; rank++) {
        const char *own = best[rank], *next = best[(rank + 1) % cluster->count];
        bool are_macs = own && next && strncmp(own, "tb", 2) == 0 && strncmp(next, "tb", 2) == 0;
        preset_link(are_macs ? (strcmp(own, next) < 0 ? own : next) : "10gbe", &cluster->links[rank]);
    }
    return true;
}

static bool read_links(struct cluster *cluster, const json_t *one, const json_t *list)
{
    size_t count = json_array_size(list);
    if (list && (one || !json_is_array(list) || count + 1 < cluster->count || count > cluster->count))
        return failure("give one link for all, or links from each of the %zu machines to the next",
                       cluster->count);
    for (size_t rank = 0; rank < (one ? cluster->count : count); rank++)
        if (!link_from_json(&cluster->links[rank], one ? one : json_array_get(list, rank)))
            return one ? false : failure_within("link %zu", rank + 1);
    if (count && count < cluster->count) /* the return path passes all the others */
        cluster->links[count] = cluster_link_among(cluster, 0, cluster->count);
    return true;
}

/* Items are as "4xm5-ultra-512", between commas or plus signs. */
static json_t *list_to_json(const char *text)
{
    json_t *list = json_new_array();
    for (size_t size; *(text += strspn(text, ",+ ")); text += size) {
        char *name;
        json_int_t count = strtoll(text, &name, 10);
        bool counted = name > text && strncasecmp(name, "x", 1) == 0;
        text = counted ? name + 1 : text;
        size = strcspn(text, ",+ ");
        json_array_append_new(
            list, json_pack("{s:o, s:I}", "preset", json_of_bytes(text, size), "count", counted ? count : 1));
    }
    return list;
}

static json_t *description_of(const char *machines)
{
    if (*machines == '{' || *machines == '[')
        return json_parse("the description", machines, strlen(machines));
    return strpbrk(machines, "./") ? json_read(machines) : list_to_json(machines);
}

bool cluster_describe(struct cluster *cluster, const char *machines, const char *link)
{
    static const char *const members[] = {"machines", "link", "links", NULL};
    json_t *all = description_of(machines), *named = link ? json_of_text(link) : NULL;
    const json_t *json = json_member(all, "cluster") ? json_member(all, "cluster") : all; /* a plan's own */
    cluster->count = 0;
    cluster->timed = true;
    bool ok = all && fields_from_json(NULL, &(struct field){0}, members, json) &&
              read_machines(cluster, json_is_array(json) ? json : json_member(json, "machines")) &&
              (link ? read_links(cluster, named, NULL)
                    : read_links(cluster, json_member(json, "link"), json_member(json, "links")));
    json_decref(all);
    json_decref(named);
    return ok;
}

struct link_info cluster_link_among(const struct cluster *cluster, size_t first, size_t count)
{
    struct link_info worst = cluster->links[first];
    for (const struct link_info *link = cluster->links + first; link + 1 < cluster->links + first + count;
         link++) {
        worst.latency = link->latency > worst.latency ? link->latency : worst.latency;
        worst.speed = link->speed < worst.speed ? link->speed : worst.speed;
        worst.ports = link->ports < worst.ports ? link->ports : worst.ports;
    }
    return worst;
}
