/* What a server tells about itself, in the forms that its routes have. A `model` counts from 0, the default.
 */
#pragma once

#include "base/json.h"
#include "server/service.h"

size_t status_model_count(const struct server *server);
const char *status_model_name(const struct server *server, size_t model);

/* Its engine's status, with its `model` name and `state`. Unless it is loaded, most members are missing. */
json_t *status_of_model(const struct server *server, size_t model);

json_t *status_health(struct server *server);
json_t *status_model(const struct server *server, size_t model);
json_t *status_models(const struct server *server);
json_t *status_whole(const struct server *server);

/* Appends the same in Prometheus' text format. */
bool status_metrics(const struct server *server, struct buffer *text);

/* Ollama's apps add a tag to a name without one, and then look for that in the list. */
json_t *status_ollama_name(const char *name);

/* One object with the members of /api/tags, /api/ps and /api/show. */
json_t *status_ollama_model(const struct server *server, size_t model);
json_t *status_ollama_models(const struct server *server, bool only_loaded);

json_int_t status_context(const struct server *server, size_t model);
json_t *status_date(int64_t seconds); /* since 1970, as in RFC 3339 */
