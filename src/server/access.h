/* Who may use the server. These get a request's headers, which may be NULL, and their failures say which flag
 * would let it in. */
#pragma once

#include "server/service.h"

/* Keeps out pages whose own names were made to lead here. */
bool access_check_host(const struct server *server, const char *host);

/* Keeps out pages of other sites. */
bool access_check_origin(const struct server *server, const char *origin, const char *host);

/* Takes the key in OpenAI's way or in Anthropic's. */
bool access_check_key(const struct server *server, const char *authorization, const char *api_key);
