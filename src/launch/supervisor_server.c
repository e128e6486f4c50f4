#include "launch/supervisor_server.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"

/* The pause before a host is called again doubles from this, up to the timeout. */
static const double FIRST_PAUSE = 0.1;

enum { ACTS_PER_TIMEOUT = 8, SSH_RENEWAL_TIMEOUTS = 2 };

/* A follower that hears nothing of us gives its memory back after some timeouts. An installed server's waits
 * for as long as this machine may need to start again. */
enum { LEASE_TIMEOUTS = 6, INSTALLED_LEASE_SECONDS = 600, LONGEST_LEASE_PERIOD = 5 };

static int places(const struct supervisor_server *supervisor_server)
{
    return supervisor_server->job->hosts->count;
}

static void recall(struct supervisor_server *supervisor_server)
{
    supervisor_server->recalls++;
    rendezvous_free(&supervisor_server->rendezvous);
    for (int place = 1; place < places(supervisor_server); place++)
        if (supervisor_server->members[place].stage > STAGE_GREETED &&
            !supervisor_server->absences[place].next)
            rank_handle_renew(&supervisor_server->members[place]);
}

static void line_up(struct supervisor_server *supervisor_server, const json_t *wish)
{
    bool chosen[GROUP_MOST_RANKS] = {true};
    for (int place = 1; place < places(supervisor_server); place++)
        chosen[place] = json_is_true(json_array_get(json_member(wish, "start"), place));
    rendezvous_free(&supervisor_server->rendezvous);
    rendezvous_make(&supervisor_server->rendezvous, supervisor_server->job, supervisor_server->members,
                    chosen);
}

void supervisor_server_hear(struct supervisor_server *supervisor_server, const struct buffer *text)
{
    supervisor_server->silence = 0;
    if (text->size == 0) {
        supervisor_server->timeout = 0;
        return;
    }
    json_t *wish = json_parse("its wish", text->data, text->size);
    if (json_member(wish, "timeout")) {
        supervisor_server->timeout = json_number_value(json_member(wish, "timeout"));
        supervisor_server->restarts = json_is_true(json_member(wish, "restarts"));
        for (int place = 1; place < places(supervisor_server); place++)
            supervisor_server->members[place].lasting = supervisor_server->restarts;
    }
    if (json_member(wish, "recall"))
        recall(supervisor_server);
    if (json_member(wish, "start"))
        line_up(supervisor_server, wish);
    if (!wish)
        rank_handle_fail(&supervisor_server->members[0], "%s", error_message());
    json_decref(wish);
}

static void mind_absence(struct supervisor_server *supervisor_server, int place, double now)
{
    struct rank_handle *member = &supervisor_server->members[place];
    double *pause = &supervisor_server->absences[place].pause,
           *next = &supervisor_server->absences[place].next;
    char **reason = &supervisor_server->absences[place].reason;
    /* A new connection is quicker than one whose packets were lost for long. Over ssh it costs the follower.
     */
    double patience = (member->host->paired ? 1 : SSH_RENEWAL_TIMEOUTS) * supervisor_server->timeout;
    if (member->renewing && now >= member->called + patience)
        rank_handle_fail(member, "it does not answer");
    if (member->stage == STAGE_GREETED || (member->stage == STAGE_CALLED && member->alive_time)) {
        free(*reason);
        *reason = NULL;
    } else if (member->stage == STAGE_RUNNING) {
        *pause = 0;
    } else if (member->stage == STAGE_ENDED && member->never_started && !*next) {
        *pause = fmin(fmax(2 * *pause, FIRST_PAUSE), supervisor_server->timeout);
        *next = now + *pause;
        free(*reason);
        *reason = member->refused || !member->advice
                      ? format_text("%s", member->fate + member->cause)
                      : format_text("%s. %s", member->fate + member->cause, member->advice);
    } else if (*next && now >= *next) {
        *next = 0;
        rank_handle_renew(member);
    }
}

static json_t *json_of_place(const struct supervisor_server *supervisor_server, int place)
{
    const struct rank_handle *member = &supervisor_server->members[place];
    const char *reason = supervisor_server->absences[place].reason;
    bool leaving = member->alive_time && clock_now() < member->alive_time + supervisor_server->timeout;
    const char *state = member->host->removed                      ? "removed"
                        : reason                                   ? "absent"
                        : member->stage < STAGE_GREETED && leaving ? "leaving"
                        : member->stage < STAGE_GREETED            ? "called"
                        : member->stage < STAGE_RUNNING            ? "ready"
                        : member->stage < STAGE_ENDED              ? "running"
                        : rank_handle_crashed(member)              ? "crashed"
                                                                   : "ended";
    return json_pack("{s:o, s:s, s:b, s:o*}", "host", json_of_text(member->host->name), "state", state,
                     "paired", member->host->paired, "reason", reason ? json_of_text(reason) : NULL);
}

