#include "worker/follower.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "fetch/fetch.h"
#include "graph/validate.h"
#include "worker/capability_probe.h"
#include "worker/kv_access.h"
#include "worker/model_setup.h"
#include "worker/pipeline.h"
#include "worker/protocol.h"
#include "worker/report.h"

static const double POLL_SECONDS = 0.1;

struct follower {
    yoke_group *group;
    const struct worker_settings *settings;
    struct worker worker;
    struct buffer in, out;
    json_t *assignment;       /* the model and the shard that the worker has */
    bool assigned;            /* in this job */
    struct seq_chunk *chunks; /* NULL until it has loaded in this job */
    int source, next; /* the ranks that messages come from, and go on to; the second is 0 in the last stage */
};

static void forget_shard(struct follower *self)
{
    worker_close(&self->worker);
    json_decref(self->assignment);
    self->assignment = NULL;
}

/* Timing needs the device's memory, and is a sign of a new plan. */
static bool probe(struct follower *self, const json_t *order)
{
    if (json_number_value(json_member(order, "seconds")) > 0)
        forget_shard(self);
    return capability_probe_follow(self->group, self->settings, self->worker.device, order);
}

static bool take_layers(struct follower *self, const json_t *order, const struct capacity *least)
{
    struct worker *worker = &self->worker;
    if (!protocol_check_stamp(order))
        return false;
    json_t *assignment = with_capacity(
        json_pack("{s:O?, s:O?, s:i}", "model", json_member(json_member(order, "model"), "identity"), "plan",
                  json_member(order, "plan"), "rank", yoke_group_rank(self->group)),
        least);
    if (worker->loaded && assignment && json_equal(assignment, self->assignment)) {
        json_decref(assignment);
        worker_rejoin(worker, self->group);
        return true;
    }
    forget_shard(self);
    self->assignment = assignment;
    return worker_join(worker, self->settings, self->group, json_member(order, "model")) &&
           plan_from_json(&worker->plan, json_member(order, "plan"), worker->model,
                          yoke_group_size(self->group)) &&
           worker_assign(worker, least);
}

static bool load(struct follower *self, const struct capacity *capacity)
{
    return (self->chunks = allocate(capacity->rows, sizeof *self->chunks)) &&
           worker_load(&self->worker, capacity);
}

static bool answer(struct follower *self, bool ok)
{
    json_t *body = ok ? kv_memory_to_json(&self->worker.kv_memory) : NULL;
    json_object_set_new(body, "has_files", json_boolean(worker_has_files(&self->worker)));
    json_object_set_new(body, "stamp", worker_stamp(&self->worker));
    json_object_set_new(body, "kv_epoch", json_integer((json_int_t)self->worker.kv_epoch));
    return send_answer(self->group, body);
}

/* The leader hears of a failure within the rounds, and then stops the job. */
static void take_fetches(struct follower *self, const json_t *order)
{
    struct fetch_stats fetches[GROUP_MOST_RANKS];
    worker_fetch(&self->worker, json_is_true(json_member(order, "pulling")), fetches);
}

static void join_pipeline(struct follower *self)
{
    int rank = yoke_group_rank(self->group), width = (int)self->worker.plan.tp_size;
    self->source = rank < width ? 0 : rank - width;
    self->next = rank + width < yoke_group_size(self->group) ? rank + width : 0;
}

static bool start(struct follower *self, const json_t *order)
{
    self->worker.kv_epoch = json_integer_value(json_member(order, "kv_epoch"));
    join_pipeline(self);
    return worker_start(&self->worker);
}

static bool pass_on(struct follower *self)
{
    return !self->next || group_send(self->group, self->next, self->in.data, self->in.size);
}

static bool open_cache(struct follower *self)
{
    self->source = 0;
    return pass_on(self);
}

static bool obey(struct follower *self, enum message_kind kind)
{
    json_t *order = message_json(&self->in);
    if (!order)
        return false;
    struct capacity capacity = capacity_in(order);
    const struct worker *worker = &self->worker;
    bool ok = true, loaded = self->chunks && worker->loaded;
    if (kind == MESSAGE_PROBE && !self->assigned)
        ok = probe(self, order);
    else if (kind == MESSAGE_ASSIGN && !self->assigned)
        ok = answer(self, self->assigned = take_layers(self, order, &capacity));
    else if (kind == MESSAGE_FETCH && self->assigned && !self->settings->random)
        take_fetches(self, order);
    else if (kind == MESSAGE_LOAD && self->assigned && !self->chunks)
        ok = answer(self, load(self, &capacity));
    else if (kind == MESSAGE_START && loaded)
        ok = start(self, order);
    else if (kind == MESSAGE_REPORT && loaded)
        ok = pass_on(self) && send_json(self->group, 0, MESSAGE_REPORT, worker_report(worker, &capacity));
    else if (kind == MESSAGE_OPEN_CACHE && loaded)
        ok = open_cache(self);
    else if (kind == MESSAGE_CLOSE_CACHE && loaded)
        join_pipeline(self);
    else
        ok = failure("rank %d sent an unexpected message", self->source);
    json_decref(order);
    return ok;
}

static bool send_out(struct follower *self, int rank)
{
    return group_send(self->group, rank, self->out.data, self->out.size);
}

