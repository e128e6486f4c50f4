/* What a server tells about itself, in the forms that its routes have. */
#pragma once

#include "base/json.h"
#include "server/service.h"

json_t *status_health(const struct server *server);
json_t *status_model(const struct server *server);
json_t *status_whole(const struct server *server);

/* Appends the same in Prometheus' text format. */
bool status_metrics(const struct server *server, struct buffer *text);
