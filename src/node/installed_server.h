/* The server that a node keeps running: its command line, folder and variables, in YOKE_HOME. */
#pragma once

#include <stdint.h>

#include "launch/process.h"

#define RUN_SERVER_FLAG "--run-server"            /* of `yoke node` */
#define INSTALLATION_VARIABLE "YOKE_INSTALLATION" /* which that sets, as struct job wants it */
#define SERVER_LOG "server.log"

/* `words` start with the command's name. It replaces any other. */
bool installed_server_save(char *const *words);

/* Waits for it to stop. `existed` says whether there was one. */
bool installed_server_remove(bool *existed);

/* Replaces this process with the server, and returns only if that fails. */
void installed_server_become(void);

/* The node's hold on it. Set the program and NO_PROCESS, and zero the rest. */
struct installed_server {
    const char *program;
    struct process process;
    uint64_t stamp; /* of the file that the process was started for */
    bool stopping;
    double start_time, pause, next_time;
};

/* Starts it, stops it or starts it again, as is due, and returns when to call again at the latest. Without
 * `wanted` it is stopped. */
double installed_server_tend(struct installed_server *server, bool wanted);
