/* A chat request, checked and turned into a template's variables as transformers does. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "base/json.h"

struct chat_request {
    json_t *variables;       /* shares parts with the request, and never changes them */
    const json_t *continued; /* the string that the prompt must end with, or NULL */
    const char *field;       /* the member of the last message that holds it */
};

/* `tokens` are the special tokens by name. Call chat_request_free even if this fails. */
bool chat_request_read(struct chat_request *request, const json_t *body, const json_t *tokens);

/* Cuts a rendered `prompt` off where the continued message ends, if there is one. */
bool chat_request_finish(const struct chat_request *request, struct buffer *prompt);

/* Refuses all but an array of one or more objects that hold no media. */
bool chat_messages_check(const json_t *messages);

void chat_request_free(struct chat_request *request);
