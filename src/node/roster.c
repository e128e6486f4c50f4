#include "node/roster.h"

#include <sodium.h>
#include <strings.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "node/home.h"

enum { LOCK_SECONDS = 10 };

static void derive_own(struct roster *roster)
{
    uint8_t public_key[crypto_sign_PUBLICKEYBYTES], expanded[crypto_sign_SECRETKEYBYTES];
    crypto_sign_seed_keypair(public_key, expanded, roster->private_key);
    sodium_memzero(expanded, sizeof expanded);
    sodium_bin2hex(roster->own, sizeof roster->own, public_key, sizeof public_key);
}

bool roster_read(struct roster *roster)
{
    *roster = (struct roster){.stored = home_read(ROSTER_FILE), .lock = -1};
    if (!roster->stored)
        return false;
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    if (json_object_size(roster->stored) == 0)
        return (roster->members = json_new_object());
    const char *key = json_text(roster->stored, "private_key");
    size_t size = 0;
    roster->members = json_deep_copy(json_member(roster->stored, "members"));
    roster->named = json_is_true(json_member(roster->stored, "named"));
    roster->discovers = json_is_true(json_member(roster->stored, "discovers"));
    if (key && sodium_hex2bin(roster->private_key, KEY_SIZE, key, strlen(key), NULL, &size, NULL) == 0)
        derive_own(roster);
    return (size == KEY_SIZE && members_check(roster->members) && roster_own(roster)) ||
           failure(ROSTER_FILE " in " HOME_VARIABLE " is damaged; move it away, and pair this machine again");
}

bool roster_lock(struct roster *roster)
{
    int lock = home_lock("cluster.lock", LOCK_SECONDS);
    *roster = (struct roster){0};
    bool ok = lock >= 0 && roster_read(roster);
    roster->lock = lock;
    return ok;
}

bool roster_save(struct roster *roster)
{
    char key[KEY_TEXT];
    sodium_bin2hex(key, sizeof key, roster->private_key, KEY_SIZE);
    json_t *file = json_pack("{s:i, s:s, s:b, s:b, s:O}", "version", HOME_FORMAT, "private_key", key, "named",
                             roster->named, "discovers", roster->discovers, "members", roster->members);
    bool ok = (file || failure("out of memory")) &&
              (json_equal(file, roster->stored) || home_write(ROSTER_FILE, file));
    json_decref(file);
    return ok;
}

void roster_free(struct roster *roster)
{
    json_decref(roster->members);
    json_decref(roster->stored);
    descriptor_close(&roster->lock);
    sodium_memzero(roster, sizeof *roster);
    roster->lock = -1;
}

bool roster_start_anew(struct roster *roster)
{
    json_t *members = json_new_object();
    const json_t *own = roster_own(roster);
    randombytes_buf(roster->private_key, KEY_SIZE);
    derive_own(roster);
    if (own)
        members_describe(members, roster->own, json_text(own, "name"), json_member(own, "addresses"));
    json_decref(roster->members);
    return (roster->members = members) || failure("out of memory");
}

json_t *roster_own(const struct roster *roster)
{
    return json_member(roster->members, roster->own);
}

const char *roster_name(const struct roster *roster, const char *key)
{
    return json_text(json_member(roster->members, key), "name");
}

size_t roster_others(const struct roster *roster, const char *keys[static MOST_RECORDS])
{
    size_t count = 0;
    const char *key;
    json_t *record;
    json_object_foreach(roster->members, key, record)
    {
        if (strcmp(key, roster->own) == 0 || !members_include(roster->members, key))
            continue;
        size_t place = count++;
        for (; place > 0 && strcasecmp(roster_name(roster, keys[place - 1]), json_text(record, "name")) > 0;
             place--)
            keys[place] = keys[place - 1];
        keys[place] = key;
    }
    return count;
}

bool roster_merge(const json_t *theirs, const char *sender)
{
    if (!members_check(theirs))
        return false;
    struct roster roster;
    bool ok =
        roster_lock(&roster) && (members_include(roster.members, sender) || failure("it is not paired"));
    if (ok)
        members_merge(roster.members, roster.own, theirs, sender);
    ok = ok && roster_save(&roster);
    roster_free(&roster);
    return ok;
}
