/* Carries a launcher's channel over a link to a node, as ssh would. Either end stops once the other machine
 * is no longer paired. */
#pragma once

#include "node/link.h"

/* The launcher's end, on stdin and stdout. `session` and `installed` are as in struct rank_handle. */
bool tunnel_connect(const char *name, const char *session, bool installed);

/* The node's end, for a request that it has yet to answer. */
bool tunnel_serve(struct node_link *link, const json_t *request);
