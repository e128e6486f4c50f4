/* The process that stands between a launcher and one rank, on the rank's host. It starts the rank, carries
 * its input and output, and ends it when the launcher is gone, however that came about. */
#pragma once

#include <stdbool.h>

/* Serves the launcher on stdin and stdout until that hangs up, or if it `listens`, those that connect as
 * agent_socket.h describes. SIGPIPE must be ignored. */
bool agent_serve(bool listens);