bool follower_submit(const struct worker *worker, enum part_kind kind, const struct buffer *message,
                     struct seq_chunk *chunks, struct step *step, bool downloads)
{
    const float *input;
    return read_step(message, &worker->capacity, worker_input_width(worker, kind), chunks, step, &input) &&
           subgraph_check_step(&worker->rank_shard.parts[kind], step) &&
           runner_submit(worker->runners[kind], &(struct submission){step, input, .downloads = downloads});
}

static bool compute_layers(struct follower *self)
{
    struct worker *worker = &self->worker;
    bool answers = !self->next && yoke_group_rank(self->group) % worker->plan.tp_size == 0;
    struct step step;
    if (!follower_submit(worker, PART_LAYERS, &self->in, self->chunks, &step, self->next || answers))
        return false;
    if (answers)
        return pipeline_send_result(worker, &step, &self->out);
    return !self->next || pipeline_send_step(worker, self->next, &step, &self->out);
}

static bool compute_head(struct follower *self, enum part_kind kind)
{
    size_t width = worker_input_width(&self->worker, kind);
    size_t count = smaller(larger(message_words(&self->in) / larger(width, 1), 1), HEAD_ROWS);
    const float *states = read_words(&self->in, message_kind(&self->in), count * width);
    return states && worker_submit_head(&self->worker, kind, states, NULL, count, false);
}

static bool compute_head_of_rows(struct follower *self)
{
    size_t count = smaller(larger(message_words(&self->in), 1), HEAD_ROWS);
    const uint32_t *rows = read_words(&self->in, MESSAGE_HEAD_ROWS, count);
    for (size_t i = 0; rows && i < count; i++)
        if (rows[i] >= self->worker.capacity.rows)
            return failure("rank 0 asked for the logits of a row that no step has");
    return rows && worker_submit_head(&self->worker, PART_HEAD, NULL, rows, count, false);
}

static bool handle(struct follower *self, enum message_kind kind)
{
    struct runner *const *runners = self->worker.runners;
    if (!self->chunks)
        return obey(self, kind);
    if (kind == MESSAGE_STEP && runners[PART_LAYERS])
        return compute_layers(self);
    if (kind == MESSAGE_HEAD && runners[PART_HEAD])
        return compute_head(self, PART_HEAD);
    if (kind == MESSAGE_HEAD_ROWS && runners[PART_HEAD] && self->worker.plan.stages == 1)
        return compute_head_of_rows(self);
    if (kind == MESSAGE_DRAFT_STEP && runners[PART_DRAFT_LAYERS])
        return follower_submit(&self->worker, PART_DRAFT_LAYERS, &self->in, self->chunks, &(struct step){0},
                               false);
    if (kind == MESSAGE_DRAFT_HEAD && runners[PART_DRAFT_HEAD])
        return compute_head(self, PART_DRAFT_HEAD);
    if ((kind == MESSAGE_READ_CACHE || kind == MESSAGE_WRITE_CACHE) && runners[PART_LAYERS])
        return kv_access_answer(&self->worker, &self->in, &self->out) && send_out(self, 0);
    return obey(self, kind);
}

/* The leader may idle for as long as a person thinks. The heartbeat ends the wait after a fault, and so does
 * a failure of the work that the device has yet to do. */
static bool await_message(struct follower *self)
{
    for (bool busy = false; !self->worker.loaded || device_poll(self->worker.device, &busy);) {
        if (group_receive(self->group, self->source, &self->in, busy ? POLL_SECONDS : INFINITY))
            return true;
        if (!busy || group_lost(self->group, self->source))
            break;
    }
    return false;
}

/* It stays `sound` unless the fault is its own, which a new process is likelier to cure. */
static bool serve_job(struct follower *self, bool *sound)
{
    struct heartbeat *heartbeat = self->settings->heartbeat;
    bool ok = true;
    while (ok && (ok = await_message(self))) {
        enum message_kind kind = message_kind(&self->in);
        if (kind == MESSAGE_STOP)
            break;
        watchdog_advance(heartbeat_watchdog(heartbeat));
        ok = handle(self, kind);
    }
    *sound = ok || group_lost_any(self->group);
    if (ok) {
        pass_on(self); /* the next may have had the leader's, and left */
    } else {
        ok = heartbeat_complain(heartbeat);
        group_abandon(self->group, "the job has ended");
    }
    heartbeat_stop(heartbeat);
    return ok;
}

/* Keeps the thread's error, which is the last word if no job follows. */
static bool take_next_job(struct follower *self, struct standby *standby)
{
    struct saved_error saved = error_save();
    worker_leave_job(&self->worker);
    yoke_group_leave(self->group);
    if (!self->worker.loaded)
        forget_shard(self);
    free(self->chunks);
    self->chunks = NULL;
    self->assigned = false;
    self->source = self->next = 0;
    self->group = standby_await_job(standby);
    error_restore(&saved);
    return self->group && heartbeat_start(self->settings->heartbeat, self->group);
}

bool follow(yoke_group **job, const struct worker_settings *settings, struct standby *standby)
{
    struct follower self = {.group = *job, .settings = settings};
    bool ok, sound;
    do
        ok = serve_job(&self, &sound);
    while (standby && sound && take_next_job(&self, standby));
    free(self.chunks);
    buffer_free(&self.in);
    buffer_free(&self.out);
    forget_shard(&self);
    *job = self.group;
    return ok;
}
