/* Adds machines to a cluster and removes them, and tells the others. */
#pragma once

#include "node/roster.h"

/* Trades rosters with every other member but `except`, which may be NULL. Gives a list of the names of those
 * that were not reached, which hear of it from whoever next talks to them. */
json_t *pairing_sync(const char *except);

/* `version` gets the inviter's, to be freed. */
bool pairing_join(const char *invitation, char **version);

/* The inviter's side of that. Gives the answer, or NULL with the error. */
json_t *pairing_admit(const json_t *request, const char *key);

/* The name may be this machine's, which then has a new key. Gives what pairing_sync does. */
json_t *pairing_remove(const char *name);
