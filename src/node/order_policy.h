/* Which of a launcher's orders a node lets through to its agent. They must add up to a rank of one of yoke's
 * model commands, or the doctor's look at this machine. The flags of such a rank are checked as they are
 * parsed, since it finds CONFINED_VARIABLE set. */
#pragma once

#include "launch/channel.h"

#define CONFINED_VARIABLE "YOKE_CONFINED"

/* Zeroed, it has seen no orders. */
struct order_policy {
    size_t words, bytes; /* of the command, with the program */
    bool is_doctor, examines, has_rank;
};

bool order_policy_allows(struct order_policy *policy, const struct frame *order);
