#include "launch/supervisor_server.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"

/* The pause before a host is called again doubles from this, up to the timeout. */
static const double FIRST_PAUSE = 0.1;

enum { ACTS_PER_TIMEOUT = 8, RENEWAL_TIMEOUTS = 2 };

static int places(const struct deputy *deputy)
{
    return deputy->job->hosts->count;
}

static void recall(struct deputy *deputy)
{
    deputy->recalls++;
    lineup_free(&deputy->lineup);
    for (int place = 1; place < places(deputy); place++)
        if (deputy->members[place].stage > STAGE_GREETED && !deputy->absences[place].next)
            member_renew(&deputy->members[place]);
}

static bool line_up(struct deputy *deputy, const json_t *wish)
{
    bool chosen[GROUP_MOST_RANKS] = {true};
    for (int place = 1; place < places(deputy); place++)
        chosen[place] = json_is_true(json_array_get(json_member(wish, "start"), place));
    const json_t *texts = json_member(wish, "addresses");
    struct buffer *addresses = &deputy->members[0].addresses;
    buffer_truncate(addresses, 0);
    for (size_t i = 0; i == 0 || i < json_array_size(texts); i++) {
        const char *text = json_string_value(json_array_get(texts, i));
        struct address address;
        if (!address_parse(&address, text ? text : "") ||
            !buffer_print(addresses, "%s\"%s\"", i ? ", " : "", address.text))
            return false;
    }
    lineup_free(&deputy->lineup);
    return lineup_make(&deputy->lineup, deputy->job, deputy->members, chosen);
}

void deputy_hear(struct deputy *deputy, const struct buffer *text)
{
    deputy->silence = 0;
    if (text->size == 0) {
        deputy->timeout = 0;
        return;
    }
    json_t *wish = json_parse("its wish", text->data, text->size);
    if (json_member(wish, "timeout")) {
        deputy->timeout = json_number_value(json_member(wish, "timeout"));
        deputy->restarts = json_is_true(json_member(wish, "restarts"));
        for (int place = 1; place < places(deputy); place++)
            deputy->members[place].lasting = deputy->restarts;
    }
    if (json_member(wish, "recall"))
        recall(deputy);
    if (!wish || (json_member(wish, "start") && !line_up(deputy, wish)))
        member_fail(&deputy->members[0], "%s", error_message());
    json_decref(wish);
}

static void mind_absence(struct deputy *deputy, int place, double now)
{
    struct rank_handle *member = &deputy->members[place];
    double *pause = &deputy->absences[place].pause, *next = &deputy->absences[place].next;
    char **reason = &deputy->absences[place].reason;
    /* A new connection is quicker than one whose packets were lost for long. */
    if (member->renewing && now >= member->called + RENEWAL_TIMEOUTS * deputy->timeout)
        member_fail(member, "it does not answer");
    if (member->stage == STAGE_GREETED) {
        free(*reason);
        *reason = NULL;
    } else if (member->stage == STAGE_RUNNING) {
        *pause = 0;
    } else if (member->stage == STAGE_ENDED && member->never_started && !*next) {
        *pause = fmin(fmax(2 * *pause, FIRST_PAUSE), deputy->timeout);
        *next = now + *pause;
        free(*reason);
        *reason = format_text("%s", member->fate + member->cause);
    } else if (*next && now >= *next) {
        *next = 0;
        member_renew(member);
    }
}

static json_t *json_of_place(const struct deputy *deputy, int place)
{
    const struct rank_handle *member = &deputy->members[place];
    const char *reason = deputy->absences[place].reason;
    const char *state = reason                          ? "absent"
                        : member->stage < STAGE_GREETED ? "called"
                        : member->stage < STAGE_RUNNING ? "ready"
                        : member->stage < STAGE_ENDED   ? "running"
                        : member_crashed(member)        ? "crashed"
                                                        : "ended";
    return json_pack("{s:o, s:s, s:o*}", "host", json_of_text(member->host->name), "state", state, "reason",
                     reason ? json_of_text(reason) : NULL);
}

/* Takes the reference. */
static void tell(struct deputy *deputy, json_t *news)
{
    struct buffer text = {0};
    if (json_object_set_new(news, "recalls", json_integer(deputy->recalls)) == 0 && json_append(&text, news))
        channel_send(&deputy->members[0].channel, ORDER_NEWS, text.data, text.size);
    buffer_free(&text);
    json_decref(news);
}

static void tell_roll(struct deputy *deputy)
{
    json_t *roll = json_new_array(),
           *news = json_pack("{s:o, s:I}", "roll", roll, "recalls", deputy->recalls);
    for (int place = 0; news && place < places(deputy); place++)
        json_array_append_new(roll, json_of_place(deputy, place));
    if (!json_equal(news, deputy->told))
        tell(deputy, json_incref(news));
    json_decref(deputy->told);
    deputy->told = news;
}

void deputy_act(struct deputy *deputy)
{
    double now = clock_now();
    deputy->silence += fmin(now - deputy->last_act, 2 * deputy->timeout / ACTS_PER_TIMEOUT);
    deputy->last_act = now;
    if (deputy->timeout == 0)
        return;
    if (deputy->silence >= deputy->timeout) {
        member_fail(&deputy->members[0], "it has not answered for %g s", deputy->timeout);
        deputy->timeout = 0;
    }
    if (deputy->timeout == 0 || !deputy->restarts)
        return;
    for (int place = 1; place < places(deputy); place++)
        mind_absence(deputy, place, now);
    start_calling(deputy->job, deputy->members);
    if (deputy->lineup.count && start_advance(&deputy->lineup)) {
        tell(deputy, json_pack("{s:O}", "invitation", deputy->lineup.invitation));
        lineup_free(&deputy->lineup);
    }
    tell_roll(deputy);
}

double deputy_due(const struct deputy *deputy)
{
    double due = deputy->timeout ? deputy->last_act + deputy->timeout / ACTS_PER_TIMEOUT : INFINITY;
    for (int place = 1; deputy->timeout && place < places(deputy); place++)
        due = deputy->absences[place].next ? fmin(due, deputy->absences[place].next) : due;
    return due;
}

/* A host that has yet to answer would not hear of it either. */
void deputy_resign(struct deputy *deputy)
{
    deputy->timeout = 0;
    for (struct rank_handle *member = deputy->members + 1;
         deputy->restarts && member < deputy->members + places(deputy); member++) {
        member->lasting = false;
        if (member->stage != STAGE_RUNNING)
            member_dismiss(member);
        if (member->stage == STAGE_CALLED && !member->host->local)
            process_free(&member->agent);
    }
}

void deputy_free(struct deputy *deputy)
{
    lineup_free(&deputy->lineup);
    for (size_t place = 0; place < COUNT_OF(deputy->absences); place++)
        free(deputy->absences[place].reason);
    json_decref(deputy->told);
}
