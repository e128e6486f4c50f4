/* One rank's part in one collective. Each message says which call it belongs to, so ranks that make different
 * calls find out, and a rank that fails tells the others why. */
#pragma once

#include "comm/group_internal.h"
#include "comm/reduce.h"

enum collective_type { ALL_SUM, ALL_MAX, ALL_MIN, SUM_SCATTER, ALL_GATHER, BROADCAST, BARRIER, OPERATIONS };

struct collective_op {
    yoke_group *group;
    enum collective_type operation;
    yoke_type type;
    size_t count;
    int root;
    double deadline; /* collective_op_begin sets it */
};

/* Checks the arguments. Whether or not it succeeds, collective_op_end follows. */
bool collective_op_begin(struct collective_op *call);
bool collective_op_end(const struct collective_op *call, bool ok);

bool collective_op_send(const struct collective_op *call, int peer, const void *data, size_t size);
bool collective_op_receive(const struct collective_op *call, int peer, struct buffer *message, size_t size);
