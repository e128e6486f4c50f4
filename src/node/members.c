#include "node/members.h"

#include <strings.h>
#include <time.h>

#include "base/address.h"
#include "base/memory.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum member_state { STATE_MEMBER, STATE_LEFT, STATE_REMOVED, STATE_UNKNOWN };

static const char *const STATES[] = {"member", "left", "removed"};

static const json_int_t LATEST_STAMP = 1LL << 53;

static enum member_state state_of(const json_t *record)
{
    enum member_state state = STATE_MEMBER;
    while (state < STATE_UNKNOWN && !json_text_is(record, "state", STATES[state]))
        state++;
    return state;
}

static json_int_t stamp_of(const json_t *record)
{
    return json_integer_value(json_member(record, "stamp"));
}

bool members_check_name(const char *name)
{
    size_t length = strlen(name);
    if (length == 0 || length > LONGEST_NODE_NAME || !strchr(LETTERS, *name) ||
        strspn(name, LETTERS "._-") < length)
        return failure(
            "a machine's name has up to %d letters, digits, dots, dashes and underscores, and starts "
            "with a letter or digit",
            LONGEST_NODE_NAME);
    return (strcasecmp(name, "all") != 0 && strcasecmp(name, "localhost") != 0) ||
           failure("a machine cannot be called %s, which has a meaning for --hosts", name);
}

static bool is_key(const char *text)
{
    return strlen(text) == KEY_TEXT - 1 && strspn(text, "0123456789abcdef") == KEY_TEXT - 1;
}

static bool is_address(const char *text)
{
    return address_parse(&(struct address){0}, text);
}

static bool is_text_that(const json_t *value, bool (*suits)(const char *text))
{
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) && suits(text);
}

static bool is_list_of(const json_t *list, size_t most, bool (*suits)(const char *text))
{
    bool ok = json_is_array(list) && json_array_size(list) <= most;
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = is_text_that(json_array_get(list, i), suits);
    return ok;
}

bool members_check(const json_t *members)
{
    bool ok = json_is_object(members) && json_object_size(members) <= MOST_RECORDS;
    const char *key;
    json_t *record;
    json_object_foreach(members, key, record)
    {
        ok = ok && is_key(key) && is_text_that(json_member(record, "name"), members_check_name) &&
             state_of(record) != STATE_UNKNOWN && stamp_of(record) > 0 && stamp_of(record) <= LATEST_STAMP &&
             is_list_of(json_member(record, "addresses"), MOST_NODE_ADDRESSES, is_address) &&
             is_list_of(json_member(record, "via"), MOST_RECORDS, is_key);
    }
    return ok || failure("the list of machines makes no sense");
}

bool members_include(const json_t *members, const char *key)
{
    return state_of(json_member(members, key)) == STATE_MEMBER;
}

const char *members_find(const json_t *members, const char *name)
{
    const char *key;
    json_t *record;
    json_object_foreach(members, key, record)
    {
        if (state_of(record) == STATE_MEMBER && strcasecmp(json_text(record, "name"), name) == 0)
            return key;
    }
    return NULL;
}

static json_t *make_record(const char *name, const json_t *addresses, json_int_t stamp,
                           enum member_state state, json_t *via)
{
    return json_pack("{s:s, s:o, s:I, s:s, s:o}", "name", name, "addresses", json_deep_copy(addresses),
                     "stamp", stamp, "state", STATES[state], "via", via);
}

static bool describes(const json_t *record, const char *name, json_t *addresses)
{
    return json_text_is(record, "name", name) && json_equal(json_member(record, "addresses"), addresses);
}

void members_describe(json_t *members, const char *key, const char *name, json_t *addresses)
{
    const json_t *old = json_member(members, key);
    if (describes(old, name, addresses))
        return;
    json_int_t stamp = (json_int_t)smaller(larger(stamp_of(old) + 1, time(NULL)), LATEST_STAMP);
    json_object_set_new(members, key, make_record(name, addresses, stamp, STATE_MEMBER, json_new_array()));
}

