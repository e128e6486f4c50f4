/* One rank's part in one collective. Each message says which call it belongs to, so ranks that make different
 * calls find out, and a rank that fails tells the others why. */
#pragma once

#include "comm/group_internal.h"
#include "comm/reduce.h"

enum operation { ALL_SUM, ALL_MAX, ALL_MIN, SUM_SCATTER, ALL_GATHER, BROADCAST, BARRIER, OPERATIONS };

struct call {
    yoke_group *group;
    enum operation operation;
    yoke_type type;
    size_t count;
    int root;
    double deadline; /* call_begin sets it */
};

/* Checks the arguments. Whether or not it succeeds, call_end follows. */
bool call_begin(struct call *call);
bool call_end(const struct call *call, bool ok);

bool call_send(const struct call *call, int peer, const void *data, size_t size);
bool call_receive(const struct call *call, int peer, struct buffer *message, size_t size);
