/* YOKE_HOME, where a node keeps its state. Only its owner may enter it.
 *
 *     cluster.json       the private key and the roster       node.lock     held by the running node
 *     invitations/       a file for each that is open         agents/       as in launch/agent_socket.h
 *     server.json        the installed server                 server.log    its output
 *     device.json        the device, as first found since the node started */
#pragma once

#include <stdint.h>

#include "base/json.h"

#define HOME_VARIABLE "YOKE_HOME"

enum { HOME_FORMAT = 1 }; /* the "version" of its JSON files */

/* Of an entry, or of the folder itself for "". Release it with free. */
char *home_path(const char *name);

bool home_create(void);

/* Gives an empty object if there is no such file. */
json_t *home_read(const char *name);
bool home_write(const char *name, json_t *object); /* adds the version */
bool home_remove(const char *name);                /* fails if there is none */

/* Changes whenever the file is written, and is 0 if there is none. */
uint64_t home_stamp(const char *name);

/* Gives a descriptor that holds the lock, or -1 if it cannot be had within `seconds`. */
int home_lock(const char *name, double seconds);

/* A node claims the folder, and says when it listens. A command waits a little for one that is starting. */
int home_claim(void);
bool home_announce(int claim);
bool home_await_node(void);
