#include "node/paired_hosts.h"

#include <strings.h>

#include "node/home.h"
#include "node/requests.h"

static void mark(struct host *host, const struct roster *roster)
{
    const char *key = members_find(roster->members, host->name);
    if (!key)
        return;
    host->local = strcmp(key, roster->own) == 0;
    host->paired = !host->local;
}

bool paired_hosts_mark(struct hosts *hosts)
{
    if (!home_stamp(ROSTER_FILE))
        return true;
    struct roster roster;
    bool ok = roster_read(&roster);
    for (int place = 0; ok && place < hosts->count; place++)
        mark(&hosts->items[place], &roster);
    roster_free(&roster);
    return ok;
}

static bool add(struct hosts *hosts, const struct roster *roster, const char *key)
{
    if (!hosts_add_list(hosts, roster_name(roster, key), 1))
        return false;
    mark(&hosts->items[hosts->count - 1], roster);
    return true;
}

bool paired_hosts_add_all(struct hosts *hosts, void (*note)(const char *line))
{
    struct roster roster;
    const char *keys[MOST_RECORDS];
    bool ok =
        roster_read(&roster) &&
        (*roster.own || failure("`all` stands for the paired machines, and no node has run on this one")) &&
        add(hosts, &roster, roster.own);
    size_t count = ok ? roster_others(&roster, keys) : 0;
    json_t *answers =
        ok && note ? request_of_each(&roster, keys, count,
                                     request_make("sync", json_pack("{s:O}", "members", roster.members)))
                   : NULL;
    for (size_t i = 0; ok && i < count; i++) {
        if (!answers || request_was_granted(json_member(answers, keys[i]))) {
            ok = add(hosts, &roster, keys[i]);
            continue;
        }
        error_add_context("leaving out %s", roster_name(&roster, keys[i]));
        note(error_message());
    }
    json_decref(answers);
    roster_free(&roster);
    return ok;
}

static bool is_listed(const struct hosts *hosts, const char *name)
{
    for (const struct host *host = hosts->items; host < hosts->items + hosts->count; host++)
        if (strcasecmp(host->name, name) == 0)
            return true;
    return false;
}

static void update(struct hosts *hosts, bool adds)
{
    struct roster roster;
    const char *keys[MOST_RECORDS];
    bool ok = roster_read(&roster);
    for (struct host *host = hosts->items; ok && host < hosts->items + hosts->count; host++)
        host->removed = host->paired && !members_find(roster.members, host->name);
    for (size_t i = 0, count = ok && adds ? roster_others(&roster, keys) : 0; i < count; i++)
        if (!is_listed(hosts, roster_name(&roster, keys[i])))
            add(hosts, &roster, keys[i]);
    roster_free(&roster);
}

void paired_hosts_update(struct hosts *hosts)
{
    update(hosts, false);
}

void paired_hosts_update_all(struct hosts *hosts)
{
    update(hosts, true);
}
