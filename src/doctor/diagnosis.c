/* A fault is something that was set up to work and does not. What may be as its owner wants it, such as a
 * port with no cable, is at most a note. Causes are looked for before their effects, and an interface gets
 * one finding. */
#include "doctor/diagnosis.h"

#include <stdlib.h>
#include <string.h>

#include "comm/rdma/cables.h"
#include "doctor/link_checks.h"
#include "doctor/network_setup.h"

static const double SCARCE_MEMORY = 0.1, LOW_MEMORY = 0.5; /* shares of it that are available */

static double number_of(const struct topology_host *site, const char *key)
{
    return json_number_value(json_member(site->info, key));
}

static void check_memory(struct topology *topology, int host)
{
    const struct topology_host *site = &topology->sites[host];
    double allowed = number_of(site, "memory_bytes"), installed = number_of(site, "installed_bytes"),
           available = number_of(site, "available_bytes");
    if (allowed < installed * 0.9)
        topology_find(topology, NOTE, host,
                      topology_text(topology, "%s lets yoke use %.1f of its %.1f GB", site->name,
                                    allowed / 1e9, installed / 1e9),
                      "For larger models, raise the memory limit of its container or control group.");
    if (json_member(site->info, "available_bytes") && available < allowed * LOW_MEMORY)
        topology_find(topology, available < allowed * SCARCE_MEMORY ? FAULT : NOTE, host,
                      topology_text(topology, "only %.1f of the %.1f GB of %s are available", available / 1e9,
                                    allowed / 1e9, site->name),
                      "End the programs that hold its memory, such as the ranks of another job.");
}

/* The one interface on another host that its wire or its address says it should lead to. `*count` is how many
 * there are. */
static struct nic *find_partner(const struct topology *topology, const struct nic *nic, int *count)
{
    struct nic *partner = NULL;
    *count = 0;
    for (int host = 0; host < topology->count; host++) {
        for (struct nic *other = topology->sites[host].nics; other != topology->sites[host].end; other++) {
            bool joined = nic->wire ? other->wire == nic->wire : nics_network(nic, other) != NULL;
            if (host == nic->host || !joined || (nic->device && partner && !other->device) ||
                (topology_together(topology, host, nic->host) && !(nic->device && other->device)))
                continue;
            partner = partner && partner->device ? partner : other;
            (*count)++;
        }
    }
    return partner;
}

static bool is_claimed(const struct topology *topology, int host, const char *device)
{
    const json_t *cables = topology->hosts->cables;
    for (int peer = 0; peer < topology->count; peer++)
        for (int i = 0; i < cables_count(cables, host, peer); i++)
            if (!device || strcmp(cables_device(cables, host, peer, i), device) == 0)
                return true;
    return false;
}

static const char *fix_for_no_rdma(const struct topology_host *site)
{
    const char *missing = json_text(site->info, "no_verbs"), *release = json_text(site->info, "release");
    char *rest = NULL;
    long major = strtol(release ? release : "", &rest, 10),
         minor = *rest == '.' ? strtol(rest + 1, NULL, 10) : 0;
    if (site->mac && (major < 26 || (major == 26 && minor < 2)))
        return "Update it to macOS 26.2 or later.";
    if (number_of(site, "cable_locks_bytes") == 0)
        return site->mac ? "Build yoke with the SDK of macOS 26.2 or later."
                         : "Install rdma-core's headers (libibverbs-dev on Debian), and build yoke again.";
    if (site->mac)
        return "RDMA needs Thunderbolt 5. Start the Mac in Recovery, run `rdma_ctl enable`, and restart it.";
    return missing ? "Install rdma-core (ibverbs-providers on Debian)."
                   : "If it has an RDMA card, load its driver, and check that `ibv_devices` lists it.";
}

static void check_rdma(struct topology *topology, int host, bool needed)
{
    const struct topology_host *site = &topology->sites[host];
    bool awaited = false;
    for (struct nic *nic = site->nics; nic != site->end; nic++) {
        if (nic->device)
            return;
        int partners;
        const struct nic *partner = nic->wire ? find_partner(topology, nic, &partners) : NULL;
        awaited =
            awaited || (partner && partners == 1 && partner->device && json_member(nic->info, "thunderbolt"));
    }
    const char *missing = json_text(site->info, "no_verbs");
    topology_find(
        topology, needed || awaited || is_claimed(topology, host, NULL) ? FAULT : NOTE, host,
        topology_text(topology, "%s has no RDMA: %s", site->name, missing ? missing : "it lists no device"),
        fix_for_no_rdma(site));
}

static bool is_switched_off(const struct nic *nic)
{
    return json_is_false(json_member(nic->info, "up"));
}

static bool is_down(const struct nic *nic)
{
    return nic->device ? !nic_is(nic, "active") : !nic_is(nic, "carrier");
}

