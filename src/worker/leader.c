#include "worker/leader.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/system.h"
#include "worker/capability_probe.h"
#include "worker/plan_history.h"
#include "worker/speculator.h"

/* For a follower to open the model, in which the pulse sees no progress. Far above reading all headers. */
static const double OPEN_SECONDS = 1800;

static int last_rank(const struct leader *leader)
{
    return yoke_group_size(leader->group) - 1;
}

bool leader_open(struct leader *leader, yoke_group *group, const struct stage_settings *settings)
{
    *leader = (struct leader){.group = group, .wishes = settings->wishes, .stamps = json_new_array()};
    return stage_open(&leader->stage, settings, group) && guesser_open(&leader->stage) &&
           (leader->own = group_alone());
}

static bool is_same_plan(const struct plan *a, const struct plan *b)
{
    json_t *first = plan_to_json(a), *second = plan_to_json(b);
    bool same = json_equal(first, second);
    json_decref(first);
    json_decref(second);
    return same;
}

static bool trace_cost(const yoke_array *input, const yoke_array *output, struct cost *cost)
{
    struct subgraph part = {0};
    bool ok = !output || part_trace(&part, input, output);
    *cost = parts_cost(&part, 1);
    part_free(&part);
    return ok;
}

static bool note_costs(struct leader *leader)
{
    const struct model *model = leader->stage.model;
    if (!trace_cost(NULL, model->logits, &leader->cost) ||
        !trace_cost(model->guesser.input, model->guesser.states, &leader->guesser_cost))
        return false;
    struct cost both = leader->cost;
    cost_add(&both, &leader->guesser_cost);
    leader->keeping = (struct cache_spec){both.sees_all, both.recurrent, both.window};
    return true;
}

bool leader_plan(struct leader *leader, const struct kv_request *demand, const struct wishes *wishes,
                 const struct plan *given)
{
    struct worker *stage = &leader->stage;
    if (given && stage->loaded && is_same_plan(given, &stage->plan))
        return true;
    if (leader->planned && !stage_unload(stage))
        return false;
    leader->planned = true;
    struct wishes settled = *wishes;
    settled.batched = stage->settings->serving;
    settled.load.sequences = demand->elastic ? 1 : demand->sequences;
    if (given)
        stage->plan = *given;
    return (given || survey_plan(stage, &settled)) && note_costs(leader);
}

void leader_part(struct leader *leader)
{
    pulse_stop(leader->stage.settings->pulse);
    if (leader->group != leader->own)
        group_abandon(leader->group, "the job was given up");
    stage_part(&leader->stage);
    if (leader->group != leader->own)
        yoke_group_leave(leader->group);
    leader->group = leader->own;
    leader->started = false;
}

bool leader_rejoin(struct leader *leader, yoke_group *group)
{
    if (!group)
        return false;
    leader->group = leader->stage.job = group;
    return pulse_start(leader->stage.settings->pulse, group);
}

/* Once the job has started, the ranks up to this one hear from the leader. */
static int last_listener(const struct leader *leader)
{
    return leader->started ? (int)smaller(leader->stage.plan.width, last_rank(leader)) : last_rank(leader);
}

static bool take_answer(struct leader *leader, int rank)
{
    json_t *answer = read_answer(leader->group, rank, &leader->message);
    if (!answer)
        return false;
    leader->rooms[rank] = room_in(answer);
    leader->lacking |= json_is_false(json_member(answer, "has_files"));
    if (!leader->stage.stamps)
        json_array_append(leader->stamps, json_member(answer, "stamp"));
    json_decref(answer);
    return true;
}

/* Followers that may be waiting for headers are all heard out, so that they can then be stopped in peace. */
static bool await_followers(struct leader *leader, bool opening)
{
    double deadline = opening ? clock_now() + OPEN_SECONDS : INFINITY;
    char first[ERROR_CAPACITY] = "";
    for (int rank = 1; rank <= last_rank(leader) && (opening || !*first); rank++)
        if ((!stage_await_answer(&leader->stage, rank, &leader->message, deadline) ||
             !take_answer(leader, rank)) &&
            !*first)
            error_copy(first);
    return !*first || failure("%s", first);
}

