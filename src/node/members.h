/* The machines of a cluster, as each of them keeps the list and they tell it to each other. It is an object
 * with a record for each public key, in hexadecimal:
 *
 *     name, addresses   as the machine last gave them
 *     stamp             grows when those change
 *     state             "member", then "left" if it removed itself, or "removed". It never goes back
 *     via               the keys of all who passed the record on
 *
 * A machine that was removed can still talk to one that has not heard of that. So what came by way of it is
 * dropped, unless the machine that removed it knew the same. */
#pragma once

#include "base/json.h"

enum { KEY_SIZE = 32, KEY_TEXT = 2 * KEY_SIZE + 1, LONGEST_NODE_NAME = 48 };
enum { MOST_RECORDS = 1024, MOST_NODE_ADDRESSES = 16 };

bool members_check_name(const char *name);

/* Whether it has the form above, within the limits. */
bool members_check(const json_t *members);

bool members_include(const json_t *members, const char *key);      /* as a member */
const char *members_find(const json_t *members, const char *name); /* a member's key, or NULL */

/* Gives a machine's own record this name and these addresses. */
void members_describe(json_t *members, const char *key, const char *name, json_t *addresses);

/* Takes in a checked list from a member. Our own record stays as it is. */
void members_merge(json_t *members, const char *own, const json_t *theirs, const char *sender);

void members_remove(json_t *members, const char *own, const char *key);
