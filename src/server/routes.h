/* What each route answers, apart from how HTTP carries it. */
#pragma once

#include "server/forward.h"

enum { DEEPEST_BODY = 128 };

/* Set the members up to the response, and zero the rest. */
struct http_exchange {
    const struct route *route; /* NULL if there is none for the path */
    bool preflight;            /* a browser asks whether it may */
    struct response response;  /* has the status, whatever the route */
    char line[128];            /* its method and path, for the log */
    struct buffer body;
    const char *type; /* of the answer, which is the response's output */
    struct forward forward;
    bool recorded;
};

struct route {
    const char *path;
    bool posted; /* or else it is got */
    bool open;   /* to those without the key, and while the model loads */
    const struct api_adapter *adapter;
    bool (*answer)(struct http_exchange *exchange, const char *path);
};

const struct route *route_for(const char *path);

/* Waits a while for the model to load, unless the route is open. */
bool exchange_await_model(const struct http_exchange *exchange);

/* Both fill in the answer. The first waits for it, unless it is a stream. The second
 * gives the thread's error message in the form of the response's API adapter. */
void exchange_answer(struct http_exchange *exchange, const char *path);
void exchange_refuse(struct http_exchange *exchange, int status);

/* Whether the output has yet to grow, and waiting until it has. */
bool exchange_continues(const struct http_exchange *exchange);
void exchange_continue(struct http_exchange *exchange);

/* Counts and logs it, if it was for the model or was refused. That comes before the last bytes are sent, so
 * that a client that has its reply finds it in the metrics. One that never completes is recorded when it is
 * freed. */
void exchange_record_if_complete(struct http_exchange *exchange);
void exchange_free(struct http_exchange *exchange);
