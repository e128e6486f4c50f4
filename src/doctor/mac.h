/* What only macOS's own programs can tell. */
#pragma once

#include "base/json.h"

/* On a Mac, sets an inventory's "system" and "release". Each Thunderbolt interface gets its "thunderbolt" id,
 * and that of the computer which it "faces". If they cannot be had, "no_thunderbolt" says why. */
void mac_describe(json_t *info, double deadline);
