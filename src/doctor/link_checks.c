#include "doctor/link_checks.h"

#include <math.h>

#include "comm/address.h"
#include "comm/rdma/cables.h"

static const double SLOW_SPEED = 0.5e9 / 8; /* half of gigabit Ethernet */
static const double LAGGING_SHARE = 0.25;   /* of the quickest cable between the same hosts */

static void check_failed_path(struct topology *survey, const struct path *path, int a, int b)
{
    const char *first = survey->sites[a].name, *second = survey->sites[b].name;
    if (path->kind == LINK_SHARED_MEMORY) {
        survey_find(survey, FAULT, a,
                    survey_text(survey, "ranks on %s cannot share memory: %s", first, path->failure),
                    "Make room in /dev/shm, or run with `--backend ring`.");
    } else if (path->kind == LINK_TCP) {
        survey_find(survey, FAULT, b,
                    survey_text(survey, "TCP from %s to %s on %s connects, but fails under load: %s", first,
                                path->ips[1], second, path->failure),
                    "Check that both ends, and any switch between them, have the same MTU.");
    } else if (!path->ends[0]->explained && !path->ends[1]->explained &&
               !(path->ends[0]->cables && path->ends[1]->cables)) {
        survey_find(survey, FAULT, a,
                    survey_text(survey, "RDMA from %s to %s fails: %s", survey_place(survey, path->ends[0]),
                                survey_place(survey, path->ends[1]), path->failure),
                    survey->sites[a].mac
                        ? "Plug the cable in again, or try another that is made for Thunderbolt 5."
                        : "Check where the cable leads, and that no firewall or switch drops RoCE, which is "
                          "UDP port 4791.");
        survey_explain(survey, path->ends[0]);
        survey_explain(survey, path->ends[1]);
    }
}

static void check_speeds(struct topology *survey, int a, int b)
{
    const struct host_pair *pair = survey_pair(survey, a, b);
    double best = 0, best_cable = 0;
    for (size_t i = 0; i < pair->count; i++) {
        double speed = pair->paths[i].failure ? 0 : pair->paths[i].gauge.speed;
        best = fmax(best, speed);
        best_cable = fmax(best_cable, pair->paths[i].kind == LINK_RDMA ? speed : 0);
    }
    if (best > 0 && best < SLOW_SPEED && !survey_together(survey, a, b))
        survey_find(survey, NOTE, a,
                    survey_text(survey, "the best link from %s to %s carries %.3g Gbit/s",
                                survey->sites[a].name, survey->sites[b].name, best * 8e-9),
                    "That will do for a pipeline. For a tensor split, join them by a quicker cable.");
    for (size_t i = 0; i < pair->count; i++) {
        const struct path *path = &pair->paths[i];
        if (path->kind == LINK_RDMA && !path->failure && path->gauge.speed < best_cable * LAGGING_SHARE)
            survey_find(survey, NOTE, a,
                        survey_text(survey, "the cable from %s to %s carries %.3g Gbit/s, and another %.3g",
                                    survey_place(survey, path->ends[0]), survey_place(survey, path->ends[1]),
                                    path->gauge.speed * 8e-9, best_cable * 8e-9),
                        "Try another cable or port.");
    }
}

static bool has_line_in(const struct host_pair *pair, const struct outlet *a, const struct outlet *b)
{
    for (size_t i = 0; i < pair->count; i++) {
        struct outlet *const *ends = pair->paths[i].ends;
        if (ends[0] && ends[1] && (ends[0] == a || ends[1] == b || outlets_network(a, ends[1])))
            return true;
    }
    return false;
}

static void check_networks(struct topology *survey, int a, int b)
{
    for (struct outlet *ours = survey->sites[a].outlets; ours != survey->sites[a].end; ours++) {
        for (struct outlet *theirs = survey->sites[b].outlets; theirs != survey->sites[b].end; theirs++) {
            if (ours->explained || theirs->explained || !outlets_network(ours, theirs) ||
                has_line_in(survey_pair(survey, a, b), ours, theirs))
                continue;
            survey_explain(survey, ours);
            survey_explain(survey, theirs);
            survey_find(survey, FAULT, b,
                        survey_text(survey, "%s and %s are in one network, but no connection crosses it",
                                    survey_place(survey, ours), survey_place(survey, theirs)),
                        ours->wire && ours->wire == theirs->wire
                            ? "They do hear each other, so check the firewalls and routes of both."
                            : "Check that the cable leads from the one to the other.");
        }
    }
}