/* Takes the reference. */
static void tell(struct supervisor_server *supervisor_server, json_t *news)
{
    struct buffer text = {0};
    if (json_object_set_new(news, "recalls", json_integer(supervisor_server->recalls)) == 0 &&
        json_append(&text, news))
        channel_send(&supervisor_server->members[0].channel, ORDER_NEWS, text.data, text.size);
    buffer_free(&text);
    json_decref(news);
}

static void tell_roll(struct supervisor_server *supervisor_server)
{
    json_t *roll = json_new_array(),
           *news = json_pack("{s:o, s:b, s:I}", "roll", roll, "surveying",
                             supervisor_server->rendezvous.survey.stage == SURVEY_RUNNING, "recalls",
                             supervisor_server->recalls);
    for (int place = 0; news && place < places(supervisor_server); place++)
        json_array_append_new(roll, json_of_place(supervisor_server, place));
    if (!json_equal(news, supervisor_server->told))
        tell(supervisor_server, json_incref(news));
    json_decref(supervisor_server->told);
    supervisor_server->told = news;
}

static void grant_leases(struct supervisor_server *supervisor_server, double seconds)
{
    for (int place = 1; place < places(supervisor_server); place++) {
        struct rank_handle *member = &supervisor_server->members[place];
        if (member->framed)
            channel_print(&member->channel, ORDER_LEASE, "%g",
                          seconds && member->installed ? fmax(seconds, INSTALLED_LEASE_SECONDS) : seconds);
    }
    supervisor_server->lease_time = clock_now() + fmin(supervisor_server->timeout, LONGEST_LEASE_PERIOD);
}

void supervisor_server_act(struct supervisor_server *supervisor_server)
{
    double now = clock_now();
    supervisor_server->silence +=
        fmin(now - supervisor_server->last_act, 2 * supervisor_server->timeout / ACTS_PER_TIMEOUT);
    supervisor_server->last_act = now;
    if (supervisor_server->timeout == 0)
        return;
    if (supervisor_server->silence >= supervisor_server->timeout) {
        rank_handle_fail(&supervisor_server->members[0], "it has not answered for %g s",
                         supervisor_server->timeout);
        supervisor_server->timeout = 0;
    }
    if (supervisor_server->timeout == 0 || !supervisor_server->restarts)
        return;
    if (now >= supervisor_server->lease_time)
        grant_leases(supervisor_server, LEASE_TIMEOUTS * supervisor_server->timeout);
    for (int place = 1; place < places(supervisor_server); place++)
        mind_absence(supervisor_server, place, now);
    start_calling(supervisor_server->job, supervisor_server->members);
    if (supervisor_server->rendezvous.count && start_advance(&supervisor_server->rendezvous)) {
        tell(supervisor_server, json_pack("{s:O}", "join_info", supervisor_server->rendezvous.join_info));
        rendezvous_free(&supervisor_server->rendezvous);
    }
    tell_roll(supervisor_server);
}

double supervisor_server_due(const struct supervisor_server *supervisor_server)
{
    double due = supervisor_server->timeout
                     ? supervisor_server->last_act + supervisor_server->timeout / ACTS_PER_TIMEOUT
                     : INFINITY;
    for (int place = 1; supervisor_server->timeout && place < places(supervisor_server); place++)
        due = supervisor_server->absences[place].next ? fmin(due, supervisor_server->absences[place].next)
                                                      : due;
    return due;
}

/* A host that has yet to answer would not hear of it either. */
void supervisor_server_resign(struct supervisor_server *supervisor_server, bool keeps_followers)
{
    struct rank_handle *end = supervisor_server->members + places(supervisor_server);
    supervisor_server->timeout = 0;
    rendezvous_free(&supervisor_server->rendezvous);
    for (struct rank_handle *member = supervisor_server->members + 1; keeps_followers && member < end;
         member++) {
        member->dismissed = true;
        rank_handle_detach(member);
    }
    grant_leases(supervisor_server, 0);
    for (struct rank_handle *member = supervisor_server->members + 1;
         supervisor_server->restarts && member < end; member++) {
        member->lasting = false;
        if (member->stage != STAGE_RUNNING)
            rank_handle_dismiss(member);
        if (member->stage == STAGE_CALLED && !member->host->local)
            process_free(&member->agent);
    }
}

void supervisor_server_free(struct supervisor_server *supervisor_server)
{
    rendezvous_free(&supervisor_server->rendezvous);
    for (size_t place = 0; place < COUNT_OF(supervisor_server->absences); place++)
        free(supervisor_server->absences[place].reason);
    json_decref(supervisor_server->told);
}
