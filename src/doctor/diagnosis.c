/* A fault is something that was set up to work and does not. What may be as its owner wants it, such as a
 * port with no cable, is at most a note. Causes are looked for before their effects, and an outlet gets one
 * finding. */
#include "doctor/diagnosis.h"

#include <stdlib.h>
#include <string.h>

#include "comm/rdma/cables.h"
#include "doctor/link_checks.h"
#include "doctor/network_setup.h"

static const double SCARCE_MEMORY = 0.1, LOW_MEMORY = 0.5; /* shares of it that are available */

static double number_of(const struct topology_host *site, const char *key)
{
    return json_number_value(json_member(site->facts, key));
}

static void check_memory(struct topology *survey, int host)
{
    const struct topology_host *site = &survey->sites[host];
    double allowed = number_of(site, "memory_bytes"), installed = number_of(site, "installed_bytes"),
           available = number_of(site, "available_bytes");
    if (allowed < installed * 0.9)
        survey_find(survey, NOTE, host,
                    survey_text(survey, "%s lets yoke use %.1f of its %.1f GB", site->name, allowed / 1e9,
                                installed / 1e9),
                    "For larger models, raise the memory limit of its container or control group.");
    if (json_member(site->facts, "available_bytes") && available < allowed * LOW_MEMORY)
        survey_find(survey, available < allowed * SCARCE_MEMORY ? FAULT : NOTE, host,
                    survey_text(survey, "only %.1f of the %.1f GB of %s are available", available / 1e9,
                                allowed / 1e9, site->name),
                    "End the programs that hold its memory, such as the ranks of another job.");
}

/* The one outlet on another host that its wire or its address says it should lead to. `*count` is how many
 * there are. */
static struct outlet *find_partner(const struct topology *survey, const struct outlet *outlet, int *count)
{
    struct outlet *partner = NULL;
    *count = 0;
    for (int host = 0; host < survey->count; host++) {
        for (struct outlet *other = survey->sites[host].outlets; other != survey->sites[host].end; other++) {
            bool joined = outlet->wire ? other->wire == outlet->wire : outlets_network(outlet, other) != NULL;
            if (host == outlet->host || !joined || (outlet->device && partner && !other->device) ||
                (survey_together(survey, host, outlet->host) && !(outlet->device && other->device)))
                continue;
            partner = partner && partner->device ? partner : other;
            (*count)++;
        }
    }
    return partner;
}

static bool is_claimed(const struct topology *survey, int host, const char *device)
{
    const json_t *cables = survey->hosts->cables;
    for (int peer = 0; peer < survey->count; peer++)
        for (int i = 0; i < cables_count(cables, host, peer); i++)
            if (!device || strcmp(cables_device(cables, host, peer, i), device) == 0)
                return true;
    return false;
}

static const char *fix_for_no_rdma(const struct topology_host *site)
{
    const char *missing = json_text(site->facts, "no_verbs"), *release = json_text(site->facts, "release");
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

static void check_rdma(struct topology *survey, int host, bool needed)
{
    const struct topology_host *site = &survey->sites[host];
    bool awaited = false;
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++) {
        if (outlet->device)
            return;
        int partners;
        const struct outlet *partner = outlet->wire ? find_partner(survey, outlet, &partners) : NULL;
        awaited = awaited ||
                  (partner && partners == 1 && partner->device && json_member(outlet->facts, "thunderbolt"));
    }
    const char *missing = json_text(site->facts, "no_verbs");
    survey_find(
        survey, needed || awaited || is_claimed(survey, host, NULL) ? FAULT : NOTE, host,
        survey_text(survey, "%s has no RDMA: %s", site->name, missing ? missing : "it lists no device"),
        fix_for_no_rdma(site));
}

static bool is_switched_off(const struct outlet *outlet)
{
    return json_is_false(json_member(outlet->facts, "up"));
}

static bool is_down(const struct outlet *outlet)
{
    return outlet->device ? !outlet_is(outlet, "active") : !outlet_is(outlet, "carrier");
}

static void check_down(struct topology *survey, struct outlet *outlet)
{
    int partners;
    struct outlet *partner = find_partner(survey, outlet, &partners);
    bool addressed = false;
    for (int i = 0; i < outlet->address_count; i++)
        addressed = addressed || network_deliberate(&outlet->addresses[i]);
    bool meant =
        partner || (outlet->device && (addressed || is_claimed(survey, outlet->host, outlet->device)));
    bool off = is_switched_off(outlet);
    if (!meant && !(off && outlet->device))
        return;
    survey_explain(survey, outlet);
    const char *cable =
        partners == 1 ? survey_text(survey, ", and so is its cable to %s", survey_place(survey, partner))
                      : "";
    const char *fix = RUN_COMMANDS;
    if (off)
        raise_outlet(survey, outlet);
    else if (outlet_is(outlet, "infiniband"))
        fix = "Plug its cable in, and check that a subnet manager such as opensm runs.";
    else
        fix = "Plug its cable in at both ends, or try another cable.";
    const char *problem =
        survey_text(survey, "%s is down%s: %s", survey_place(survey, outlet), cable,
                    off ? survey_text(survey, "the interface %s is switched off", outlet->interface)
                        : "its port has no link");
    survey_find(survey, meant ? FAULT : NOTE, outlet->host, problem, fix);
    if (partners == 1 && !is_switched_off(partner) && !partner->carries)
        survey_explain(survey, partner);
}

