#include "node/requests.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"

/* Far above passing a new member on to machines that are off, or finding a GPU. */
enum { ANSWER_SECONDS = 30, SYNC_SECONDS = 5 };

struct node_inquiry {
    const struct roster *roster;
    const char *key;
    json_t *request, *answer;
    pthread_t thread;
    bool threaded;
};

json_t *request_make(const char *what, json_t *members)
{
    json_t *request = json_pack("{s:i, s:s}", "protocol", NODE_PROTOCOL, "do", what);
    json_object_update_new(request, members);
    return request;
}

/* What another machine says may be printed, and must not steer the terminal. */
static void make_printable(json_t *value)
{
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member)
    {
        char *text = json_is_string(member) ? format_text("%s", json_string_value(member)) : NULL;
        for (char *c = text; c && *c; c++)
            *c = (char)((unsigned char)*c < ' ' || *c == 0x7f ? ' ' : *c);
        if (text)
            json_object_set_new(value, key, json_of_text(text));
        free(text);
    }
}

json_t *request_exchange(struct node_link *link, const json_t *request)
{
    double deadline = clock_now() + (json_text_is(request, "do", "sync") ? SYNC_SECONDS : ANSWER_SECONDS);
    json_t *answer = node_link_send(link, request, deadline)
                         ? node_link_receive(link, LARGEST_NODE_MESSAGE, deadline)
                         : NULL;
    if (answer && !json_is_object(answer)) {
        error_set("its answer makes no sense");
        json_decref(answer);
        return NULL;
    }
    make_printable(answer);
    return answer;
}

bool request_was_granted(const json_t *answer)
{
    return answer && (!json_text(answer, "error") || failure("%s", json_text(answer, "error")));
}

static void *inquire(void *argument)
{
    struct node_inquiry *self = argument;
    struct node_link link;
    struct address reached;
    if (node_dial(&link, self->roster, destination_of(self->roster, self->key), &reached))
        self->answer = request_exchange(&link, self->request);
    if (self->answer)
        json_object_set_new(self->answer, "address", json_of_text(reached.text));
    else
        self->answer = json_pack("{s:o}", "error", json_of_text(error_message()));
    node_link_close(&link);
    return NULL;
}

json_t *request_of_each(const struct roster *roster, const char *const *keys, size_t count, json_t *request)
{
    struct node_inquiry *inquiries = allocate(count, sizeof *inquiries);
    json_t *answers = inquiries ? json_new_object() : NULL;
    for (size_t i = 0; inquiries && i < count; i++) {
        struct node_inquiry *inquiry = &inquiries[i];
        *inquiry = (struct node_inquiry){roster, keys[i], .request = json_deep_copy(request)};
        if (!(inquiry->threaded = system_start_thread(&inquiry->thread, inquire, inquiry)))
            inquire(inquiry);
    }
    for (size_t i = 0; inquiries && i < count; i++) {
        if (inquiries[i].threaded)
            pthread_join(inquiries[i].thread, NULL);
        json_object_set_new(answers, keys[i], inquiries[i].answer);
        json_decref(inquiries[i].request);
    }
    free(inquiries);
    json_decref(request);
    return answers;
}
