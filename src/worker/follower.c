#include "worker/follower.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "fetch/fetch.h"
#include "graph/validate.h"
#include "worker/capability_probe.h"
#include "worker/kv_access.h"
#include "worker/protocol.h"

static const double POLL_SECONDS = 0.1;

struct follower {
    yoke_group *group;
    const struct stage_settings *settings;
    struct worker stage;
    struct buffer in, out;
    struct seq_chunk *runs;
    int source, next; /* the ranks that messages come from, and go on to; the second is 0 in the last stage */
};

static bool take_layers(struct follower *self, const json_t *order, const struct capacity *least)
{
    struct worker *stage = &self->stage;
    return survey_check_stamp(order) &&
           stage_join(stage, self->settings, self->group, json_member(order, "model")) &&
           plan_from_json(&stage->plan, json_member(order, "plan"), stage->model,
                          yoke_group_size(self->group)) &&
           stage_assign(stage, least);
}

static bool load(struct follower *self, const struct capacity *capacity)
{
    return (self->runs = allocate(capacity->rows, sizeof *self->runs)) && stage_load(&self->stage, capacity);
}

static bool answer(struct follower *self, bool ok)
{
    json_t *body = ok ? room_to_json(&self->stage.room) : NULL;
    json_object_set_new(body, "has_files", json_boolean(stage_has_files(&self->stage)));
    json_object_set_new(body, "stamp", stage_stamp(&self->stage));
    return send_answer(self->group, body);
}

/* The leader hears of a failure within the rounds, and then stops the job. */
static void take_supplies(struct follower *self, const json_t *order)
{
    struct haul hauls[GROUP_MOST_RANKS];
    stage_fetch(&self->stage, json_is_true(json_member(order, "pulling")), hauls);
}

static void join_pipeline(struct follower *self)
{
    int rank = yoke_group_rank(self->group), width = (int)self->stage.plan.width;
    self->source = rank < width ? 0 : rank - width;
    self->next = rank + width < yoke_group_size(self->group) ? rank + width : 0;
}

static bool start(struct follower *self)
{
    join_pipeline(self);
    return stage_start(&self->stage);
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
    const struct worker *stage = &self->stage;
    bool ok = true;
    if (kind == MESSAGE_SURVEY && !stage->model)
        ok = survey_follow(self->group, self->settings, order);
    else if (kind == MESSAGE_ASSIGN && !stage->model)
        ok = answer(self, take_layers(self, order, &capacity));
    else if (kind == MESSAGE_SUPPLY && stage->portion.parts[PART_LAYERS].output && !self->settings->random)
        take_supplies(self, order);
    else if (kind == MESSAGE_LOAD && stage->portion.parts[PART_LAYERS].output && !self->runs)
        ok = answer(self, load(self, &capacity));
    else if (kind == MESSAGE_START && stage->loaded)
        ok = start(self);
    else if (kind == MESSAGE_REPORT && stage->loaded)
        ok = pass_on(self) && send_json(self->group, 0, MESSAGE_REPORT, stage_report(stage, &capacity));
    else if (kind == MESSAGE_OPEN_CACHE && stage->loaded)
        ok = open_cache(self);
    else if (kind == MESSAGE_CLOSE_CACHE && stage->loaded)
        join_pipeline(self);
    else
        ok = failure("rank %d sent a message out of turn", self->source);
    json_decref(order);
    return ok;
}

static bool send_out(struct follower *self, int rank)
{
    return group_send(self->group, rank, self->out.data, self->out.size);
}

bool follower_submit(const struct worker *stage, enum part_kind kind, const struct buffer *message,
                     struct seq_chunk *runs, struct step *step, bool downloads)
{
    const float *input;
    return read_step(message, &stage->capacity, stage_input_width(stage, kind), runs, step, &input) &&
           part_check_step(&stage->portion.parts[kind], step) &&
           runner_submit(stage->runners[kind], &(struct submission){step, input, .downloads = downloads});
}

