/* Sections: a hostfile; what --machines takes; what --hosts takes. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz/harness.h"
#include "launch/hosts.h"
#include "plan/machines.h"

/* ssh must not take a name for an option, nor a shell find anything to do in it. */
static void check_hosts(const struct hosts *hosts)
{
    require(hosts->count > 0 && hosts->count <= GROUP_MOST_RANKS);
    for (const struct host *host = hosts->items; host < hosts->items + hosts->count; host++) {
        require(host->name[0] && host->name[0] != '-' && !strstr(host->name, "@-") &&
                !strpbrk(host->name, " \t\n\r'\"`$\\;&|<>(){}*?!#~,"));
        require(host->ip_count <= HOST_MOST_IPS);
    }
    for (size_t i = 0; i < hosts->variable_count; i++)
        require(strchr(hosts->variables[i], '=') > hosts->variables[i]);
}

static bool settle(struct hosts *hosts, bool added)
{
    bool ok = added && attempt(hosts_settle(hosts, NULL));
    if (ok)
        check_hosts(hosts);
    hosts_free(hosts);
    return ok;
}

static bool is_rate(double value)
{
    return value > 0 && isfinite(value);
}

static void check_cluster(const struct cluster *cluster)
{
    require(cluster->count > 0 && cluster->count <= GROUP_MOST_RANKS);
    for (size_t rank = 0; rank < cluster->count; rank++) {
        const struct speeds *speeds = &cluster->machines[rank].speeds;
        const struct link_info *link = &cluster->links[rank];
        require(is_rate(cluster->machines[rank].memory) && is_rate(speeds->bandwidth) &&
                is_rate(speeds->quantized_products) && is_rate(speeds->float_products) &&
                is_rate(speeds->cache_products) && is_rate(speeds->items));
        require(is_rate(link->latency) && is_rate(link->speed) && link->ports >= 1);
    }
    json_t *json = cluster_to_json(cluster);
    require(json_array_size(json_member(json, "machines")) == cluster->count);
    json_decref(json);
}

/* Text that would be taken for a path becomes the content of a file instead. */
static void describe(struct span text)
{
    static struct cluster cluster;
    const char *machines = strpbrk(text.data, "./") ? scratch_put("machines.json", text) : text.data;
    if (attempt(cluster_describe(&cluster, machines, NULL)))
        check_cluster(&cluster);
}

bool fuzz_hostfile(const struct input *input)
{
    static struct hosts hosts;
    describe(input->sections[1]);
    settle(&hosts, attempt(hosts_add_list(&hosts, input->sections[2].data, 1 + (int)(input->seed % 3))));
    return settle(&hosts, attempt(hosts_add_file(&hosts, scratch_put("hosts.json", input->sections[0]))));
}
