/* Makes a hostfile, in mlx.distributed_config's form, of the links that work among the hosts that were
 * reached. */
#pragma once

#include "doctor/topology.h"

/* `backend` is jaccl, jaccl-ring or ring, or NULL for the best that the links allow. A ring may put the hosts
 * in another order. If the links do not allow it, adds a fault and returns NULL. */
json_t *hostfile_write(struct topology *topology, const char *backend);

/* For a launcher: every address and cable that works, with the hosts in their order. Fails unless each was
 * reached, and has a TCP route to the next. */
json_t *hostfile_of_survey(const struct topology *topology);
