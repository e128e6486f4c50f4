#include "server/output.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/memory_tracker.h"

json_t *output_placeholder(struct output *output, const struct logprobs *logprobs, enum logprobs_list list,
                           size_t first, size_t end)
{
    if (first == end)
        return json_new_array();
    if (!reserve(&output->lists, &output->list_capacity, output->list_count + 1, sizeof *output->lists)) {
        output->text.failed = true;
        return json_new_array();
    }
    if (!*output->secret) {
        unsigned char random[16];
        randombytes_buf(random, sizeof random);
        sodium_bin2hex(output->secret, sizeof output->secret, random, sizeof random);
    }
    output->lists[output->list_count] = (struct pending_list){logprobs, list, first, end};
    return json_sprintf("%s%zu", output->secret, output->list_count++);
}

/* Readies the next item of the list that is being expanded. */
static void expand(struct output *output, bool opens)
{
    struct pending_list *list = &output->expanding;
    struct memory_tracker *tracker = memory_tracker_enter(NULL); /* a response must not end for one item */
    buffer_truncate(&output->expanded, output->expanded_read = 0);
    buffer_append_text(&output->expanded, opens ? "[" : ",");
    logprobs_write(list->logprobs, list->list, list->next++, &output->expanded);
    if (list->next == list->end)
        buffer_append_text(&output->expanded, "]");
    output->text.failed |= output->expanded.failed;
    memory_tracker_enter(tracker);
}

static size_t take(const struct buffer *text, size_t *read, size_t end, char *bytes, size_t capacity)
{
    size_t size = smaller(end - *read, capacity);
    memcpy(bytes, text->data + *read, size);
    *read += size;
    return size;
}

/* Takes text up to the next placeholder, or else starts to expand that. */
static size_t take_text(struct output *output, char *bytes, size_t capacity)
{
    const char *start = output->text.data + output->text_read;
    size_t length = strlen(output->secret), left = output->text.size - output->text_read;
    const char *secret = output->list_count
                             ? memmem(start, smaller(left, capacity + length + 1), output->secret, length)
                             : NULL;
    if (secret != start + 1)
        return take(&output->text, &output->text_read,
                    output->text_read + (secret ? (size_t)(secret - 1 - start) : left), bytes, capacity);
    char *quote;
    output->expanding = output->lists[strtoull(secret + length, &quote, 10)];
    output->text_read = (size_t)(quote + 1 - output->text.data);
    expand(output, true);
    return 0;
}

size_t output_read(struct output *output, char *bytes, size_t capacity)
{
    size_t size = 0;
    while (size < capacity && !output->text.failed) {
        if (output->expanded_read < output->expanded.size)
            size += take(&output->expanded, &output->expanded_read, output->expanded.size, bytes + size,
                         capacity - size);
        else if (output->expanding.next < output->expanding.end)
            expand(output, false);
        else if (output->text_read < output->text.size)
            size += take_text(output, bytes + size, capacity - size);
        else
            break;
    }
    if (size == 0) {
        buffer_truncate(&output->text, 0);
        output->text_read = output->list_count = 0;
    }
    return size;
}

void output_free(struct output *output)
{
    buffer_free(&output->text);
    buffer_free(&output->expanded);
    deallocate(output->lists);
    *output = (struct output){0};
}
