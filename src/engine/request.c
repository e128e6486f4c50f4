#include "engine/request.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "base/system.h"

/* Events take more memory than the response that is made of them, so a caller is woken to take so many. */
enum { UNTAKEN_BYTES = 64 << 10 };

void request_init(struct yoke_request *request)
{
    *request = (struct yoke_request){
        .callers_token = TOKEN_UNWANTED, .wakeup = {-1, -1}, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void request_destroy(struct yoke_request *request)
{
    params_free(&request->params);
    deallocate(request->prompt_tokens);
    descriptor_close(&request->wakeup[0]);
    descriptor_close(&request->wakeup[1]);
    pthread_mutex_destroy(&request->lock);
    buffer_free(&request->posted);
    buffer_free(&request->taken);
}

/* The pipe never holds more than one byte, so neither end can block. */
static void wake_caller(struct yoke_request *request)
{
    if (!request->woken && !request->listener)
        request->woken = write(request->wakeup[1], "", 1) == 1;
}

/* In a buffer, an event is followed by its logprobs, values, text and its name. The last two have a NUL each.
 */
static size_t stored_size(const yoke_event *event)
{
    size_t tail = event->logprob_count * sizeof *event->logprobs +
                  event->value_count * sizeof *event->values + event->text_size + strlen(event->name) + 2;
    return sizeof *event + round_up(tail, sizeof(size_t));
}

static void point_to_tail(yoke_event *stored)
{
    stored->logprobs = (const yoke_logprob *)(stored + 1);
    stored->values = (const float *)(stored->logprobs + stored->logprob_count);
    stored->text = (const char *)(stored->values + stored->value_count);
    stored->name = stored->text + stored->text_size + 1;
}

static bool store_event(struct buffer *events, const yoke_event *event)
{
    yoke_event *stored = buffer_extend(events, stored_size(event));
    if (!stored)
        return false;
    memset(stored, 0, stored_size(event));
    *stored = *event;
    point_to_tail(stored);
    if (event->logprob_count)
        memcpy(stored + 1, event->logprobs, event->logprob_count * sizeof *event->logprobs);
    if (event->value_count)
        memcpy((float *)stored->values, event->values, event->value_count * sizeof *event->values);
    memcpy((char *)stored->text, event->text, event->text_size);
    memcpy((char *)stored->name, event->name, strlen(event->name) + 1);
    return true;
}

bool request_post(struct yoke_request *request, const yoke_event *event)
{
    yoke_event whole = *event;
    whole.text = event->text ? event->text : "";
    whole.name = event->name ? event->name : "";
    if (request->listener)
        return request->listener(request->context, &whole);
    bool urgent = event->kind == YOKE_EVENT_FINISH || event->kind == YOKE_EVENT_LOGITS ||
                  (request->params.streams && event->kind != YOKE_EVENT_TOKEN);
    pthread_mutex_lock(&request->lock);
    bool ok = store_event(&request->posted, &whole);
    if (ok && (urgent || request->posted.size > UNTAKEN_BYTES))
        wake_caller(request);
    pthread_mutex_unlock(&request->lock);
    return ok;
}

void request_fail(struct yoke_request *request, yoke_code code, const char *message)
{
    pthread_mutex_lock(&request->lock);
    if (request->code == YOKE_OK) {
        request->code = code;
        snprintf(request->message, sizeof request->message, "%s", message);
    }
    request->over = true;
    wake_caller(request);
    pthread_mutex_unlock(&request->lock);
}

void request_fail_with_error(struct yoke_request *request)
{
    memory_tracker_explain(request->memory);
    request_fail(request, yoke_error_code(), error_message());
}

/* Returns the request's code at that moment. */
static yoke_code take_posted(struct yoke_request *request)
{
    struct memory_tracker *before = memory_tracker_enter(request->memory);
    buffer_free(&request->taken);
    memory_tracker_enter(before);
    request->taken_offset = 0;
    pthread_mutex_lock(&request->lock);
    request->taken = request->posted;
    request->posted = (struct buffer){0};
    if (request->woken)
        request->woken = read(request->wakeup[0], &(char){0}, 1) != 1;
    yoke_code code = request->code;
    pthread_mutex_unlock(&request->lock);
    return code;
}

static const yoke_event *next_taken(struct yoke_request *request)
{
    yoke_event *event = (yoke_event *)(request->taken.data + request->taken_offset);
    point_to_tail(event);
    request->taken_offset += stored_size(event);
    request->finished_choices += event->kind == YOKE_EVENT_FINISH;
    return event;
}

static const yoke_event *give(struct yoke_request *request, yoke_event_kind kind, yoke_code code)
{
    const char *text = code == YOKE_OK ? "" : request->message;
    request->last_event =
        (yoke_event){kind, .text = text, .text_size = strlen(text), .name = "", .code = code};
    return &request->last_event;
}

const yoke_event *yoke_poll(yoke_request *request, double seconds)
{
    double deadline = clock_now() + seconds;
    while (request->taken_offset == request->taken.size) {
        if (request->finished_choices == params_choices(&request->params))
            return give(request, YOKE_EVENT_DONE, YOKE_OK);
        if (request->last_event.code != YOKE_OK)
            return &request->last_event;
        yoke_code code = take_posted(request);
        if (request->taken.size)
            break;
        if (code != YOKE_OK)
            return give(request, YOKE_EVENT_ERROR, code);
        if (!(clock_now() < deadline))
            return give(request, YOKE_EVENT_NONE, YOKE_OK);
        descriptors_wait(&(struct pollfd){.fd = request->wakeup[0], .events = POLLIN}, 1, deadline);
    }
    return next_taken(request);
}

const yoke_request_info *yoke_request_describe(const yoke_request *request)
{
    return &request->info;
}

size_t yoke_request_progress(const yoke_request *request)
{
    return request->progress;
}
