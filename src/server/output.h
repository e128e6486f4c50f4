/* The body of a response, as far as it has yet to be sent: text with placeholders for lists of logprobs. */
#pragma once

#include "server/logprobs.h"

/* A zeroed output is empty. */
struct output {
    struct buffer text;
    size_t text_read;
    char secret[40]; /* which starts a placeholder, and which no client or model has seen */
    struct pending_list {
        const struct logprobs *logprobs;
        enum logprobs_list list;
        size_t next, end;
    } * lists; /* one for each placeholder */
    size_t list_count, list_capacity;
    struct pending_list expanding;
    struct buffer expanded;
    size_t expanded_read;
};

/* Stands for a list of the tokens from `first` up to `end`, in JSON that is then appended to the text. That
 * must not happen while some of the text is read and some is not. The logprobs must outlive the output. */
json_t *output_placeholder(struct output *output, const struct logprobs *logprobs, enum logprobs_list list,
                           size_t first, size_t end);

/* Takes the next bytes, and returns their count. After the last, or a failure of the text, that is 0. */
size_t output_read(struct output *output, char *bytes, size_t capacity);

void output_free(struct output *output);
