/* Makes a bond's TCP connections anew while they are down. */
#pragma once

#include "comm/connector.h"
#include "comm/multipath.h"

/* Both ranks call this, and talk over the first of the lines, which will be the bond's ways from `first_way`
 * on. It succeeds at both or at neither. */
struct mender *redial_mender(const struct roster *roster, const struct connection *lines, int count, int first_way,
                             double deadline);
