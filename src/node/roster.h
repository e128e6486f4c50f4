/* This machine's key, and the machines that it is paired with. Many processes read and change them. */
#pragma once

#include <stdint.h>

#include "node/members.h"

#define ROSTER_FILE "cluster.json"

struct roster {
    uint8_t private_key[KEY_SIZE]; /* an Ed25519 seed */
    char own[KEY_TEXT];            /* the public key; empty if no node has ever run here */
    bool named;                    /* a person chose our name, so it is not changed to make it unique */
    bool discovers;                /* with DNS-SD */
    json_t *members;

    json_t *stored;
    int lock;
};

/* Free the roster after a failure too. The second keeps others from changing it until then. */
bool roster_read(struct roster *roster);
bool roster_lock(struct roster *roster);
bool roster_save(struct roster *roster); /* if it has changed */
void roster_free(struct roster *roster);

/* Takes a new key, and forgets all other machines. Any name and addresses stay. */
bool roster_start_anew(struct roster *roster);

json_t *roster_own(const struct roster *roster); /* our record, or NULL */
const char *roster_name(const struct roster *roster, const char *key);

/* Gives the keys of the other members, in the order of their names, and their count. */
size_t roster_others(const struct roster *roster, const char *keys[static MOST_RECORDS]);

/* Adds what a member has sent to the stored roster. */
bool roster_merge(const json_t *theirs, const char *sender);
