#include "doctor/probe_pool.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "doctor/probe_agent.h"
#include "launch/start.h"

/* A probe agent that waits in vain for another gives up after this share of the time, so as not to look
 * silent itself. */
static const double PROBE_AGENT_SHARE = 0.8;

enum { FAREWELL_SECONDS = 5, COMPLAINT_KEPT = 500 };

struct probe_pool {
    struct job job;
    int count, signals, signal;
    double seconds;
    struct rank_handle members[GROUP_MOST_RANKS];
    struct probe_slot {
        struct buffer said, complaint; /* stdout and stderr */
        struct buffer request;
        bool asked;
        json_t *answer;
    } seats[GROUP_MOST_RANKS];
};

bool probe_pool_has(const struct probe_pool *probe_pool, int host)
{
    return !probe_pool->signal && probe_pool->members[host].stage != STAGE_ENDED;
}

const struct rank_handle *probe_pool_member(const struct probe_pool *probe_pool, int host)
{
    return &probe_pool->members[host];
}

void probe_pool_expel(struct probe_pool *probe_pool, int host)
{
    rank_handle_fail(&probe_pool->members[host], "%s", error_message());
}

static void take_answer(struct probe_pool *probe_pool, int host)
{
    struct probe_slot *seat = &probe_pool->seats[host];
    const char *end = seat->said.size ? memchr(seat->said.data, '\n', seat->said.size) : NULL;
    if (!end) {
        if (seat->said.size > LONGEST_JSON_LINE)
            rank_handle_fail(&probe_pool->members[host], "its answer is longer than %d bytes",
                             LONGEST_JSON_LINE);
        return;
    }
    if (seat->asked && !(seat->answer = json_parse("its answer", seat->said.data, end - seat->said.data)))
        probe_pool_expel(probe_pool, host);
    seat->asked = false;
    buffer_truncate(&seat->said, 0);
}

/* What a probe agent printed before it died says more than its exit status. */
static void explain_end(struct rank_handle *member, const struct buffer *complaint)
{
    if (!member->ran || member->cause || !complaint->size)
        return;
    member->stage = STAGE_RUNNING;
    rank_handle_fail(member, "its yoke ended, saying: %.*s", (int)strcspn(complaint->data, "\n"),
                     complaint->data);
}

static void take_turn(struct probe_pool *probe_pool, double deadline)
{
    struct pollfd watches[1 + GROUP_MOST_RANKS * MEMBER_WATCHES] = {
        {.fd = probe_pool->signals, .events = POLLIN}};
    for (int host = 0; host < probe_pool->count; host++)
        rank_handle_watch(&probe_pool->members[host], watches + 1 + host * MEMBER_WATCHES);
    descriptors_wait(watches, 1 + probe_pool->count * MEMBER_WATCHES, deadline);
    for (int number; (number = signals_next());)
        probe_pool->signal = number;
    for (int host = 0; host < probe_pool->count; host++) {
        struct rank_handle *member = &probe_pool->members[host];
        struct probe_slot *seat = &probe_pool->seats[host];
        rank_handle_exchange(member);
        for (const struct frame *output; (output = rank_handle_next_output(member));) {
            bool answer = output->kind == REPORT_STDOUT;
            if (answer ? member->stage == STAGE_RUNNING : seat->complaint.size < COMPLAINT_KEPT)
                buffer_append(answer ? &seat->said : &seat->complaint, output->body.data, output->body.size);
        }
        take_answer(probe_pool, host);
        explain_end(member, &seat->complaint);
    }
}

/* A request waits here until its host's probe agent has started. Returns whether the answer is still to come.
 */
static bool pursue(struct probe_pool *probe_pool, int host, bool late)
{
    struct probe_slot *seat = &probe_pool->seats[host];
    struct rank_handle *member = &probe_pool->members[host];
    if (member->stage == STAGE_RUNNING && seat->request.size) {
        channel_send(&member->channel, ORDER_INPUT, seat->request.data, seat->request.size);
        buffer_truncate(&seat->request, 0);
    }
    if (late && seat->asked)
        rank_handle_fail(member, "it did not answer within %g s", probe_pool->seconds);
    return seat->asked && probe_pool_has(probe_pool, host);
}

void probe_pool_await(struct probe_pool *probe_pool)
{
    double deadline = clock_now() + probe_pool->seconds;
    for (bool waiting = !probe_pool->signal; waiting;) {
        start_apart(&probe_pool->job, probe_pool->members);
        bool late = clock_now() >= deadline;
        waiting = false;
        for (int host = 0; host < probe_pool->count; host++)
            waiting = pursue(probe_pool, host, late) || waiting;
        if (waiting)
            take_turn(probe_pool, deadline);
    }
}

void probe_pool_ask(struct probe_pool *probe_pool, int host, json_t *request)
{
    struct probe_slot *seat = &probe_pool->seats[host];
    json_decref(seat->answer);
    seat->answer = NULL;
    json_object_set_new(request, "seconds", json_real(probe_pool->seconds * PROBE_AGENT_SHARE));
    seat->asked = probe_pool_has(probe_pool, host);
    if (seat->asked && !(json_append(&seat->request, request) && buffer_append_text(&seat->request, "\n")))
        probe_pool_expel(probe_pool, host);
    json_decref(request);
}

json_t *probe_pool_answer(const struct probe_pool *probe_pool, int host)
{
    json_t *answer = probe_pool->seats[host].answer;
    const char *error = answer ? json_text(answer, "error") : "it has left";
    if (error)
        error_set("%s", error);
    return error ? NULL : answer;
}

struct probe_pool *probe_pool_open(struct hosts *hosts, double seconds)
{
    static char *const words[] = {"doctor", PROBE_AGENT_FLAG, NULL};
    struct probe_pool *probe_pool = allocate(1, sizeof *probe_pool);
    if (!probe_pool || (probe_pool->signals = signals_catch()) < 0) {
        free(probe_pool);
        return NULL;
    }
    probe_pool->job = (struct job){.hosts = hosts, .words = words, .inner = true};
    probe_pool->count = hosts->count;
    probe_pool->seconds = seconds;
    for (int host = 0; host < hosts->count; host++)
        probe_pool->members[host] =
            (struct rank_handle){.rank = host, .host = &hosts->items[host], .agent = NO_PROCESS};
    return probe_pool;
}

/* The agent of a host that has left may be frozen, or out of reach. */
static bool any_to_wait_for(const struct probe_pool *probe_pool)
{
    for (int host = 0; host < probe_pool->count; host++)
        if (probe_pool->members[host].dismissed && probe_pool->members[host].agent.id)
            return true;
    return false;
}

int probe_pool_close(struct probe_pool *probe_pool)
{
    if (!probe_pool)
        return 0;
    for (int host = 0; host < probe_pool->count; host++)
        rank_handle_dismiss(&probe_pool->members[host]);
    for (double deadline = clock_now() + FAREWELL_SECONDS;
         any_to_wait_for(probe_pool) && clock_now() < deadline;)
        take_turn(probe_pool, deadline);
    for (int host = 0; host < probe_pool->count; host++) {
        rank_handle_free(&probe_pool->members[host]);
        buffer_free(&probe_pool->seats[host].request);
        buffer_free(&probe_pool->seats[host].said);
        buffer_free(&probe_pool->seats[host].complaint);
        json_decref(probe_pool->seats[host].answer);
    }
    signals_release();
    int signal = probe_pool->signal;
    free(probe_pool);
    return signal;
}