/* Takes the reference to the order. */
static bool tell_followers(struct leader *leader, enum message_kind kind, json_t *order)
{
    bool ok = true;
    for (int rank = 1; ok && rank <= last_rank(leader); rank++)
        ok = send_json(leader->group, rank, kind, json_incref(order));
    json_decref(order);
    return ok;
}

static bool assign_followers(struct leader *leader, const struct capacity *least)
{
    if (last_rank(leader) == 0)
        return true;
    json_t *model = stage_introduce(&leader->stage);
    json_t *order = json_pack("{s:o, s:o}", "plan", plan_to_json(&leader->stage.plan), "model", model);
    return model && tell_followers(leader, MESSAGE_ASSIGN, survey_stamp(with_capacity(order, least))) &&
           await_followers(leader, true);
}

static bool supply_ranks(struct leader *leader)
{
    struct worker *stage = &leader->stage;
    const struct stage_settings *settings = stage->settings;
    struct store *store = stage->model->checkpoint.store;
    uint64_t lacked;
    if (!stage_complete_files(stage, &lacked))
        return false;
    bool sliced = leader->lacking || !stage_has_files(stage);
    if (sliced || stage->plan_timed || leader->wishes.replan)
        plan_history_add(stage, sliced);
    if (!sliced && !(store && settings->pulling))
        return true;
    bool ok = tell_followers(leader, MESSAGE_SUPPLY, json_pack("{s:b}", "pulling", settings->pulling)) &&
              stage_fetch(stage, settings->pulling, leader->hauls);
    leader->hauls[0].added += smaller(lacked, leader->hauls[0].needed);
    leader->hauls[0].downloaded += lacked;
    return ok;
}

bool leader_load(struct leader *leader, const struct kv_request *demand)
{
    struct worker *stage = &leader->stage;
    size_t context = stage->model->decoder.context;
    const struct capacity least = budget_least(demand, &leader->keeping, context),
                          *agreed = &leader->budget.capacity;
    if (!stage->loaded && !stage_assign(stage, &least))
        return last_rank(leader) > 0 && failure_within("rank 0 on %s", group_host(leader->group, 0));
    leader->rooms[0] = stage->room;
    leader->lacking = false;
    if (!assign_followers(leader, &least) || !supply_ranks(leader))
        return false;
    struct kv_request settled = *demand;
    settled.context = leader->wishes.load.context;
    settled.guesses = guesser_states_wanted(stage, demand->sequences);
    if (stage_is_asynchronous(stage) &&
        stage->plan.stages == 1) /* to take back a step that was queued ahead */
        settled.guesses += 2 * demand->sequences;
    leader->budget = budget_make(&settled, &leader->keeping, context, leader->rooms, last_rank(leader) + 1);
    if (stage->settings->pulling)
        return true;
    pulse_expect_progress(stage->settings->pulse);
    leader->started = tell_followers(leader, MESSAGE_LOAD, with_capacity(json_new_object(), agreed)) &&
                      stage_load(stage, agreed) && await_followers(leader, false) &&
                      tell_followers(leader, MESSAGE_START, json_new_object());
    if (leader->started && !stage->stamps)
        stage->stamps = json_incref(leader->stamps);
    return leader->started && stage_start(stage);
}

static bool send_to(struct leader *leader, size_t first, size_t end)
{
    for (size_t rank = first; rank < end; rank++)
        if (!group_send(leader->group, (int)rank, leader->message.data, leader->message.size))
            return false;
    return true;
}

