/* Gets a leader a working job again after a fault. docs/reference/reliability.md tells the rules, and why.
 *
 * Every attempt has new ports and a new secret, so nothing of an earlier one can reach it. */
#pragma once

#include "launch/supervisor_client.h"
#include "worker/leader.h"

enum { USUAL_RESTARTS = 5 };

struct recovery_settings {
    size_t restarts;                /* the most in a row for one request; 0 for none at all */
    void (*tell)(const char *news); /* may be NULL */
    int places;         /* how many the launcher has, if the leader was started without the others */
    bool chooses_hosts; /* hosts may be added, and those that only slow the job are left out */
    bool awaits_hosts;  /* the first load waits for hosts that it cannot do without */
};

/* An entry of the job's list of hosts. */
struct place_record {
    bool serves;    /* it is a rank of the latest job */
    bool refused;   /* it was one of the last ranks that could not load the model */
    bool awaited;   /* the latest plan that loaded has it, or there is none yet */
    bool needless;  /* it would only slow the job */
    double seen_at; /* when it last answered, or the job failed */
    double strikes;
    double benched_until; /* it is used before that only if the others cannot do without */
};

struct recovery {
    struct recovery_settings settings;
    struct leader *leader;
    struct supervisor_client *supervisor_client; /* NULL without a launcher of our own */
    struct kv_request kv_request;
    struct plan first_plan;       /* for all places. It has no stages until there is one */
    struct plan latest_plan;      /* that loaded */
    double timeout, load_seconds; /* the second is the longest so far */
    bool has_loaded;
    size_t failed_joins; /* in a row */
    int place_count, suspect;
    struct place_record places[GROUP_MOST_RANKS];

    bool down;           /* there is no job */
    bool short_of_hosts; /* that is why the last run gave up */
    size_t streak;       /* faults without a calm time between them */
    double returned_at;  /* since when a host waits to be taken back, or 0 */
    double up_since, recalled_at, next_attempt, hopeless_at, refused_until;
    char cause[ERROR_CAPACITY], refusal[ERROR_CAPACITY];
    char awaited_hosts[ERROR_CAPACITY]; /* as last told */

    pthread_mutex_t lock; /* guards the next */
    json_t *status;
};

void recovery_open(struct recovery *self, struct leader *leader);
void recovery_close(struct recovery *self); /* takes a zeroed one too */

/* Takes the line to its launcher. If that is -1, every fault is final. */
bool recovery_connect(struct recovery *self, int line, struct recovery_settings settings);

static inline bool recovery_possible(const struct recovery *self)
{
    return self->supervisor_client && self->settings.restarts &&
           (self->place_count > 1 || self->settings.chooses_hosts);
}

/* Whether the plan makes do without a host that it would use. */
bool recovery_is_degraded(const struct recovery *self);

/* Has the leader plan and load, whatever faults come between. */
bool recovery_load(struct recovery *self, const struct kv_request *kv_request);

/* Whether there was a fault, which becomes the error, or a host to take back: once the leader is `idle`, or
 * it has waited too long for that. */
bool recovery_due(struct recovery *self, bool idle);

/* Replaces the job. If it has `failed`, the thread's error says how. It gives up when
 * too many attempts fail, or the hosts have been too few for a while, and may be called again. */
bool recovery_run(struct recovery *self, bool failed, const atomic_bool *interrupted);

/* For any thread: `missing`, a list of each `host` that is no rank with its `reason`, and while there is no
 * job, the `reason` for that. Release it with json_decref. */
json_t *recovery_status(struct recovery *self);
