#include "doctor/probing.h"

#include <sodium.h>
#include <string.h>

#include "comm/job_env.h"
#include "doctor/pair_tests.h"

struct random_text {
    char text[2 * KEY_BYTES + 1];
};

static struct random_text make_random_text(void)
{
    uint8_t bytes[KEY_BYTES];
    struct random_text random;
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(random.text, sizeof random.text, bytes, sizeof bytes);
    return random;
}

static void describe_hosts(struct topology *topology, struct probe_pool *probe_pool)
{
    for (int host = 0; host < topology->count; host++)
        probe_pool_ask(probe_pool, host, json_pack("{s:s}", "do", "describe"));
    probe_pool_await(probe_pool);
    for (int host = 0; host < topology->count; host++) {
        json_t *info = probe_pool_answer(probe_pool, host);
        if (!info || !topology_admit(topology, host, info))
            probe_pool_expel(probe_pool, host);
        topology->sites[host].ip = topology_text(topology, "%s", probe_pool_member(probe_pool, host)->ip);
    }
}

static void renumber(struct topology *topology, int old, int wire)
{
    for (int host = 0; old && host < topology->count; host++)
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
            nic->wire = nic->wire == old ? wire : nic->wire;
}

static void join_wires(struct topology *topology, struct nic *a, struct nic *b)
{
    if (!a->wire)
        a->wire = b->wire ? b->wire : ++topology->wires;
    if (b->wire != a->wire)
        renumber(topology, b->wire, a->wire);
    b->wire = a->wire;
}

/* A Mac's other interfaces are bridges, tunnels and radio links to whatever Apple device is near. */
static bool may_be_cabled(const struct topology_host *site, const struct nic *nic)
{
    return nic->interface && nic_is(nic, "broadcast") && nic_is(nic, "carrier") &&
           (!site->mac || strncmp(nic->interface, "en", 2) == 0);
}

static void take_discovery(struct topology *topology, int host, json_t *heard)
{
    const char *our_name = json_string_value(json_array_get(heard, 0)),
               *their_name = json_string_value(json_array_get(heard, 2));
    int sender = (int)json_integer_value(json_array_get(heard, 1));
    if (!our_name || !their_name || sender < 0 || sender >= topology->count ||
        topology_together(topology, host, sender))
        return;
    const struct topology_host *here = &topology->sites[host], *there = &topology->sites[sender];
    for (struct nic *ours = here->nics; ours != here->end; ours++) {
        if (!may_be_cabled(here, ours) || strcmp(ours->interface, our_name) != 0)
            continue;
        for (struct nic *theirs = there->nics; theirs != there->end; theirs++)
            if (may_be_cabled(there, theirs) && strcmp(theirs->interface, their_name) == 0)
                join_wires(topology, ours, theirs);
    }
}

/* With no other computer to hear, nothing is sent. */
static json_t *discovery_request(const struct topology *topology, int host, const char *token)
{
    json_t *ports = json_new_array(), *interfaces = json_new_array();
    for (int other = 0; other < topology->count; other++)
        if (!topology_together(topology, host, other))
            json_array_append(ports, json_member(topology->sites[other].info, "beacon"));
    for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
        if (may_be_cabled(&topology->sites[host], nic))
            json_array_append_new(interfaces, json_of_text(nic->interface));
    return json_pack("{s:s, s:s, s:i, s:o, s:o}", "do", "beacon", "token", token, "host", host, "ports",
                     ports, "interfaces", interfaces);
}

static void follow_thunderbolt(struct topology *topology, struct nic *ours)
{
    const json_t *faced = json_member(ours->info, "faces");
    for (int host = 0; faced && host < topology->count; host++)
        for (struct nic *theirs = topology->sites[host].nics; theirs != topology->sites[host].end; theirs++)
            if (json_equal(faced, json_member(theirs->info, "thunderbolt")) &&
                !topology_together(topology, host, ours->host))
                join_wires(topology, ours, theirs);
}

static void trace_wires(struct topology *topology, struct probe_pool *probe_pool)
{
    struct random_text token = make_random_text();
    for (int host = 0; host < topology->count; host++)
        probe_pool_ask(probe_pool, host, discovery_request(topology, host, token.text));
    probe_pool_await(probe_pool);
    for (int host = 0; host < topology->count; host++) {
        const json_t *heard = json_member(probe_pool_answer(probe_pool, host), "heard");
        for (size_t i = 0; i < json_array_size(heard); i++)
            take_discovery(topology, host, json_array_get(heard, i));
        for (struct nic *nic = topology->sites[host].nics; nic != topology->sites[host].end; nic++)
            follow_thunderbolt(topology, nic);
    }
}

static const char *fix_for_ssh(struct topology *topology, const struct rank_handle *member)
{
    const char *name = member->host->name, *words = member->fate + member->cause;
    const char *login = topology_command(topology, (const char *[]){"ssh", name, "true", NULL});
    if (strstr(words, "Permission denied"))
        return topology_text(topology, "Give it your key: `%s`. Another user or key goes in ~/.ssh/config.",
                             topology_command(topology, (const char *[]){"ssh-copy-id", name, NULL}));
    if (strstr(words, "Host key verification failed"))
        return topology_text(topology, "Run `%s` once, and check the key that it shows.", login);
    if (strstr(words, "Could not resolve"))
        return "Check the name's spelling, or give the host's IP address.";
    if (strstr(words, "Connection refused"))
        return "Start sshd there. On a Mac that is Remote Login, in System Settings under General, Sharing.";
    return topology_text(
        topology, "Check that it is awake and on the network, and that `%s` works without a prompt.", login);
}

static void report_loss(struct topology *topology, const struct rank_handle *member)
{
    const char *fix = member->advice;
    if (member->host->paired && !fix)
        fix = "Check that `yoke node` runs there, and what `yoke nodes` says of it.";
    else if ((member->refused && !member->host->paired) || (!fix && !member->framed && !member->host->local))
        fix = fix_for_ssh(topology, member);
    else if (!fix)
        fix = "Check that it has this build of yoke, and is not frozen. If it is only slow, raise --timeout.";
    topology->sites[member->rank].lost = true;
    topology_find(
        topology, FAULT, member->rank,
        topology_text(topology, "cannot examine %s: %s", member->host->name, member->fate + member->cause),
        fix);
}

bool probe_hosts(struct topology *topology, double seconds, void (*note)(const char *text), int *signal)
{
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    note("Calling the hosts");
    struct probe_pool *probe_pool = probe_pool_open(topology->hosts, seconds);
    if (!probe_pool)
        return false;
    describe_hosts(topology, probe_pool);
    if (topology->count > 1) {
        note("Probing and measuring the links");
        trace_wires(topology, probe_pool);
        pair_tests_run(topology, probe_pool, make_random_text().text);
    }
    for (int host = 0; host < topology->count; host++)
        if (!probe_pool_has(probe_pool, host))
            report_loss(topology, probe_pool_member(probe_pool, host));
    *signal = probe_pool_close(probe_pool);
    return !topology->failed || failure("out of memory");
}
