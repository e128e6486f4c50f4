#include "doctor/link_checks.h"

#include <math.h>

#include "base/address.h"
#include "base/system.h"
#include "comm/rdma/cables.h"

static const double SLOW_SPEED = 0.5e9 / 8; /* half of gigabit Ethernet */
static const double LAGGING_SHARE = 0.25;   /* of the quickest cable between the same hosts */

static void check_failed_path(struct topology *topology, const struct path *path, int a, int b)
{
    const char *first = topology->sites[a].name, *second = topology->sites[b].name;
    if (path->kind == LINK_SHARED_MEMORY) {
        topology_find(topology, FAULT, a,
                      topology_text(topology, "ranks on %s cannot share memory: %s", first, path->failure),
                      "Make room in /dev/shm, or run with `--backend ring`.");
    } else if (path->kind == LINK_TCP) {
        topology_find(topology, FAULT, b,
                      topology_text(topology, "TCP from %s to %s on %s connects, but fails under load: %s",
                                    first, path->ips[1], second, path->failure),
                      "Check that both ends, and any switch between them, have the same MTU.");
    } else if (!path->ends[0]->explained && !path->ends[1]->explained &&
               !(path->ends[0]->cables && path->ends[1]->cables)) {
        topology_find(
            topology, FAULT, a,
            topology_text(topology, "RDMA from %s to %s fails: %s", topology_place(topology, path->ends[0]),
                          topology_place(topology, path->ends[1]), path->failure),
            topology->sites[a].mac
                ? "Plug the cable in again, or try another that is made for Thunderbolt 5."
                : "Check where the cable leads, and that no firewall or switch drops RoCE, which is "
                  "UDP port 4791.");
        topology_explain(topology, path->ends[0]);
        topology_explain(topology, path->ends[1]);
    }
}

static void check_speeds(struct topology *topology, int a, int b)
{
    const struct host_pair *pair = topology_pair(topology, a, b);
    double best = 0, best_cable = 0;
    for (size_t i = 0; i < pair->count; i++) {
        double speed = pair->paths[i].failure ? 0 : pair->paths[i].link_benchmark.speed;
        best = fmax(best, speed);
        best_cable = fmax(best_cable, pair->paths[i].kind == LINK_RDMA ? speed : 0);
    }
    if (best > 0 && best < SLOW_SPEED && !topology_together(topology, a, b))
        topology_find(topology, NOTE, a,
                      topology_text(topology, "the best link from %s to %s carries %.3g Gbit/s",
                                    topology->sites[a].name, topology->sites[b].name, best * 8e-9),
                      "That will do for a pipeline. For tensor parallelism, join them by a quicker cable.");
    for (size_t i = 0; i < pair->count; i++) {
        const struct path *path = &pair->paths[i];
        if (path->kind == LINK_RDMA && !path->failure &&
            path->link_benchmark.speed < best_cable * LAGGING_SHARE)
            topology_find(topology, NOTE, a,
                          topology_text(topology,
                                        "the cable from %s to %s carries %.3g Gbit/s, and another %.3g",
                                        topology_place(topology, path->ends[0]),
                                        topology_place(topology, path->ends[1]),
                                        path->link_benchmark.speed * 8e-9, best_cable * 8e-9),
                          "Try another cable or port.");
    }
}

static bool has_line_in(const struct host_pair *pair, const struct nic *a, const struct nic *b)
{
    for (size_t i = 0; i < pair->count; i++) {
        struct nic *const *ends = pair->paths[i].ends;
        if (ends[0] && ends[1] && (ends[0] == a || ends[1] == b || nics_network(a, ends[1])))
            return true;
    }
    return false;
}

static void check_networks(struct topology *topology, int a, int b)
{
    for (struct nic *ours = topology->sites[a].nics; ours != topology->sites[a].end; ours++) {
        for (struct nic *theirs = topology->sites[b].nics; theirs != topology->sites[b].end; theirs++) {
            if (ours->explained || theirs->explained || !nics_network(ours, theirs) ||
                has_line_in(topology_pair(topology, a, b), ours, theirs))
                continue;
            topology_explain(topology, ours);
            topology_explain(topology, theirs);
            topology_find(topology, FAULT, b,
                          topology_text(topology,
                                        "%s and %s are in one network, but no connection crosses it",
                                        topology_place(topology, ours), topology_place(topology, theirs)),
                          ours->wire && ours->wire == theirs->wire
                              ? "They do hear each other, so check the firewalls and routes of "
                                "both" SYSTEM_UNREACHABLE_ADVICE "."
                              : "Check that the cable leads from the one to the other.");
        }
    }
}

