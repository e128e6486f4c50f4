/* Reaches a machine's node, at the addresses that it last had or at those that DNS-SD finds. All are tried
 * together, and the first at which the right key answers wins. */
#pragma once

#include "node/link.h"
#include "node/roster.h"

struct destination {
    const char *key, *name;
    const json_t *addresses;
};

struct destination destination_of(const struct roster *roster, const char *key);

/* Takes a few seconds at most. `reached` may be NULL. Several threads may dial with one roster. */
bool node_dial(struct node_link *link, const struct roster *roster, struct destination destination,
               struct address *reached);
