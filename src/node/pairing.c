#include "node/pairing.h"

#include <stdio.h>

#include "base/memory.h"
#include "comm/group.h"
#include "node/home.h"
#include "node/invitation.h"
#include "node/requests.h"

/* With `listens`, the answers are taken into the stored roster. */
static json_t *tell_others(const struct roster *roster, const char *except, bool listens)
{
    const char *keys[MOST_RECORDS], *key;
    size_t count = 0;
    for (size_t i = 0, all = roster_others(roster, keys); i < all; i++)
        if (!except || strcmp(keys[i], except) != 0)
            keys[count++] = keys[i];
    json_t *request = request_make("sync", json_pack("{s:O}", "members", roster->members));
    json_t *answers = request_of_each(roster, keys, count, request), *answer;
    json_t *unreached = answers ? json_new_array() : NULL;
    json_object_foreach(answers, key, answer)
    {
        if (!request_was_granted(answer) || (listens && !roster_merge(json_member(answer, "members"), key)))
            json_array_append_new(unreached, json_of_text(roster_name(roster, key)));
    }
    json_decref(answers);
    return unreached;
}

json_t *pairing_sync(const char *except)
{
    struct roster roster;
    json_t *unreached = roster_read(&roster) ? tell_others(&roster, except, true) : NULL;
    roster_free(&roster);
    return unreached;
}

static bool start_anew(void)
{
    struct roster roster;
    bool ok = roster_lock(&roster) && roster_start_anew(&roster) && roster_save(&roster);
    roster_free(&roster);
    return ok;
}

/* Joining from within another cluster would pair all of that with all of this. */
static bool check_free(const struct roster *roster, const struct invitation *invitation)
{
    const char *keys[MOST_RECORDS];
    if (strcmp(invitation->key, roster->own) == 0)
        return failure("that is this machine's own invitation; run `yoke join` on another");
    return roster_others(roster, keys) == 0 || members_include(roster->members, invitation->key) ||
           failure("this machine is paired with %s, in another cluster; `yoke nodes --remove %s` leaves that",
                   roster_name(roster, keys[0]), roster_name(roster, roster->own));
}

static json_t *ask_to_join(const char *text, const struct invitation *invitation)
{
    struct roster roster;
    struct node_link link = NO_NODE_LINK;
    json_t *answer = NULL;
    if (roster_read(&roster) && check_free(&roster, invitation) &&
        node_dial(&link, &roster,
                  (struct destination){invitation->key, invitation->name, invitation->addresses}, NULL)) {
        json_t *request = request_make("join", json_pack("{s:s, s:O, s:b}", "invitation", text, "record",
                                                         roster_own(&roster), "named", roster.named));
        answer = request_exchange(&link, request);
        json_decref(request);
    }
    node_link_close(&link);
    roster_free(&roster);
    return answer;
}

static bool take_membership(const json_t *members, const char *inviter)
{
    struct roster roster;
    bool ok = roster_lock(&roster) && members_check(members) &&
              (members_include(members, roster.own) || failure("its answer leaves this machine out"));
    if (ok) {
        members_describe(roster.members, roster.own, json_text(json_member(members, roster.own), "name"),
                         json_member(roster_own(&roster), "addresses"));
        members_merge(roster.members, roster.own, members, inviter);
    }
    ok = ok && roster_save(&roster);
    roster_free(&roster);
    return ok;
}

/* A key that was removed stays so, and the machine comes back with a new one. */
bool pairing_join(const char *text, char **version)
{
    struct invitation invitation;
    bool ok = invitation_decode(text, &invitation);
    json_t *answer = ok ? ask_to_join(text, &invitation) : NULL;
    if (json_is_true(json_member(answer, "removed"))) {
        json_decref(answer);
        answer = start_anew() ? ask_to_join(text, &invitation) : NULL;
    }
    ok = ok &&
         ((request_was_granted(answer) && take_membership(json_member(answer, "members"), invitation.key)) ||
          failure_within("cannot join %s", invitation.name));
    ok = ok &&
         (*version = format_text("%s", json_text(answer, "version") ? json_text(answer, "version") : ""));
    json_decref(answer);
    json_decref(invitation.addresses);
    return ok;
}

/* New computers often have one name. */
static bool choose_name(const struct roster *roster, const json_t *request, const char *key,
                        char name[static LONGEST_NODE_NAME + 1])
{
    const char *wanted = json_text(json_member(request, "record"), "name"), *holder;
    snprintf(name, LONGEST_NODE_NAME + 1, "%s", wanted);
    for (int number = 2; (holder = members_find(roster->members, name)) && strcmp(holder, key) != 0;
         number++) {
        if (json_is_true(json_member(request, "named")))
            return failure(
                "a machine called %s is paired already; give this node another --name, or remove that "
                "one with `yoke nodes --remove %s`",
                name, name);
        snprintf(name, LONGEST_NODE_NAME + 1, "%.*s-%hu", LONGEST_NODE_NAME - 6, wanted,
                 (unsigned short)number);
    }
    return true;
}

static bool add_member(struct roster *roster, const json_t *request, const char *key)
{
    json_t *record = json_member(request, "record"), *alone = json_pack("{s:O?}", key, record);
    const char *keys[MOST_RECORDS];
    char name[LONGEST_NODE_NAME + 1];
    bool ok = members_check(alone) &&
              (strcmp(key, roster->own) != 0 || failure("it has this machine's key")) &&
              ((roster_others(roster, keys) + 1 < GROUP_MOST_RANKS &&
                json_object_size(roster->members) < MOST_RECORDS) ||
               failure("a cluster has at most %d machines, and %d with those removed", GROUP_MOST_RANKS,
                       MOST_RECORDS)) &&
              choose_name(roster, request, key, name) && invitation_redeem(json_text(request, "invitation"));
    if (ok)
        members_describe(roster->members, key, name, json_member(record, "addresses"));
    json_decref(alone);
    return ok && roster_save(roster);
}

json_t *pairing_admit(const json_t *request, const char *key)
{
    const char *invitation = json_text(request, "invitation");
    if (!invitation_check(invitation ? invitation : ""))
        return NULL;
    struct roster roster;
    json_t *answer = NULL;
    bool ok = roster_lock(&roster);
    if (ok && json_member(roster.members, key) && !members_include(roster.members, key))
        answer = json_pack("{s:s, s:b}", "error", "this machine's key was removed", "removed", true);
    else if (ok && add_member(&roster, request, key))
        answer = json_pack("{s:O, s:s}", "members", roster.members, "version", YOKE_VERSION);
    roster_free(&roster);
    if (json_member(answer, "members"))
        json_decref(pairing_sync(key));
    return answer;
}

json_t *pairing_remove(const char *name)
{
    struct roster roster = {.lock = -1};
    bool ok = home_create() && roster_lock(&roster);
    const char *key = ok ? members_find(roster.members, name) : NULL;
    if (ok && !key)
        error_set("no machine called %s is paired; `yoke nodes` lists them", name);
    bool leaves = key && strcmp(key, roster.own) == 0;
    if (key)
        members_remove(roster.members, roster.own, key);
    ok = key && (leaves || roster_save(&roster));
    descriptor_close(&roster.lock);
    json_t *unreached = ok ? tell_others(&roster, NULL, !leaves) : NULL;
    roster_free(&roster);
    if (!unreached || !leaves || start_anew())
        return unreached;
    json_decref(unreached);
    return NULL;
}
