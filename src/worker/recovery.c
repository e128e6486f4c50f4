#include "worker/recovery.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/system.h"
#include "comm/stream.h"

/* In seconds: for a host's agent to answer, for the heartbeat to find the cause of a failure, and between
 * looks at the roll. */
static const double ANSWER_SECONDS = 2, VERDICT_SECONDS = 0.3, NAP_SECONDS = 0.005;

/* In timeouts: the longest pause between attempts, the longest time on the bench, how long a host that is
 * back waits for requests to end, and how long a refusal stands. */
enum { LONGEST_PAUSE = 3, LONGEST_BENCH = 64, LONGEST_DRAIN = 3, REFUSAL_STANDS = 6 };

/* In timeouts: how long a host is awaited at the start, or if a node will bring it back. */
enum { HOST_PATIENCE = 3 };

/* A host with more strikes than the first goes to the bench, and each timeout of service takes one off. A
 * failure to join costs every request a long wait, so it counts as several. */
enum { STRIKES_ALLOWED = 2, STRIKES_FOR_JOINING = 4 };

PRINTF_LIKE(2) static void tell(const struct recovery *self, const char *format, ...)
{
    char news[2 * ERROR_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(news, sizeof news, format, arguments);
    va_end(arguments);
    if (self->settings.tell)
        self->settings.tell(news);
}

static struct heartbeat *heartbeat_of(const struct recovery *self)
{
    return self->leader->worker.settings->heartbeat;
}

void recovery_open(struct recovery *self, struct leader *leader)
{
    *self = (struct recovery){.leader = leader,
                              .timeout = group_job_env(leader->group)->timeout,
                              .place_count = yoke_group_size(leader->group),
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int place = 0; place < self->place_count; place++)
        self->places[place].serves = self->places[place].awaited = true;
}

bool recovery_connect(struct recovery *self, int line, struct recovery_settings settings)
{
    self->settings = settings;
    for (; self->place_count < settings.places && self->place_count < GROUP_MOST_RANKS; self->place_count++)
        self->places[self->place_count].awaited = true;
    struct watchdog *watchdog = heartbeat_watchdog(heartbeat_of(self));
    if (line >= 0 && !(self->supervisor_client = supervisor_client_open(
                           line, self->timeout, settings.restarts > 0, &watchdog->stuck)))
        return false;
    watchdog->finishes_loading = recovery_possible(self);
    return true;
}

void recovery_close(struct recovery *self)
{
    if (!self->leader)
        return;
    supervisor_client_close(self->supervisor_client);
    json_decref(self->status);
    pthread_mutex_destroy(&self->lock);
}

static bool is_in_state(const json_t *roll, int place, const char *state)
{
    return json_text_is(json_array_get(roll, place), "state", state);
}

/* The launcher may have more places than before. */
static json_t *take_roll(struct recovery *self)
{
    json_t *roll = supervisor_client_roll(self->supervisor_client);
    self->place_count = (int)smaller(larger(self->place_count, json_array_size(roll)), GROUP_MOST_RANKS);
    return roll;
}

static const char *reason_for_absence(const struct recovery *self, const json_t *roll, int place)
{
    const char *reason = json_text(json_array_get(roll, place), "reason");
    return reason                                ? reason
           : is_in_state(roll, place, "leaving") ? "it is finishing its work"
           : !is_in_state(roll, place, "ready")  ? "it does not answer"
           : self->places[place].needless        ? "it would only slow the job"
           : clock_now() < self->places[place].benched_until
               ? "it failed too often, and will be tried again later"
               : "it is about to be taken back";
}

static json_t *list_missing(const struct recovery *self, const json_t *roll)
{
    json_t *missing = json_new_array();
    for (int place = 1; place < (int)smaller(self->place_count, json_array_size(roll)); place++)
        if (!is_in_state(roll, place, "removed") &&
            (self->down ? !is_in_state(roll, place, "ready") : !self->places[place].serves))
            json_array_append_new(missing, json_pack("{s:O, s:s}", "host",
                                                     json_member(json_array_get(roll, place), "host"),
                                                     "reason", reason_for_absence(self, roll, place)));
    return missing;
}

static void post_status(struct recovery *self, const json_t *roll)
{
    json_t *status = json_pack("{s:o, s:o*}", "missing", list_missing(self, roll), "reason",
                               self->down ? json_of_text(self->cause) : NULL);
    pthread_mutex_lock(&self->lock);
    json_decref(self->status);
    self->status = status;
    pthread_mutex_unlock(&self->lock);
}

json_t *recovery_status(struct recovery *self)
{
    pthread_mutex_lock(&self->lock);
    json_t *status = self->status ? json_deep_copy(self->status) : json_pack("{s:[]}", "missing");
    pthread_mutex_unlock(&self->lock);
    return status;
}

bool recovery_is_degraded(const struct recovery *self)
{
    for (int place = 1; place < self->place_count; place++)
        if (!self->places[place].serves && !self->places[place].needless)
            return true;
    return false;
}

static int place_of(const struct recovery *self, int rank)
{
    int place = 0;
    while (rank > 0)
        rank -= self->places[++place].serves;
    return place;
}

static void strike(struct recovery *self, int place, double count)
{
    struct place_record *record = &self->places[place];
    record->strikes += count;
    if (record->strikes > STRIKES_ALLOWED)
        record->benched_until =
            clock_now() + self->timeout * fmin(exp2(record->strikes - STRIKES_ALLOWED - 1), LONGEST_BENCH);
}

static void recall(struct recovery *self)
{
    supervisor_client_recall(self->supervisor_client);
    self->recalled_at = clock_now();
    for (struct place_record *record = self->places; record < self->places + self->place_count; record++)
        record->seen_at = record->serves ? self->recalled_at : record->seen_at;
    json_t *roll;
    while (!(roll = supervisor_client_roll(self->supervisor_client)) &&
           clock_now() < self->recalled_at + ANSWER_SECONDS)
        descriptors_wait(NULL, 0, clock_now() + NAP_SECONDS);
    json_decref(roll);
    leader_leave_job(self->leader);
}

/* The first pause is none, and the ninth a timeout. */
static void fall_back(struct recovery *self)
{
    error_copy(self->cause);
    tell(self, "%s; starting the ranks again", self->cause);
    double pause = self->streak ? fmin(exp2((double)self->streak - 8), LONGEST_PAUSE) : 0;
    self->streak++;
    self->next_attempt = clock_now() + pause * self->timeout;
    post_status(self, NULL);
    recall(self);
}

static void go_down(struct recovery *self)
{
    double served = (clock_now() - self->up_since) / self->timeout;
    self->streak = served < 1 ? self->streak : 0;
    for (struct place_record *record = self->places; record < self->places + self->place_count; record++) {
        record->strikes -= record->serves ? fmin(served, record->strikes) : 0;
        record->seen_at = clock_now();
    }
    self->hopeless_at = clock_now() + self->timeout;
    self->returned_at = 0;
    self->failed_joins = 0;
    *self->awaited_hosts = '\0';
    self->down = true;
}

/* If the heartbeat finds a fault within `seconds`, makes that the error, and notes whose it is. */
static bool find_fault(struct recovery *self, double seconds)
{
    int culprit;
    if (heartbeat_check(heartbeat_of(self), seconds, &culprit))
        return false;
    if (culprit) {
        self->suspect = place_of(self, culprit);
        strike(self, self->suspect, 1);
    }
    return true;
}

/* Unless a rank crashed, nothing says who could not be reached. So if it happens again, the hosts are left
 * out in turn, starting with the one that was last at fault. */
static void blame_for_joining(struct recovery *self)
{
    json_t *roll = supervisor_client_roll(self->supervisor_client);
    bool explained = self->failed_joins++ == 0;
    for (int place = 1; place < self->place_count; place++) {
        if (self->places[place].serves &&
            (is_in_state(roll, place, "crashed") || is_in_state(roll, place, "absent"))) {
            strike(self, place, 1);
            explained = true;
        }
    }
    json_decref(roll);
    for (int turn = 0; !explained && turn < self->place_count; turn++) {
        int place = self->suspect++ % self->place_count;
        if ((explained = place > 0 && self->places[place].serves))
            strike(self, place, STRIKES_FOR_JOINING);
    }
}

static bool has_loaded_on_these(const struct recovery *self)
{
    for (int place = 1; place < self->place_count; place++)
        if (self->places[place].serves != self->places[place].awaited)
            return false;
    return self->has_loaded;
}

/* With fewer ranks the kind of split stays, so that a pipeline's replies do. */
static bool plan(struct recovery *self)
{
    struct leader *leader = self->leader;
    const struct plan *first = &self->first_plan;
    struct plan_options plan_options = leader->plan_options;
    size_t ranks = yoke_group_size(leader->group);
    bool whole = ranks == (size_t)self->place_count;
    plan_options.may_leave_out = self->settings.chooses_hosts && recovery_possible(self);
    if (!whole) {
        plan_options.shares = NULL;
        plan_options.stages = 0;
        plan_options.keeps_model = true;
        plan_options.split = first->tp_size == 1  ? "pipeline"
                             : first->stages == 1 ? "tensor"
                             : first->stages      ? NULL
                                                  : plan_options.split;
    }
    const struct plan *given = has_loaded_on_these(self)                          ? &self->latest_plan
                               : whole && first->stages * first->tp_size == ranks ? first
                                                                                  : NULL;
    if (!leader_plan(leader, &self->kv_request, &plan_options, given))
        return false;
    if (whole && !leader->worker.needless_rank)
        self->first_plan = leader->worker.plan;
    return true;
}

enum load_outcome { LOAD_DONE, LOAD_FAILED, LOAD_NEEDS_OTHERS };

static enum load_outcome load(struct recovery *self)
{
    struct leader *leader = self->leader;
    double start = clock_now();
    if (!plan(self))
        return LOAD_FAILED;
    if (leader->worker.needless_rank) {
        int rank = (int)leader->worker.needless_rank;
        self->places[place_of(self, rank)].needless = true;
        tell(self, "leaving out %s, which would only slow the job", group_host(leader->group, rank));
        return LOAD_NEEDS_OTHERS;
    }
    if (!leader_load(leader, &self->kv_request))
        return LOAD_FAILED;
    self->load_seconds = fmin(fmax(self->load_seconds, clock_now() - start), LONGEST_BENCH * self->timeout);
    self->latest_plan = leader->worker.plan;
    self->has_loaded = true;
    for (struct place_record *record = self->places; record < self->places + self->place_count; record++) {
        record->awaited = record->serves;
        record->needless &= !record->serves;
    }
    return LOAD_DONE;
}

static bool was_refused(const struct recovery *self, const bool *chosen)
{
    for (int place = 1; place < self->place_count; place++)
        if (chosen[place] != self->places[place].refused)
            return false;
    return clock_now() < self->refused_until;
}

enum host_candidate { PROSPECT_PENDING, PROSPECT_REFUSED, PROSPECT_GOOD };

/* A plan without a host makes all others read other weights, and again when it is back. So it is worth
 * waiting for as long as loading takes. */
static double patience_for(const struct recovery *self, const json_t *roll, int place)
{
    const struct place_record *record = &self->places[place];
    if (!record->awaited || record->needless || is_in_state(roll, place, "removed"))
        return 0;
    if (!self->has_loaded || json_is_true(json_member(json_array_get(roll, place), "paired")))
        return fmax(self->load_seconds, HOST_PATIENCE * self->timeout);
    return self->load_seconds;
}

static enum host_candidate choose(struct recovery *self, const json_t *roll, bool *chosen)
{
    double now = clock_now();
    bool ready[GROUP_MOST_RANKS] = {true}, pending = false;
    chosen[0] = true;
    for (int place = 1; place < self->place_count; place++) {
        struct place_record *record = &self->places[place];
        bool leaving = is_in_state(roll, place, "leaving");
        ready[place] = is_in_state(roll, place, "ready");
        chosen[place] = ready[place] && now >= record->benched_until && !record->needless;
        if (chosen[place] || leaving)
            record->seen_at = now;
        double until = record->seen_at + patience_for(self, roll, place);
        pending |= !chosen[place] && now < until && record->benched_until < until;
        pending |=
            record->serves && (leaving || (is_in_state(roll, place, "called") &&
                                           now < self->recalled_at + fmin(ANSWER_SECONDS, self->timeout)));
    }
    if (pending || !roll || now < self->next_attempt)
        return PROSPECT_PENDING;
    if (was_refused(self, chosen))
        memcpy(chosen, ready, sizeof ready);
    return was_refused(self, chosen) ? PROSPECT_REFUSED : PROSPECT_GOOD;
}

/* The ranks were well, and yet the model did not load. If it did without some of them, those are left out. */
static void note_refusal(struct recovery *self, const bool *newcomers)
{
    error_copy(self->refusal);
    tell(self, "%s", self->refusal);
    self->refused_until = clock_now() + REFUSAL_STANDS * self->timeout;
    for (int place = 1; place < self->place_count; place++) {
        self->places[place].refused = self->places[place].serves;
        if (newcomers[place])
            strike(self, place, STRIKES_FOR_JOINING);
    }
    recall(self);
}

static enum load_outcome attempt(struct recovery *self, const bool *chosen)
{
    bool newcomers[GROUP_MOST_RANKS] = {0};
    for (int place = 1; place < self->place_count; place++) {
        newcomers[place] = chosen[place] && !self->places[place].serves;
        self->places[place].serves = chosen[place];
    }
    if (!leader_rejoin(self->leader,
                       supervisor_client_start(self->supervisor_client, chosen, self->place_count))) {
        blame_for_joining(self);
        fall_back(self);
        return LOAD_FAILED;
    }
    self->failed_joins = 0;
    enum load_outcome outcome = load(self);
    if (outcome == LOAD_NEEDS_OTHERS)
        recall(self);
    else if (outcome == LOAD_FAILED && find_fault(self, 0))
        fall_back(self);
    else if (outcome == LOAD_FAILED)
        note_refusal(self, newcomers);
    return outcome;
}

/* Most hosts answer at once, and are not worth a line. */
static void tell_awaited(struct recovery *self, const json_t *roll)
{
    if (!roll || clock_now() < self->recalled_at + fmin(ANSWER_SECONDS, self->timeout / 2))
        return;
    struct buffer names = {0}, text = {0};
    json_t *missing = list_missing(self, roll);
    for (size_t i = 0; i < json_array_size(missing); i++) {
        const json_t *entry = json_array_get(missing, i);
        buffer_print(&names, "%s,", json_text(entry, "host"));
        buffer_print(&text, "%s%s (%s)", i ? ", " : "", json_text(entry, "host"), json_text(entry, "reason"));
    }
    if (names.size && text.size &&
        strncmp(names.data, self->awaited_hosts, sizeof self->awaited_hosts - 1) != 0) {
        snprintf(self->awaited_hosts, sizeof self->awaited_hosts, "%s", names.data);
        tell(self, "waiting for %s", text.data);
    }
    post_status(self, roll);
    json_decref(missing);
    buffer_free(&names);
    buffer_free(&text);
}

static bool explain_outage(struct recovery *self, const json_t *roll)
{
    struct buffer text = {0};
    json_t *missing = list_missing(self, roll);
    for (size_t i = 0; i < json_array_size(missing); i++)
        buffer_print(&text, "the host %s is missing (%s); ", json_text(json_array_get(missing, i), "host"),
                     json_text(json_array_get(missing, i), "reason"));
    error_set("%s%s%s", text.size ? text.data : "", text.size ? "with the rest, " : "", self->refusal);
    error_copy(self->cause);
    self->short_of_hosts = json_array_size(missing) > 0;
    post_status(self, roll);
    json_decref(missing);
    buffer_free(&text);
    return failure("%s", self->cause);
}

static bool keep_trying(struct recovery *self, const atomic_bool *interrupted)
{
    self->short_of_hosts = false;
    for (size_t attempts = 0; self->down;) {
        json_t *roll = take_roll(self);
        bool chosen[GROUP_MOST_RANKS] = {0};
        enum host_candidate prospect = choose(self, roll, chosen);
        bool hopeless = prospect == PROSPECT_REFUSED && clock_now() >= self->hopeless_at;
        bool unheard = !roll && clock_now() >= self->recalled_at + self->timeout + ANSWER_SECONDS;
        if (prospect != PROSPECT_GOOD)
            tell_awaited(self, roll);
        if (hopeless)
            explain_outage(self, roll);
        json_decref(roll);
        if (hopeless)
            return false;
        if (*interrupted || unheard || attempts > self->settings.restarts)
            return failure("%s", self->cause);
        if (prospect != PROSPECT_GOOD) {
            descriptors_wait(NULL, 0, clock_now() + NAP_SECONDS);
            continue;
        }
        enum load_outcome outcome = attempt(self, chosen);
        attempts += outcome == LOAD_FAILED;
        self->down = outcome != LOAD_DONE;
    }
    self->up_since = clock_now();
    self->refused_until = 0;
    json_t *roll = supervisor_client_roll(self->supervisor_client);
    post_status(self, roll);
    json_decref(roll);
    tell(self, "running on %d of %d ranks", yoke_group_size(self->leader->group), self->place_count);
    return true;
}

bool recovery_run(struct recovery *self, bool failed, const atomic_bool *interrupted)
{
    if (self->down)
        return recovery_possible(self) ? keep_trying(self, interrupted) : failure("%s", self->cause);
    go_down(self);
    failed |= find_fault(self, failed ? VERDICT_SECONDS : 0);
    if (!recovery_possible(self)) {
        error_copy(self->cause);
        return false;
    }
    if (failed) {
        fall_back(self);
    } else {
        snprintf(self->cause, sizeof self->cause, "%s",
                 self->has_loaded ? "the hosts are changing" : "the hosts are being called");
        post_status(self, NULL);
        recall(self);
    }
    return keep_trying(self, interrupted);
}

bool recovery_load(struct recovery *self, const struct kv_request *kv_request)
{
    static const atomic_bool never;
    int culprit;
    self->kv_request = *kv_request;
    bool alone = yoke_group_size(self->leader->group) < self->place_count;
    enum load_outcome outcome = alone ? LOAD_NEEDS_OTHERS : load(self);
    self->up_since = clock_now();
    if (outcome == LOAD_DONE || (outcome == LOAD_FAILED && heartbeat_check(heartbeat_of(self), 0, &culprit)))
        return outcome == LOAD_DONE;
    bool ok;
    while (!(ok = recovery_run(self, outcome == LOAD_FAILED, &never)) && self->short_of_hosts &&
           self->settings.awaits_hosts)
        descriptors_wait(NULL, 0, clock_now() + VERDICT_SECONDS);
    return ok;
}

bool recovery_due(struct recovery *self, bool idle)
{
    int culprit;
    if (self->down || !heartbeat_check(heartbeat_of(self), 0, &culprit))
        return true;
    if (!recovery_possible(self))
        return false;
    json_t *roll = take_roll(self);
    bool returned = false, removed = false;
    for (int place = 1; place < self->place_count; place++) {
        const struct place_record *record = &self->places[place];
        returned |= is_in_state(roll, place, "ready") && !record->serves && !record->needless &&
                    clock_now() >= record->benched_until;
        removed |= is_in_state(roll, place, "removed") && record->serves;
    }
    post_status(self, roll);
    json_decref(roll);
    self->returned_at = !returned ? 0 : self->returned_at ? self->returned_at : clock_now();
    return removed ||
           (returned && (idle || clock_now() >= self->returned_at + LONGEST_DRAIN * self->timeout));
}
