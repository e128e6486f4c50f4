/* The energy that this machine uses, from the counters that Linux shows in /sys, or in the folder that
 * YOKE_SYSFS names. macOS has no public ones. */
#pragma once

#include "base/json.h"

/* Having no counter is no failure. A thread reads them often enough to see each wrap around. */
struct energy *energy_open(void);
void energy_close(struct energy *energy); /* takes NULL too */

/* {joules, counters}: what was used since opening, and the counters' names. Or {absent}, with the reason. */
json_t *energy_read(struct energy *energy);