static size_t place_in(const json_t *list, const char *key)
{
    size_t place = 0;
    while (place < json_array_size(list) && strcmp(json_string_value(json_array_get(list, place)), key) != 0)
        place++;
    return place;
}

static void add_key(json_t *list, const char *key)
{
    if (place_in(list, key) == json_array_size(list))
        json_array_append_new(list, json_of_text(key));
}

static bool came_via_removed(const json_t *members, const char *key, const json_t *record)
{
    const json_t *via = json_member(record, "via");
    for (size_t i = 0; i < json_array_size(via); i++) {
        const char *other = json_string_value(json_array_get(via, i));
        if (strcmp(other, key) != 0 && state_of(json_member(members, other)) == STATE_REMOVED)
            return true;
    }
    return false;
}

/* Gives NULL rather than lose a key, which only a flood of made-up ones could bring about. */
static json_t *join_vias(const json_t *ours, const json_t *theirs, const char *sender)
{
    json_t *via = ours ? json_deep_copy(ours) : json_new_array();
    add_key(via, sender);
    for (size_t i = 0; i < json_array_size(theirs); i++)
        add_key(via, json_string_value(json_array_get(theirs, i)));
    if (json_array_size(via) <= MOST_RECORDS)
        return via;
    json_decref(via);
    return NULL;
}

/* A machine's word about itself counts even with an older stamp, as after its clock was wrong, and with the
 * same one, which its inviter may have given it within that second. */
static void take_record(json_t *members, const char *key, const json_t *record, const char *sender)
{
    const json_t *ours = json_member(members, key);
    enum member_state state = state_of(record);
    bool newer = strcmp(key, sender) == 0
                     ? stamp_of(record) != stamp_of(ours) ||
                           !describes(ours, json_text(record, "name"), json_member(record, "addresses"))
                     : stamp_of(record) > stamp_of(ours);
    bool is_news = ours
                       ? state > state_of(ours) || (state == STATE_MEMBER && state_of(ours) == state && newer)
                       : json_object_size(members) < MOST_RECORDS;
    if (!is_news || came_via_removed(members, key, record))
        return;
    json_t *via = join_vias(state ? NULL : json_member(ours, "via"), json_member(record, "via"), sender);
    if (via)
        json_object_set_new(members, key,
                            make_record(json_text(record, "name"), json_member(record, "addresses"),
                                        stamp_of(record), state, via));
}

static void take_records(json_t *members, const char *own, const json_t *theirs, const char *sender,
                         bool only_removals)
{
    const char *key;
    json_t *record;
    json_object_foreach(theirs, key, record)
    {
        if (strcmp(key, own) != 0 && (!only_removals || state_of(record) == STATE_REMOVED))
            take_record(members, key, record, sender);
    }
}

static void drop_tainted(json_t *members, const char *own)
{
    json_t *before = json_copy(members), *record;
    const char *key;
    json_object_foreach(before, key, record)
    {
        if (strcmp(key, own) != 0 && came_via_removed(before, key, record))
            json_object_del(members, key);
    }
    json_decref(before);
}

void members_merge(json_t *members, const char *own, const json_t *theirs, const char *sender)
{
    /* Nobody needs to remove itself but by leaving, and that would drop all whom it had invited. */
    if (state_of(json_member(theirs, sender)) == STATE_REMOVED)
        return;
    take_records(members, own, theirs, sender, true);
    drop_tainted(members, own);
    take_records(members, own, theirs, sender, false);
}

/* Whoever removes a machine has seen the list, and so answers for the rest of it. */
void members_remove(json_t *members, const char *own, const char *key)
{
    bool leaves = strcmp(key, own) == 0;
    json_t *gone = json_member(members, key), *record;
    json_object_update_new(gone, json_pack("{s:s, s:[], s:[]}", "state",
                                           STATES[leaves ? STATE_LEFT : STATE_REMOVED], "addresses", "via"));
    const char *other;
    json_object_foreach(members, other, record)
    {
        json_t *via = json_member(record, "via");
        if (!leaves && strcmp(other, key) != 0 && place_in(via, key) < json_array_size(via))
            json_array_remove(via, place_in(via, key));
    }
}
