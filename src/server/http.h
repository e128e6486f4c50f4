/* Carries a server's requests, with libmicrohttpd. */
#pragma once

#include "server/service.h"

/* Listens on the server's address, and sets its `http`. */
bool http_start(struct server *server);

/* Waits a few seconds for the requests under way. Takes NULL too. */
void http_stop(struct http_server *http);
