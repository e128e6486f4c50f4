/* Requests to the hub, retried and resumed, over one connection. */
#pragma once

#include <curl/curl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "hub/settings.h"

struct http {
    const struct hub_settings *settings;
    CURL *curl; /* made by the first request */
};

struct http_request {
    const char *url;
    double timeout;  /* seconds of silence that end an attempt */
    double patience; /* seconds without new bytes after which no further attempt starts */

    /* Of a file that never changes, the bytes from `offset` to `end` are received once each, in order. An
     * `end` of 0 is the file's `size`. With a `size` of 0, every attempt starts again at offset 0. */
    uint64_t offset, end, size;
    bool (*receive)(void *context, uint64_t offset, const void *data, size_t size); /* NULL: headers only */
    void *context;
    const atomic_bool *cancelled; /* or NULL */

    /* Where `url` last led, outside the hub, or NULL. The hub counts requests, so this is tried first. It is
     * replaced when it expires, and the caller frees it. */
    char *address;
    bool keeps_address;

    struct http_reply {
        long status;
        char code[64], message[512]; /* X-Error-Code and X-Error-Message */
        char link[2048], rate_limit[128];
        char etag[128], length[32], range[80];
    } reply;

    /* What the hub says of a file before it redirects to where that is stored. */
    struct http_origin {
        char commit[64], etag[128], size[32]; /* X-Repo-Commit, X-Linked-Etag and X-Linked-Size */
    } origin;
};

/* When the hub's rate limit is reached, a request with any patience waits for the next window. */
bool http_get(struct http *http, struct http_request *request);
void http_close(struct http *http);

/* For a request of another kind. It follows redirects to HTTPS, and unless it is `secure` also to HTTP. */
CURL *http_create_handle(bool secure);

/* Appends `text` percent-encoded, except for the characters of `keep`. */
void http_escape(struct buffer *url, const char *text, const char *keep);
