#include "worker/leader.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/random.h"
#include "base/system.h"
#include "worker/capability_probe.h"
#include "worker/model_setup.h"
#include "worker/pipeline.h"
#include "worker/plan_history.h"
#include "worker/report.h"
#include "worker/speculator.h"
#include "worker/vision_setup.h"

/* For a follower to open the model, in which the heartbeat sees no progress. Far above reading all headers.
 */
static const double OPEN_SECONDS = 1800;

static int last_rank(const struct leader *leader)
{
    return yoke_group_size(leader->group) - 1;
}

bool leader_open(struct leader *leader, yoke_group *group, const struct worker_settings *settings)
{
    *leader =
        (struct leader){.group = group, .plan_options = settings->plan_options, .stamps = json_new_object()};
    return worker_open(&leader->worker, settings, group) && speculator_open(&leader->worker) &&
           vision_open(&leader->worker) && (leader->own = group_alone());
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
    bool ok = !output || subgraph_trace(&part, input, output);
    *cost = subgraphs_cost(&part, 1);
    subgraph_free(&part);
    return ok;
}

static bool note_costs(struct leader *leader)
{
    const struct model *model = leader->worker.model;
    if (!trace_cost(NULL, model->logits, &leader->cost) ||
        !trace_cost(model->speculator.input, model->speculator.states, &leader->speculator_cost))
        return false;
    struct cost both = leader->cost;
    cost_add(&both, &leader->speculator_cost);
    leader->cache_spec = (struct cache_spec){both.sees_all, both.recurrent, both.window};
    return true;
}

bool leader_plan(struct leader *leader, const struct kv_request *kv_request,
                 const struct plan_options *plan_options, const struct plan *given)
{
    struct worker *worker = &leader->worker;
    if (!worker->loaded && leader->stale_device && !worker_unload(worker))
        return false;
    leader->stale_device = true;
    const struct plan before = worker->plan;
    const struct tower *tower = model_tower(worker->model);
    struct plan_options settled = *plan_options;
    settled.batched = worker->settings->serving;
    settled.load.sequences = kv_request->elastic ? 1 : kv_request->sequences;
    settled.keeps_model |= worker->loaded;
    worker->needless_rank = 0;
    if (given)
        worker->plan = *given;
    bool ok = given || capability_probe_plan(worker, &settled);
    bool same = is_same_plan(&before, &worker->plan) && tower == model_tower(worker->model);
    if (worker->loaded && !same && !worker_unload(worker))
        return false;
    return ok && note_costs(leader);
}

void leader_leave_job(struct leader *leader)
{
    heartbeat_stop(leader->worker.settings->heartbeat);
    if (leader->group != leader->own)
        group_abandon(leader->group, "the job was given up");
    worker_leave_job(&leader->worker);
    if (leader->group != leader->own)
        yoke_group_leave(leader->group);
    leader->group = leader->own;
    leader->started = false;
}

bool leader_rejoin(struct leader *leader, yoke_group *group)
{
    if (!group)
        return false;
    leader->group = group;
    leader->stale_device = true;
    worker_rejoin(&leader->worker, group);
    return heartbeat_start(leader->worker.settings->heartbeat, group);
}

/* Once the job has started, the ranks up to this one hear from the leader. */
static int last_listener(const struct leader *leader)
{
    return leader->started ? (int)smaller(leader->worker.plan.tp_size, last_rank(leader)) : last_rank(leader);
}

static void note_stamp(struct leader *leader, const char *host, json_t *stamp)
{
    if (json_member(leader->worker.stamps, host))
        return;
    if (!json_member(leader->stamps, host))
        json_object_set_new(leader->stamps, host, json_new_array());
    json_array_append(json_member(leader->stamps, host), stamp);
}

