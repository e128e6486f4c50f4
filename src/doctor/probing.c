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

static void describe_hosts(struct topology *survey, struct probe_pool *panel)
{
    for (int host = 0; host < survey->count; host++)
        panel_ask(panel, host, json_pack("{s:s}", "do", "describe"));
    panel_await(panel);
    for (int host = 0; host < survey->count; host++) {
        json_t *facts = panel_answer(panel, host);
        if (!facts || !survey_admit(survey, host, facts))
            panel_expel(panel, host);
        survey->sites[host].ip = survey_text(survey, "%s", panel_member(panel, host)->ip);
    }
}

static void renumber(struct topology *survey, int old, int wire)
{
    for (int host = 0; old && host < survey->count; host++)
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
            outlet->wire = outlet->wire == old ? wire : outlet->wire;
}

static void join_wires(struct topology *survey, struct outlet *a, struct outlet *b)
{
    if (!a->wire)
        a->wire = b->wire ? b->wire : ++survey->wires;
    if (b->wire != a->wire)
        renumber(survey, b->wire, a->wire);
    b->wire = a->wire;
}

/* A Mac's other interfaces are bridges, tunnels and radio links to whatever Apple device is near. */
static bool may_be_cabled(const struct topology_host *site, const struct outlet *outlet)
{
    return outlet->interface && outlet_is(outlet, "broadcast") && outlet_is(outlet, "carrier") &&
           (!site->mac || strncmp(outlet->interface, "en", 2) == 0);
}

static void take_beacon(struct topology *survey, int host, json_t *heard)
{
    const char *our_name = json_string_value(json_array_get(heard, 0)),
               *their_name = json_string_value(json_array_get(heard, 2));
    int sender = (int)json_integer_value(json_array_get(heard, 1));
    if (!our_name || !their_name || sender < 0 || sender >= survey->count ||
        survey_together(survey, host, sender))
        return;
    const struct topology_host *here = &survey->sites[host], *there = &survey->sites[sender];
    for (struct outlet *ours = here->outlets; ours != here->end; ours++) {
        if (!may_be_cabled(here, ours) || strcmp(ours->interface, our_name) != 0)
            continue;
        for (struct outlet *theirs = there->outlets; theirs != there->end; theirs++)
            if (may_be_cabled(there, theirs) && strcmp(theirs->interface, their_name) == 0)
                join_wires(survey, ours, theirs);
    }
}

/* With no other computer to hear, nothing is sent. */
static json_t *beacon_request(const struct topology *survey, int host, const char *token)
{
    json_t *ports = json_new_array(), *interfaces = json_new_array();
    for (int other = 0; other < survey->count; other++)
        if (!survey_together(survey, host, other))
            json_array_append(ports, json_member(survey->sites[other].facts, "beacon"));
    for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
        if (may_be_cabled(&survey->sites[host], outlet))
            json_array_append_new(interfaces, json_of_text(outlet->interface));
    return json_pack("{s:s, s:s, s:i, s:o, s:o}", "do", "beacon", "token", token, "host", host, "ports",
                     ports, "interfaces", interfaces);
}

static void follow_thunderbolt(struct topology *survey, struct outlet *ours)
{
    const json_t *faced = json_member(ours->facts, "faces");
    for (int host = 0; faced && host < survey->count; host++)
        for (struct outlet *theirs = survey->sites[host].outlets; theirs != survey->sites[host].end; theirs++)
            if (json_equal(faced, json_member(theirs->facts, "thunderbolt")) &&
                !survey_together(survey, host, ours->host))
                join_wires(survey, ours, theirs);
}

static void trace_wires(struct topology *survey, struct probe_pool *panel)
{
    struct random_text token = make_random_text();
    for (int host = 0; host < survey->count; host++)
        panel_ask(panel, host, beacon_request(survey, host, token.text));
    panel_await(panel);
    for (int host = 0; host < survey->count; host++) {
        const json_t *heard = json_member(panel_answer(panel, host), "heard");
        for (size_t i = 0; i < json_array_size(heard); i++)
            take_beacon(survey, host, json_array_get(heard, i));
        for (struct outlet *outlet = survey->sites[host].outlets; outlet != survey->sites[host].end; outlet++)
            follow_thunderbolt(survey, outlet);
    }
}

static const char *fix_for_ssh(struct topology *survey, const struct rank_handle *member)
{
    const char *name = member->host->name, *words = member->fate + member->cause;
    const char *login = survey_command(survey, (const char *[]){"ssh", name, "true", NULL});
    if (strstr(words, "Permission denied"))
        return survey_text(survey, "Give it your key: `%s`. Another user or key goes in ~/.ssh/config.",
                           survey_command(survey, (const char *[]){"ssh-copy-id", name, NULL}));
    if (strstr(words, "Host key verification failed"))
        return survey_text(survey, "Run `%s` once, and check the key that it shows.", login);
    if (strstr(words, "Could not resolve"))
        return "Check the name's spelling, or give the host's IP address.";
    if (strstr(words, "Connection refused"))
        return "Start sshd there. On a Mac that is Remote Login, in System Settings under General, Sharing.";
    return survey_text(
        survey, "Check that it is awake and on the network, and that `%s` works without a prompt.", login);
}

static void report_loss(struct topology *survey, const struct rank_handle *member)
{
    const char *fix = member->advice;
    if (member->refused || (!fix && !member->framed && !member->host->local))
        fix = fix_for_ssh(survey, member);
    else if (!fix)
        fix = "Check that it has this build of yoke, and is not frozen. If it is only slow, raise --timeout.";
    survey->sites[member->rank].lost = true;
    survey_find(
        survey, FAULT, member->rank,
        survey_text(survey, "cannot examine %s: %s", member->host->name, member->fate + member->cause), fix);
}

bool probe_hosts(struct topology *survey, double seconds, void (*note)(const char *text), int *signal)
{
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    note("Calling the hosts");
    struct probe_pool *panel = panel_open(survey->hosts, seconds);
    if (!panel)
        return false;
    describe_hosts(survey, panel);
    if (survey->count > 1) {
        note("Probing and measuring the links");
        trace_wires(survey, panel);
        meet_in_pairs(survey, panel, make_random_text().text);
    }
    for (int host = 0; host < survey->count; host++)
        if (!panel_has(panel, host))
            report_loss(survey, panel_member(panel, host));
    *signal = panel_close(panel);
    return !survey->failed || failure("out of memory");
}
