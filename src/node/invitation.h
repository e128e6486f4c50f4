/* An invitation is one word: a prefix, and in URL-safe Base64 the inviter's public key, a secret of 128 bits,
 * its name and addresses between spaces, and a checksum. The key lets the joiner recognise the inviter. The
 * inviter keeps a hash of the whole word, so that no altered one is taken. */
#pragma once

#include "node/roster.h"

enum { LONGEST_INVITATION = 2560 };

struct invitation {
    char key[KEY_TEXT], name[LONGEST_NODE_NAME + 1];
    json_t *addresses; /* release it with json_decref, after a failure too */
};

/* Of this machine. The second also records it. Release them with free. */
char *invitation_encode(const struct roster *roster);
char *invitation_issue(const struct roster *roster, double seconds);

bool invitation_decode(const char *text, struct invitation *invitation);

/* The first fails unless it is open. So does the second, which uses it up. */
bool invitation_check(const char *text);
bool invitation_redeem(const char *text);