bool leader_send(struct leader *leader, const struct step *step, bool downloads)
{
    struct worker *stage = &leader->stage;
    struct runner *layers = stage->runners[PART_LAYERS];
    size_t width = stage->plan.width;
    bool passes_on = stage->plan.stages > 1;
    if (!write_step(&leader->message, MESSAGE_STEP, step, NULL, 0) || !send_to(leader, 1, width) ||
        !runner_submit(layers, &(struct submission){step, .downloads = downloads || passes_on}))
        return false;
    if (!passes_on)
        return true;
    const float *states = runner_output(layers);
    return states &&
           write_step(&leader->message, MESSAGE_STEP, step, states, stage_output_width(stage, PART_LAYERS)) &&
           send_to(leader, width, width + 1);
}

bool leader_receive(struct leader *leader, size_t rows, bool wait, const float **states)
{
    int last = yoke_group_size(leader->group) - (int)leader->stage.plan.width;
    *states = NULL;
    if (!group_receive(leader->group, last, &leader->states, wait ? INFINITY : 0))
        return !wait && !group_lost(leader->group, last);
    return (*states =
                read_words(&leader->states, MESSAGE_RESULT, rows * leader->stage.model->decoder.hidden));
}

const float *leader_guess(struct leader *leader, const struct step *step, const float *input)
{
    struct worker *stage = &leader->stage;
    struct runner *layers = stage->runners[PART_GUESS_LAYERS];
    size_t ranks = stage_sharers(stage, PART_GUESS_LAYERS),
           width = stage_input_width(stage, PART_GUESS_LAYERS);
    if (ranks > 1 &&
        (!write_step(&leader->message, MESSAGE_GUESS_STEP, step, input, width) || !send_to(leader, 1, ranks)))
        return NULL;
    return runner_submit(layers, &(struct submission){step, input, .downloads = true}) ? runner_output(layers)
                                                                                       : NULL;
}

bool leader_head(struct leader *leader, enum part_kind head, const float *states, const uint32_t *rows,
                 size_t count, bool downloads)
{
    struct worker *stage = &leader->stage;
    bool written = states
                       ? write_words(&leader->message, head == PART_HEAD ? MESSAGE_HEAD : MESSAGE_GUESS_HEAD,
                                     states, count * stage_input_width(stage, head))
                       : write_words(&leader->message, MESSAGE_HEAD_ROWS, rows, count);
    return written && send_to(leader, 1, stage_sharers(stage, head)) &&
           stage_submit_head(stage, head, states, rows, count, downloads);
}

bool leader_announce(struct leader *leader, enum message_kind kind)
{
    bool ok = true;
    for (int rank = 1; rank <= last_listener(leader); rank++)
        ok = send_json(leader->group, rank, kind, json_new_object()) && ok;
    return ok;
}

json_t *leader_report(struct leader *leader, const struct capacity *used)
{
    json_t *reports = json_pack("[o]", stage_report(&leader->stage, used));
    bool ok = reports || failure("out of memory");
    for (int rank = 1; ok && rank <= last_listener(leader); rank++)
        ok = send_json(leader->group, rank, MESSAGE_REPORT, with_capacity(json_new_object(), used));
    for (int rank = 1; ok && rank <= last_rank(leader); rank++)
        ok = group_receive(leader->group, rank, &leader->message, INFINITY) &&
             json_array_append_new(reports, message_json(&leader->message)) == 0;
    if (!ok)
        json_decref(reports);
    return ok ? reports : NULL;
}

void leader_close(struct leader *leader)
{
    char message[ERROR_CAPACITY];
    error_copy(message);
    if (leader->group) {
        pulse_stop(leader->stage.settings->pulse);
        leader_announce(leader, MESSAGE_STOP);
    }
    buffer_free(&leader->message);
    buffer_free(&leader->states);
    json_decref(leader->stamps);
    stage_close(&leader->stage);
    if (leader->group != leader->own)
        yoke_group_leave(leader->group);
    yoke_group_leave(leader->own);
    error_set("%s", message);
}
