/* The process that a node starts for each connection, so that no caller can hold up or bring down another. */
#pragma once

#include "base/json.h"

#define ANSWER_FLAG "--answer" /* of `yoke node` */

/* The connection is stdin. It closes stdout once the caller has proved to be a member, or to be invited. */
bool answer_connection(void);

/* Its part for all requests but "agent". It gives the answer, also if that is a refusal. */
json_t *answer_request(const json_t *request, const char *caller);