static void check_down(struct topology *topology, struct nic *nic)
{
    int partners;
    struct nic *partner = find_partner(topology, nic, &partners);
    bool addressed = false;
    for (int i = 0; i < nic->address_count; i++)
        addressed = addressed || network_deliberate(&nic->addresses[i]);
    bool meant = partner || (nic->device && (addressed || is_claimed(topology, nic->host, nic->device)));
    bool off = is_switched_off(nic);
    if (!meant && !(off && nic->device))
        return;
    topology_explain(topology, nic);
    const char *cable = partners == 1 ? topology_text(topology, ", and so is its cable to %s",
                                                      topology_place(topology, partner))
                                      : "";
    const char *fix = RUN_COMMANDS;
    if (off)
        raise_nic(topology, nic);
    else if (nic_is(nic, "infiniband"))
        fix = "Plug its cable in, and check that a subnet manager such as opensm runs.";
    else
        fix = "Plug its cable in at both ends, or try another cable.";
    const char *problem =
        topology_text(topology, "%s is down%s: %s", topology_place(topology, nic), cable,
                      off ? topology_text(topology, "the interface %s is switched off", nic->interface)
                          : "its port has no link");
    topology_find(topology, meant ? FAULT : NOTE, nic->host, problem, fix);
    if (partners == 1 && !is_switched_off(partner) && !partner->carries)
        topology_explain(topology, partner);
}

static const char *fix_for_locking(const struct topology_host *site)
{
    return site->mac
               ? "Raise `ulimit -l` in the file that its shell reads for ssh commands, such as ~/.zshenv."
               : "Add the line `* - memlock unlimited` to /etc/security/limits.conf there, and log in again. "
                 "For Docker, give it `--ulimit memlock=-1`.";
}

/* Too low a limit also keeps devices from opening, so this comes before their own troubles. */
static void check_locking(struct topology *topology, int host)
{
    const struct topology_host *site = &topology->sites[host];
    int cables = 0, ready = 0;
    for (struct nic *nic = site->nics; nic != site->end; nic++) {
        cables += nic->cables;
        ready += nic_is(nic, "active");
    }
    cables = cables ? cables : ready;
    double limit = number_of(site, "lockable_bytes"), each = number_of(site, "cable_locks_bytes");
    if (!json_member(site->info, "lockable_bytes") || limit >= cables * each)
        return;
    topology_find(topology, FAULT, host,
                  topology_text(topology, "%s may lock %.0f KiB of memory, but %d RDMA cable%s %.0f",
                                site->name, limit / 1024, cables, cables == 1 ? " needs" : "s need",
                                cables * each / 1024),
                  fix_for_locking(site));
    for (struct nic *nic = site->nics; nic != site->end; nic++)
        nic->explained |= limit < each && nic_is(nic, "active");
}

static void check_trouble(struct topology *topology, struct nic *nic)
{
    const char *trouble = json_text(nic->info, "trouble");
    if (!trouble || nic->explained)
        return;
    topology_explain(topology, nic);
    topology_find(
        topology, FAULT, nic->host,
        topology_text(topology, "on %s, %s", topology->sites[nic->host].name, trouble),
        topology->sites[nic->host].mac
            ? "End the other programs that use the device. If there are none, restart that Mac."
            : "End the other programs that use the device, and check that you may write to /dev/infiniband.");
}

static void check_host(struct topology *topology, int host, bool need_rdma)
{
    const struct topology_host *site = &topology->sites[host];
    if (site->computer == host)
        check_memory(topology, host);
    if (site->computer == host || is_claimed(topology, host, NULL))
        check_rdma(topology, host, need_rdma);
    check_locking(topology, host);
    for (struct nic *nic = site->nics; nic != site->end; nic++)
        check_trouble(topology, nic);
    if (json_text(site->info, "no_thunderbolt"))
        topology_find(topology, NOTE, host,
                      topology_text(topology, "cannot list the Thunderbolt cables of %s: %s", site->name,
                                    json_text(site->info, "no_thunderbolt")),
                      "Check that `system_profiler SPThunderboltDataType` works there.");
}

/* An interface that is switched off takes the other end's link with it, so those are looked at first. */
static void check_all_down(struct topology *topology, bool off)
{
    for (int host = 0; host < topology->count; host++)
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
            if (!nic->explained && is_down(nic) && is_switched_off(nic) == off)
                check_down(topology, nic);
}

/* Where the other end is at fault, idleness is no news. */
static void check_idle(struct topology *topology, struct nic *nic)
{
    int partners;
    bool idle = nic->active && !nic->cables && !nic->explained && !find_partner(topology, nic, &partners);
    if (!idle || topology->sites[nic->host].computer != nic->host)
        return;
    bool addressed = json_member(nic->info, "gid") || nic_is(nic, "infiniband");
    topology_find(topology, NOTE, nic->host,
                  topology_text(topology, "%s has a link%s, but reaches none of the other hosts",
                                topology_place(topology, nic), addressed ? "" : " and no IPv4 address"),
                  addressed
                      ? "If it should, check where its cable leads."
                      : "If it should, give both ends of its cable an address, in a network of their own.");
}

static bool met_everyone(const struct topology *topology, int host)
{
    for (int peer = 0; peer < topology->count; peer++)
        if (peer != host && (topology->sites[peer].lost || !topology_pair(topology, host, peer)->reached[1]))
            return false;
    return topology->count > 1 && !topology->sites[host].lost;
}

void diagnose(struct topology *topology, bool need_rdma)
{
    for (int host = 0; host < topology->count; host++)
        if (topology->sites[host].info)
            check_host(topology, host, need_rdma);
    check_all_down(topology, true);
    check_all_down(topology, false);
    network_setup_advise(topology);
    for (int a = 0; a < topology->count; a++)
        for (int b = a + 1; b < topology->count; b++)
            if (!topology->sites[a].lost && !topology->sites[b].lost)
                check_pair(topology, a, b);
    for (int host = 0; host < topology->count; host++) {
        if (topology->sites[host].info)
            check_claims(topology, host);
        bool met = met_everyone(topology, host);
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
            if (met)
                check_idle(topology, nic);
    }
}