static bool take_answer(struct leader *leader, int rank)
{
    json_t *answer = read_answer(leader->group, rank, &leader->message);
    if (!answer)
        return false;
    leader->kv_memories[rank] = kv_memory_from_json(answer);
    leader->lacking |= json_is_false(json_member(answer, "has_files"));
    note_stamp(leader, group_host(leader->group, rank), json_member(answer, "stamp"));
    if (json_integer_value(json_member(answer, "kv_epoch")) != (json_int_t)leader->worker.kv_epoch)
        leader->worker.kv_epoch = 0;
    json_decref(answer);
    return true;
}

/* Followers that may be waiting for headers are all heard out, so that they can then be stopped in peace. */
static bool await_followers(struct leader *leader, bool opening)
{
    double deadline = opening ? clock_now() + OPEN_SECONDS : INFINITY;
    char first[ERROR_CAPACITY] = "";
    for (int rank = 1; rank <= last_rank(leader) && (opening || !*first); rank++)
        if ((!worker_await_answer(&leader->worker, rank, &leader->message, deadline) ||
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
    json_t *model = worker_manifest(&leader->worker);
    json_t *order = json_pack("{s:o, s:o}", "plan", plan_to_json(&leader->worker.plan), "model", model);
    return model && tell_followers(leader, MESSAGE_ASSIGN, protocol_stamp(with_capacity(order, least))) &&
           await_followers(leader, true);
}

static bool fetch_ranks(struct leader *leader)
{
    struct worker *worker = &leader->worker;
    const struct worker_settings *settings = worker->settings;
    struct store *store = worker->model->checkpoint.store;
    uint64_t lacked;
    if (!worker_complete_files(worker, &lacked))
        return false;
    bool sliced = leader->lacking || !worker_has_files(worker);
    if (sliced || worker->plan_timed || leader->plan_options.replan)
        plan_history_add(worker, &worker->plan, sliced);
    if (!sliced && !(store && settings->pulling))
        return true;
    bool ok = tell_followers(leader, MESSAGE_FETCH, json_pack("{s:b}", "pulling", settings->pulling)) &&
              worker_fetch(worker, settings->pulling, leader->fetches);
    leader->fetches[0].added += smaller(lacked, leader->fetches[0].needed);
    leader->fetches[0].downloaded += lacked;
    return ok;
}

/* The context that was asked for comes first. */
static bool reserve_for_images(struct leader *leader, const struct capacity *least)
{
    struct kv_memory *own = &leader->kv_memories[0];
    struct capacity promised = *least;
    promised.pages[CACHE_GROUP_FULL] += divide_up(leader->plan_options.load.context, PAGE_TOKENS);
    size_t spare = own->bytes - smaller(cache_bytes(&own->footprint, &promised), own->bytes), taken;
    bool ok = vision_reserve(&leader->worker, spare, &taken);
    own->bytes -= taken;
    return ok;
}

/* Unless every rank has kept its KV cache, all start with an empty one. */
static bool start_followers(struct leader *leader)
{
    struct worker *worker = &leader->worker;
    if (!worker->kv_epoch) /* another leader's differs, as its clock does */
        worker->kv_epoch = random_bits((uint64_t)time(NULL), (uint64_t)(clock_now() * 1e9)) | 1;
    json_decref(worker->stamps);
    worker->stamps = json_deep_copy(leader->stamps);
    return tell_followers(leader, MESSAGE_START,
                          json_pack("{s:I}", "kv_epoch", (json_int_t)worker->kv_epoch));
}

bool leader_load(struct leader *leader, const struct kv_request *kv_request)
{
    struct worker *worker = &leader->worker;
    size_t context = worker->model->decoder.context;
    const struct capacity least = budget_least(kv_request, &leader->cache_spec, context),
                          *agreed = &leader->budget.capacity;
    if (!worker->loaded && !worker_assign(worker, &least))
        return last_rank(leader) > 0 && failure_within("rank 0 on %s", group_host(leader->group, 0));
    leader->kv_memories[0] = worker->kv_memory;
    leader->lacking = false;
    if (!reserve_for_images(leader, &least) || !assign_followers(leader, &least) || !fetch_ranks(leader))
        return false;
    struct kv_request settled = *kv_request;
    settled.context = leader->plan_options.load.context;
    settled.drafts = speculator_states_wanted(worker, kv_request->sequences);
    if (worker_is_asynchronous(worker) &&
        worker->plan.stages == 1) /* to take back a step that was queued ahead */
        settled.drafts += 2 * kv_request->sequences;
    leader->budget =
        budget_make(&settled, &leader->cache_spec, context, leader->kv_memories, last_rank(leader) + 1);
    if (worker->settings->pulling)
        return true;
    heartbeat_expect_progress(worker->settings->heartbeat);
    leader->started = tell_followers(leader, MESSAGE_LOAD, with_capacity(json_new_object(), agreed)) &&
                      worker_load(worker, agreed) && await_followers(leader, false) &&
                      start_followers(leader);
    return leader->started && worker_start(worker);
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
    struct worker *worker = &leader->worker;
    struct runner *layers = worker->runners[PART_LAYERS];
    size_t width = worker->plan.tp_size;
    bool passes_on = worker->plan.stages > 1;
    if (!write_step(&leader->message, MESSAGE_STEP, step, NULL, 0) || !send_to(leader, 1, width) ||
        !runner_submit(layers, &(struct submission){step, .downloads = downloads || passes_on}))
        return false;
    return !passes_on || pipeline_send_step(worker, (int)width, step, &leader->message);
}

bool leader_receive(struct leader *leader, size_t rows, bool wait, const float **states)
{
    int last = yoke_group_size(leader->group) - (int)leader->worker.plan.tp_size;
    buffer_truncate(&leader->states, 0);
    *states = pipeline_receive_rows(&leader->worker, last, rows, wait ? INFINITY : 0, &leader->states);
    bool late = !wait && leader->states.size == 0 && !group_lost(leader->group, last);
    return *states || late;
}

const float *leader_draft(struct leader *leader, const struct step *step, const float *input)
{
    struct worker *worker = &leader->worker;
    struct runner *layers = worker->runners[PART_DRAFT_LAYERS];
    size_t ranks = worker_sharers(worker, PART_DRAFT_LAYERS),
           width = worker_input_width(worker, PART_DRAFT_LAYERS);
    if (ranks > 1 &&
        (!write_step(&leader->message, MESSAGE_DRAFT_STEP, step, input, width) || !send_to(leader, 1, ranks)))
        return NULL;
    return runner_submit(layers, &(struct submission){step, input, .downloads = true}) ? runner_output(layers)
                                                                                       : NULL;
}

bool leader_head(struct leader *leader, enum part_kind head, const float *states, const uint32_t *rows,
                 size_t count, bool downloads)
{
    struct worker *worker = &leader->worker;
    bool written = states
                       ? write_words(&leader->message, head == PART_HEAD ? MESSAGE_HEAD : MESSAGE_DRAFT_HEAD,
                                     states, count * worker_input_width(worker, head))
                       : write_words(&leader->message, MESSAGE_HEAD_ROWS, rows, count);
    return written && send_to(leader, 1, worker_sharers(worker, head)) &&
           worker_submit_head(worker, head, states, rows, count, downloads);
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
    json_t *reports = json_pack("[o]", worker_report(&leader->worker, used));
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
    struct saved_error saved = error_save();
    if (leader->group) {
        heartbeat_stop(leader->worker.settings->heartbeat);
        leader_announce(leader, MESSAGE_STOP);
    }
    buffer_free(&leader->message);
    buffer_free(&leader->states);
    json_decref(leader->stamps);
    worker_close(&leader->worker);
    if (leader->group != leader->own)
        yoke_group_leave(leader->group);
    yoke_group_leave(leader->own);
    error_restore(&saved);
}