static const char *fix_for_locking(const struct topology_host *site)
{
    return site->mac
               ? "Raise `ulimit -l` in the file that its shell reads for ssh commands, such as ~/.zshenv."
               : "Add the line `* - memlock unlimited` to /etc/security/limits.conf there, and log in again. "
                 "For Docker, give it `--ulimit memlock=-1`.";
}

/* Too low a limit also keeps devices from opening, so this comes before their own troubles. */
static void check_locking(struct topology *survey, int host)
{
    const struct topology_host *site = &survey->sites[host];
    int cables = 0, ready = 0;
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++) {
        cables += outlet->cables;
        ready += outlet_is(outlet, "active");
    }
    cables = cables ? cables : ready;
    double limit = number_of(site, "lockable_bytes"), each = number_of(site, "cable_locks_bytes");
    if (!json_member(site->facts, "lockable_bytes") || limit >= cables * each)
        return;
    survey_find(survey, FAULT, host,
                survey_text(survey, "%s may lock %.0f KiB of memory, but %d RDMA cable%s %.0f", site->name,
                            limit / 1024, cables, cables == 1 ? " needs" : "s need", cables * each / 1024),
                fix_for_locking(site));
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++)
        outlet->explained |= limit < each && outlet_is(outlet, "active");
}

static void check_trouble(struct topology *survey, struct outlet *outlet)
{
    const char *trouble = json_text(outlet->facts, "trouble");
    if (!trouble || outlet->explained)
        return;
    survey_explain(survey, outlet);
    survey_find(
        survey, FAULT, outlet->host,
        survey_text(survey, "on %s, %s", survey->sites[outlet->host].name, trouble),
        survey->sites[outlet->host].mac
            ? "End the other programs that use the device. If there are none, restart that Mac."
            : "End the other programs that use the device, and check that you may write to /dev/infiniband.");
}

static void check_host(struct topology *survey, int host, bool need_rdma)
{
    const struct topology_host *site = &survey->sites[host];
    if (site->computer == host)
        check_memory(survey, host);
    if (site->computer == host || is_claimed(survey, host, NULL))
        check_rdma(survey, host, need_rdma);
    check_locking(survey, host);
    for (struct outlet *outlet = site->outlets; outlet != site->end; outlet++)
        check_trouble(survey, outlet);
    if (json_text(site->facts, "no_thunderbolt"))
        survey_find(survey, NOTE, host,
                    survey_text(survey, "cannot list the Thunderbolt cables of %s: %s", site->name,
                                json_text(site->facts, "no_thunderbolt")),
                    "Check that `system_profiler SPThunderboltDataType` works there.");
}

/* An interface that is switched off takes the other end's link with it, so those are looked at first. */
static void check_all_down(struct topology *survey, bool off)
{
    for (int host = 0; host < survey->count; host++)
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
            if (!outlet->explained && is_down(outlet) && is_switched_off(outlet) == off)
                check_down(survey, outlet);
}

/* Where the other end is at fault, idleness is no news. */
static void check_idle(struct topology *survey, struct outlet *outlet)
{
    int partners;
    bool idle =
        outlet->active && !outlet->cables && !outlet->explained && !find_partner(survey, outlet, &partners);
    if (!idle || survey->sites[outlet->host].computer != outlet->host)
        return;
    bool addressed = json_member(outlet->facts, "gid") || outlet_is(outlet, "infiniband");
    survey_find(survey, NOTE, outlet->host,
                survey_text(survey, "%s has a link%s, but reaches none of the other hosts",
                            survey_place(survey, outlet), addressed ? "" : " and no IPv4 address"),
                addressed
                    ? "If it should, check where its cable leads."
                    : "If it should, give both ends of its cable an address, in a network of their own.");
}

static bool met_everyone(const struct topology *survey, int host)
{
    for (int peer = 0; peer < survey->count; peer++)
        if (peer != host && (survey->sites[peer].lost || !survey_pair(survey, host, peer)->reached[1]))
            return false;
    return survey->count > 1 && !survey->sites[host].lost;
}

void diagnose(struct topology *survey, bool need_rdma)
{
    for (int host = 0; host < survey->count; host++)
        if (survey->sites[host].facts)
            check_host(survey, host, need_rdma);
    check_all_down(survey, true);
    check_all_down(survey, false);
    address_wires(survey);
    for (int a = 0; a < survey->count; a++)
        for (int b = a + 1; b < survey->count; b++)
            if (!survey->sites[a].lost && !survey->sites[b].lost)
                check_pair(survey, a, b);
    for (int host = 0; host < survey->count; host++) {
        if (survey->sites[host].facts)
            check_claims(survey, host);
        bool met = met_everyone(survey, host);
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
            if (met)
                check_idle(survey, outlet);
    }
}
