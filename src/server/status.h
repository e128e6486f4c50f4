/* What a server tells about itself. All but the first two need it to be open. */
#pragma once

#include "server/service.h"

/* "ok", or else "loading", "draining" or "unhealthy" with the cause as the error message. */
const char *status_health(struct server *server);

/* The hosts that are no ranks now, as in recovery_status. */
json_t *status_missing(struct server *server);

json_t *status_model(struct server *server);
json_t *status_whole(struct server *server);

/* Appends the same in Prometheus' text format. */
bool status_metrics(struct server *server, struct buffer *text);
