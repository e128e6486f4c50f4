/* One HTTP request to a model's own server, on the loopback address. */
#pragma once

#include <curl/curl.h>

#include "base/json.h"

/* Set `reply`, and zero the rest. It must not move. */
struct upstream {
    struct buffer *reply; /* gets the body, unless the status is an error */
    struct buffer error;
    int status; /* 0 until the headers have come */
    bool ended;

    CURLM *multi;
    CURL *transfer;
    struct curl_slist *headers;
};

bool upstream_prepare(void); /* once, before any thread */

/* It is a POST if there is a body, which must outlive it. */
bool upstream_start(struct upstream *self, int port, const char *key, const char *path,
                    const struct buffer *body);

/* Sends and receives what it can. Unless that gave news, it then waits a moment, or until `socket` is
 * readable, which may be -1. */
bool upstream_advance(struct upstream *self, int socket);

void upstream_free(struct upstream *self);

/* Gets a JSON reply, or fails within seconds. */
json_t *upstream_get(int port, const char *key, const char *path);
