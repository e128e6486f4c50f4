#include "doctor/probe_pool.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "doctor/probe_agent.h"
#include "launch/start.h"

/* An examiner that waits in vain for another gives up after this share of the time, so as not to look silent
 * itself. */
static const double EXAMINER_SHARE = 0.8;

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

bool panel_has(const struct probe_pool *panel, int host)
{
    return !panel->signal && panel->members[host].stage != STAGE_ENDED;
}

const struct rank_handle *panel_member(const struct probe_pool *panel, int host)
{
    return &panel->members[host];
}

void panel_expel(struct probe_pool *panel, int host)
{
    member_fail(&panel->members[host], "%s", error_message());
}

static void take_answer(struct probe_pool *panel, int host)
{
    struct probe_slot *seat = &panel->seats[host];
    const char *end = seat->said.size ? memchr(seat->said.data, '\n', seat->said.size) : NULL;
    if (!end) {
        if (seat->said.size > LONGEST_JSON_LINE)
            member_fail(&panel->members[host], "its answer is longer than %d bytes", LONGEST_JSON_LINE);
        return;
    }
    if (seat->asked && !(seat->answer = json_parse("its answer", seat->said.data, end - seat->said.data)))
        panel_expel(panel, host);
    seat->asked = false;
    buffer_truncate(&seat->said, 0);
}

/* What an examiner printed before it died says more than its exit status. */
static void explain_end(struct rank_handle *member, const struct buffer *complaint)
{
    if (!member->ran || member->cause || !complaint->size)
        return;
    member->stage = STAGE_RUNNING;
    member_fail(member, "its yoke ended, saying: %.*s", (int)strcspn(complaint->data, "\n"), complaint->data);
}

static void take_turn(struct probe_pool *panel, double deadline)
{
    struct pollfd watches[1 + GROUP_MOST_RANKS * MEMBER_WATCHES] = {{.fd = panel->signals, .events = POLLIN}};
    for (int host = 0; host < panel->count; host++)
        member_watch(&panel->members[host], watches + 1 + host * MEMBER_WATCHES);
    stream_wait(watches, 1 + panel->count * MEMBER_WATCHES, deadline);
    for (int number; (number = signals_next());)
        panel->signal = number;
    for (int host = 0; host < panel->count; host++) {
        struct rank_handle *member = &panel->members[host];
        struct probe_slot *seat = &panel->seats[host];
        member_exchange(member);
        for (const struct frame *output; (output = member_next_output(member));) {
            bool answer = output->kind == REPORT_STDOUT;
            if (answer ? member->stage == STAGE_RUNNING : seat->complaint.size < COMPLAINT_KEPT)
                buffer_append(answer ? &seat->said : &seat->complaint, output->body.data, output->body.size);
        }
        take_answer(panel, host);
        explain_end(member, &seat->complaint);
    }
}

/* A request waits here until its host's examiner has started. Returns whether the answer is still to come. */
static bool pursue(struct probe_pool *panel, int host, bool late)
{
    struct probe_slot *seat = &panel->seats[host];
    struct rank_handle *member = &panel->members[host];
    if (member->stage == STAGE_RUNNING && seat->request.size) {
        channel_send(&member->channel, ORDER_INPUT, seat->request.data, seat->request.size);
        buffer_truncate(&seat->request, 0);
    }
    if (late && seat->asked)
        member_fail(member, "it did not answer within %g s", panel->seconds);
    return seat->asked && panel_has(panel, host);
}

void panel_await(struct probe_pool *panel)
{
    double deadline = clock_now() + panel->seconds;
    for (bool waiting = !panel->signal; waiting;) {
        start_apart(&panel->job, panel->members);
        bool late = clock_now() >= deadline;
        waiting = false;
        for (int host = 0; host < panel->count; host++)
            waiting = pursue(panel, host, late) || waiting;
        if (waiting)
            take_turn(panel, deadline);
    }
}

void panel_ask(struct probe_pool *panel, int host, json_t *request)
{
    struct probe_slot *seat = &panel->seats[host];
    json_decref(seat->answer);
    seat->answer = NULL;
    json_object_set_new(request, "seconds", json_real(panel->seconds * EXAMINER_SHARE));
    seat->asked = panel_has(panel, host);
    if (seat->asked && !(json_append(&seat->request, request) && buffer_append_text(&seat->request, "\n")))
        panel_expel(panel, host);
    json_decref(request);
}

json_t *panel_answer(const struct probe_pool *panel, int host)
{
    json_t *answer = panel->seats[host].answer;
    const char *error = answer ? json_text(answer, "error") : "it has left";
    if (error)
        error_set("%s", error);
    return error ? NULL : answer;
}

struct probe_pool *panel_open(const struct hosts *hosts, double seconds)
{
    static char *const words[] = {"doctor", EXAMINER_FLAG, NULL};
    struct probe_pool *panel = allocate(1, sizeof *panel);
    if (!panel || (panel->signals = signals_catch()) < 0) {
        free(panel);
        return NULL;
    }
    panel->job = (struct job){.hosts = hosts, .words = words, .inner = true};
    panel->count = hosts->count;
    panel->seconds = seconds;
    for (int host = 0; host < hosts->count; host++)
        panel->members[host] =
            (struct rank_handle){.rank = host, .host = &hosts->items[host], .agent = NO_PROCESS};
    return panel;
}

/* The agent of a host that has left may be frozen, or out of reach. */
static bool any_to_wait_for(const struct probe_pool *panel)
{
    for (int host = 0; host < panel->count; host++)
        if (panel->members[host].dismissed && panel->members[host].agent.id)
            return true;
    return false;
}

int panel_close(struct probe_pool *panel)
{
    if (!panel)
        return 0;
    for (int host = 0; host < panel->count; host++)
        member_dismiss(&panel->members[host]);
    for (double deadline = clock_now() + FAREWELL_SECONDS; any_to_wait_for(panel) && clock_now() < deadline;)
        take_turn(panel, deadline);
    for (int host = 0; host < panel->count; host++) {
        member_free(&panel->members[host]);
        buffer_free(&panel->seats[host].request);
        buffer_free(&panel->seats[host].said);
        buffer_free(&panel->seats[host].complaint);
        json_decref(panel->seats[host].answer);
    }
    signals_release();
    int signal = panel->signal;
    free(panel);
    return signal;
}