static void check_firewall(struct topology *topology, enum severity severity, int closed, int caller)
{
    const struct topology_host *site = &topology->sites[closed];
    topology_find(topology, severity, closed,
                  topology_text(topology, "%s can call %s, but takes no calls from it", site->name,
                                topology->sites[caller].name),
                  site->mac ? "Allow yoke in System Settings, under Network, Firewall, and under Privacy & "
                              "Security, Local Network."
                            : "Have its firewall let in TCP from the other hosts.");
}

/* Two hosts with no route at all may be part of a ring, which the layout judges. A job dials from earlier
 * hosts to later. */
void check_pair(struct topology *topology, int a, int b)
{
    const struct host_pair *pair = topology_pair(topology, a, b);
    for (size_t i = 0; i < pair->count; i++)
        if (pair->paths[i].failure)
            check_failed_path(topology, &pair->paths[i], a, b);
    check_speeds(topology, a, b);
    if (pair->failure)
        topology_find(topology, FAULT, b,
                      topology_text(topology, "cannot try the links from %s to %s: %s",
                                    topology->sites[a].name, topology->sites[b].name, pair->failure),
                      "Run the doctor again once that host's network has settled.");
    else if (pair->reached[0] != pair->reached[1])
        check_firewall(topology, pair->reached[1] ? NOTE : FAULT, pair->reached[1] ? a : b,
                       pair->reached[1] ? b : a);
    else if (!topology_together(topology, a, b))
        check_networks(topology, a, b);
}

static bool cable_works(const struct topology *topology, const struct nic *a, const struct nic *b)
{
    const struct host_pair *pair = topology_pair(topology, a->host, b->host);
    for (size_t i = 0; i < pair->count; i++)
        if (pair->paths[i].kind == LINK_RDMA && !pair->paths[i].failure && pair->paths[i].ends[0] == a &&
            pair->paths[i].ends[1] == b)
            return true;
    return false;
}

static void check_claimed_cable(struct topology *topology, int host, int peer, int cable)
{
    const json_t *cables = topology->hosts->cables;
    const struct topology_host *site = &topology->sites[host];
    const char *device = cables_device(cables, host, peer, cable);
    struct nic *ours = site_device(site, device),
               *theirs = site_device(&topology->sites[peer], cables_device(cables, peer, host, cable));
    bool any = false;
    for (struct nic *nic = site->nics; nic != site->end; nic++)
        any = any || nic->device;
    if (!ours && any)
        topology_find(topology, FAULT, host,
                      topology_text(topology, "the hostfile names the device %s, which %s does not have",
                                    device, site->name),
                      WRITE_ANEW);
    bool tried = host < peer && !site->lost && !topology->sites[peer].lost &&
                 topology_pair(topology, host, peer)->reached[1];
    if (tried && ours && theirs && !ours->explained && !theirs->explained &&
        !cable_works(topology, ours, theirs))
        topology_find(topology, FAULT, host,
                      topology_text(topology,
                                    "the hostfile has a cable from %s to %s, but none was found there",
                                    topology_place(topology, ours), topology_place(topology, theirs)),
                      WRITE_ANEW);
}

void check_claims(struct topology *topology, int host)
{
    const struct host *claims = &topology->hosts->items[host];
    for (int i = 0; i < claims->ip_count; i++) {
        struct address address;
        if (address_make(&address, claims->ips[i], 0) && !address_is_loopback(&address) &&
            !site_address(&topology->sites[host], address.ip))
            topology_find(topology, FAULT, host,
                          topology_text(topology,
                                        "the hostfile gives %s the address %s, which it does not have",
                                        claims->name, address.ip),
                          WRITE_ANEW);
    }
    for (int peer = 0; peer < topology->count; peer++)
        for (int cable = 0; cable < cables_count(topology->hosts->cables, host, peer); cable++)
            check_claimed_cable(topology, host, peer, cable);
}