static void check_firewall(struct topology *survey, enum severity severity, int closed, int caller)
{
    const struct topology_host *site = &survey->sites[closed];
    survey_find(survey, severity, closed,
                survey_text(survey, "%s can call %s, but takes no calls from it", site->name,
                            survey->sites[caller].name),
                site->mac ? "Allow yoke in System Settings, under Network, Firewall, and under Privacy & "
                            "Security, Local Network."
                          : "Have its firewall let in TCP from the other hosts.");
}

/* Two hosts with no route at all may be part of a ring, which the layout judges. A job dials from earlier
 * hosts to later. */
void check_pair(struct topology *survey, int a, int b)
{
    const struct host_pair *pair = survey_pair(survey, a, b);
    for (size_t i = 0; i < pair->count; i++)
        if (pair->paths[i].failure)
            check_failed_path(survey, &pair->paths[i], a, b);
    check_speeds(survey, a, b);
    if (pair->failure)
        survey_find(survey, FAULT, b,
                    survey_text(survey, "cannot try the links from %s to %s: %s", survey->sites[a].name,
                                survey->sites[b].name, pair->failure),
                    "Run the doctor again once that host's network has settled.");
    else if (pair->reached[0] != pair->reached[1])
        check_firewall(survey, pair->reached[1] ? NOTE : FAULT, pair->reached[1] ? a : b,
                       pair->reached[1] ? b : a);
    else if (!survey_together(survey, a, b))
        check_networks(survey, a, b);
}

static bool cable_works(const struct topology *survey, const struct outlet *a, const struct outlet *b)
{
    const struct host_pair *pair = survey_pair(survey, a->host, b->host);
    for (size_t i = 0; i < pair->count; i++)
        if (pair->paths[i].kind == LINK_RDMA && !pair->paths[i].failure && pair->paths[i].ends[0] == a &&
            pair->paths[i].ends[1] == b)
            return true;
    return false;
}

static void check_claimed_cable(struct topology *survey, int host, int peer, int cable)
{
    const json_t *cables = survey->hosts->cables;
    const struct topology_host *site = &survey->sites[host];
    const char *device = cables_device(cables, host, peer, cable);
    struct outlet *ours = site_device(site, device),
                  *theirs = site_device(&survey->sites[peer], cables_device(cables, peer, host, cable));
    bool any = false;
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++)
        any = any || outlet->device;
    if (!ours && any)
        survey_find(survey, FAULT, host,
                    survey_text(survey, "the hostfile names the device %s, which %s does not have", device,
                                site->name),
                    WRITE_ANEW);
    bool tried = host < peer && !site->lost && !survey->sites[peer].lost &&
                 survey_pair(survey, host, peer)->reached[1];
    if (tried && ours && theirs && !ours->explained && !theirs->explained &&
        !cable_works(survey, ours, theirs))
        survey_find(survey, FAULT, host,
                    survey_text(survey, "the hostfile has a cable from %s to %s, but none was found there",
                                survey_place(survey, ours), survey_place(survey, theirs)),
                    WRITE_ANEW);
}

void check_claims(struct topology *survey, int host)
{
    const struct host *claims = &survey->hosts->items[host];
    for (int i = 0; i < claims->ip_count; i++) {
        struct address address;
        if (address_make(&address, claims->ips[i], 0) && !address_is_loopback(&address) &&
            !site_address(&survey->sites[host], address.ip))
            survey_find(survey, FAULT, host,
                        survey_text(survey, "the hostfile gives %s the address %s, which it does not have",
                                    claims->name, address.ip),
                        WRITE_ANEW);
    }
    for (int peer = 0; peer < survey->count; peer++)
        for (int cable = 0; cable < cables_count(survey->hosts->cables, host, peer); cable++)
            check_claimed_cable(survey, host, peer, cable);
}
