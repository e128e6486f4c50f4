#include "server/upstream.h"

#include <fcntl.h>
#include <stdio.h>

#include "base/system.h"

enum { WAIT_MILLISECONDS = 250, GET_SECONDS = 5 };

bool upstream_prepare(void)
{
    return curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK || failure("libcurl cannot start");
}

static size_t take_header(char *line, size_t size, size_t count, void *context)
{
    struct upstream *self = context;
    long status = 0;
    if (*line == '\r' && curl_easy_getinfo(self->transfer, CURLINFO_RESPONSE_CODE, &status) == CURLE_OK)
        self->status = (int)status;
    return size * count;
}

static size_t take_body(char *bytes, size_t size, size_t count, void *context)
{
    struct upstream *self = context;
    return buffer_append(self->status == 200 ? self->reply : &self->error, bytes, size * count) ? size * count
                                                                                                : 0;
}

/* A model's server that is started meanwhile must not keep the connection open. */
static int close_on_exec(void *context, curl_socket_t socket, curlsocktype purpose)
{
    (void)context, (void)purpose;
    return fcntl(socket, F_SETFD, FD_CLOEXEC) == 0 ? CURL_SOCKOPT_OK : CURL_SOCKOPT_ERROR;
}

bool upstream_start(struct upstream *self, int port, const char *key, const char *path,
                    const struct buffer *body)
{
    char url[128];
    snprintf(url, sizeof url, "http://127.0.0.1:%d%s", port, path);
    CURL *transfer = self->transfer = curl_easy_init();
    if (!transfer || !(self->multi = curl_multi_init()) ||
        !(self->headers = curl_slist_append(NULL, "Expect:")))
        return failure("out of memory");
    curl_easy_setopt(transfer, CURLOPT_URL, url);
    curl_easy_setopt(transfer, CURLOPT_PROXY, "");
    curl_easy_setopt(transfer, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(transfer, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(transfer, CURLOPT_XOAUTH2_BEARER, key);
    curl_easy_setopt(transfer, CURLOPT_HTTPHEADER, self->headers);
    curl_easy_setopt(transfer, CURLOPT_SOCKOPTFUNCTION, close_on_exec);
    curl_easy_setopt(transfer, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(transfer, CURLOPT_HEADERDATA, self);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, self);
    if (body) {
        curl_easy_setopt(transfer, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body->size);
        curl_easy_setopt(transfer, CURLOPT_POSTFIELDS, body->data);
    }
    return curl_multi_add_handle(self->multi, transfer) == CURLM_OK || failure("out of memory");
}

bool upstream_advance(struct upstream *self, int socket)
{
    size_t size = self->reply->size;
    int status = self->status, count;
    CURLMcode code = curl_multi_perform(self->multi, &count);
    if (code != CURLM_OK)
        return failure("libcurl: %s", curl_multi_strerror(code));
    const CURLMsg *end = curl_multi_info_read(self->multi, &count);
    self->ended = end;
    if (end)
        return end->data.result == CURLE_OK || failure_as(YOKE_UNAVAILABLE, "the model's server was lost: %s",
                                                          curl_easy_strerror(end->data.result));
    if (self->reply->size == size && self->status == status)
        curl_multi_poll(self->multi, &(struct curl_waitfd){socket, CURL_WAIT_POLLIN, 0}, socket >= 0,
                        WAIT_MILLISECONDS, NULL);
    return true;
}

void upstream_free(struct upstream *self)
{
    if (self->multi)
        curl_multi_remove_handle(self->multi, self->transfer);
    curl_easy_cleanup(self->transfer);
    curl_multi_cleanup(self->multi);
    curl_slist_free_all(self->headers);
    buffer_free(&self->error);
    *self = (struct upstream){0};
}

json_t *upstream_get(int port, const char *key, const char *path)
{
    struct buffer text = {0};
    struct upstream self = {.reply = &text};
    double deadline = clock_now() + GET_SECONDS;
    bool ok = upstream_start(&self, port, key, path, NULL);
    while (ok && !self.ended)
        ok = (clock_now() < deadline || failure("the model's server does not answer")) &&
             upstream_advance(&self, -1);
    const struct buffer *body = self.status == 200 ? &text : &self.error;
    json_t *reply = ok ? json_parse(path, body->data, body->size) : NULL;
    upstream_free(&self);
    buffer_free(&text);
    return reply;
}
