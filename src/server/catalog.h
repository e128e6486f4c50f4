/* The models of a server that has several: which are loaded, who waits for which, and which should be loaded
 * or unloaded next. Each runs as a server of its own, which the catalog's owner starts and stops.
 *
 * Any thread may make any call. Times are given, so that tests can choose them. */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "base/json.h"

/* A model's memory is counted in parts of every rank's limit. */
enum { MOST_MODELS = 64, MEMORY_PARTS = 1 << 14 };

enum model_state { MODEL_UNLOADED, MODEL_LOADING, MODEL_LOADED, MODEL_UNLOADING };

/* Set the members up to `idle_seconds`, and zero the rest. */
struct catalog_entry {
    const char *name, *task;
    size_t parts;
    char *status; /* as text: the members of an engine's that are known. The catalog replaces and frees it */
    double idle_seconds; /* after which it is unloaded, unless a request says otherwise */

    enum model_state state;
    int port;
    size_t users;
    bool evicted, dismissed; /* either way it takes no more users */
    double acquired_at, expires_at;
    double keep_alive; /* of the latest request */
};

/* A request's claim on a model. Set the first two members, and zero the rest. */
struct catalog_ticket {
    size_t model;
    double keep_alive; /* NAN for the model's `idle_seconds` */
    enum { TICKET_NONE, TICKET_WAITING, TICKET_GRANTED, TICKET_REFUSED } state;
    int port;
    struct saved_error refusal;
    struct catalog_ticket *next;
};

/* Set the members up to `key`, and zero the rest. */
struct catalog {
    struct catalog_entry entries[MOST_MODELS]; /* the first is the default */
    size_t count, max_queue;
    const char *key; /* of the models' servers */

    int wakeup[2]; /* a pipe that is readable when catalog_next_order may have a new one */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct catalog_ticket *waiting; /* oldest first */
    bool closed;
};

bool catalog_open(struct catalog *catalog);
void catalog_free(struct catalog *catalog); /* after a failure too */

/* How many parts a model may take, so that all models that fit together by their needs also do by these. */
size_t catalog_allowance(const struct catalog *catalog, size_t model);

/* Joins the queue, unless that is full. */
bool catalog_request(struct catalog *catalog, struct catalog_ticket *ticket, double now);

/* Waits until `deadline`, or a second at most. It fails if the ticket was refused, and otherwise tells
 * whether it is `granted`. */
bool catalog_await(struct catalog *catalog, struct catalog_ticket *ticket, double deadline, bool *granted);

/* Takes a ticket in any state. */
void catalog_release(struct catalog *catalog, struct catalog_ticket *ticket, double now);

/* Has a model unloaded once its requests have ended. */
void catalog_dismiss(struct catalog *catalog, size_t model);

/* Refuses all who wait, and all who come. */
void catalog_close(struct catalog *catalog);
bool catalog_is_closed(struct catalog *catalog);

/* A copy without the status, and the status. The third keeps a newer one. */
struct catalog_entry catalog_look(struct catalog *catalog, size_t model);
json_t *catalog_status(struct catalog *catalog, size_t model);
void catalog_note_status(struct catalog *catalog, size_t model, const json_t *status);

struct catalog_order {
    enum { CATALOG_NOTHING, CATALOG_LOAD, CATALOG_UNLOAD } kind;
    size_t model;
};

/* For the owner, who asks until there is nothing to do, and at least once a second. It reports that a
 * model's server listens, and that one has ended. Those who waited for it to load are then told the `cause`.
 */
struct catalog_order catalog_next_order(struct catalog *catalog, double now);
void catalog_loaded(struct catalog *catalog, size_t model, int port, double now);
void catalog_ended(struct catalog *catalog, size_t model, const char *cause);