static bool compute_layers(struct follower *self)
{
    struct worker *stage = &self->stage;
    size_t width = stage_output_width(stage, PART_LAYERS);
    bool answers = !self->next && yoke_group_rank(self->group) % stage->plan.width == 0;
    struct step step;
    if (!follower_submit(stage, PART_LAYERS, &self->in, self->runs, &step, self->next || answers))
        return false;
    if (!self->next && !answers)
        return true;
    const float *states = runner_output(stage->runners[PART_LAYERS]);
    if (!states)
        return false;
    return answers ? write_result(&self->out, &step, states, width) && send_out(self, 0)
                   : write_step(&self->out, MESSAGE_STEP, &step, states, width) && send_out(self, self->next);
}

static bool compute_head(struct follower *self, enum part_kind kind)
{
    size_t width = stage_input_width(&self->stage, kind);
    size_t count = smaller(larger(message_words(&self->in) / larger(width, 1), 1), HEAD_ROWS);
    const float *states = read_words(&self->in, message_kind(&self->in), count * width);
    return states && stage_submit_head(&self->stage, kind, states, NULL, count, false);
}

static bool compute_head_of_rows(struct follower *self)
{
    size_t count = smaller(larger(message_words(&self->in), 1), HEAD_ROWS);
    const uint32_t *rows = read_words(&self->in, MESSAGE_HEAD_ROWS, count);
    for (size_t i = 0; rows && i < count; i++)
        if (rows[i] >= self->stage.capacity.rows)
            return failure("rank 0 asked for the logits of a row that no step has");
    return rows && stage_submit_head(&self->stage, PART_HEAD, NULL, rows, count, false);
}

static bool handle(struct follower *self, enum message_kind kind)
{
    struct runner *const *runners = self->stage.runners;
    if (kind == MESSAGE_STEP && runners[PART_LAYERS])
        return compute_layers(self);
    if (kind == MESSAGE_HEAD && runners[PART_HEAD])
        return compute_head(self, PART_HEAD);
    if (kind == MESSAGE_HEAD_ROWS && runners[PART_HEAD] && self->stage.plan.stages == 1)
        return compute_head_of_rows(self);
    if (kind == MESSAGE_GUESS_STEP && runners[PART_GUESS_LAYERS])
        return follower_submit(&self->stage, PART_GUESS_LAYERS, &self->in, self->runs, &(struct step){0},
                               false);
    if (kind == MESSAGE_GUESS_HEAD && runners[PART_GUESS_HEAD])
        return compute_head(self, PART_GUESS_HEAD);
    if ((kind == MESSAGE_READ_CACHE || kind == MESSAGE_WRITE_CACHE) && runners[PART_LAYERS])
        return kv_access_answer(&self->stage, &self->in, &self->out) && send_out(self, 0);
    return obey(self, kind);
}

/* The leader may idle for as long as a person thinks. The pulse ends the wait after a fault, and so does a
 * failure of the work that the device has yet to do. */
static bool await_message(struct follower *self)
{
    for (bool busy = false; !self->stage.loaded || device_poll(self->stage.device, &busy);) {
        if (group_receive(self->group, self->source, &self->in, busy ? POLL_SECONDS : INFINITY))
            return true;
        if (!busy || group_lost(self->group, self->source))
            break;
    }
    return false;
}

bool follow(yoke_group *group, const struct stage_settings *settings)
{
    struct follower self = {.group = group, .settings = settings};
    bool ok = true;
    while (ok && (ok = await_message(&self))) {
        enum message_kind kind = message_kind(&self.in);
        if (kind == MESSAGE_STOP)
            break;
        vigil_advance(pulse_vigil(settings->pulse));
        ok = handle(&self, kind);
    }
    if (ok)
        pass_on(&self); /* the next may have had the leader's, and left */
    else
        ok = pulse_complain(settings->pulse);
    pulse_stop(settings->pulse);
    free(self.runs);
    buffer_free(&self.in);
    buffer_free(&self.out);
    stage_close(&self.stage);
    return ok;
}
