#include "worker/capability_probe.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/system.h"
#include "plan/presets.h"
#include "plan/probe.h"
#include "worker/plan_history.h"
#include "worker/protocol.h"
#include "worker/vision_setup.h"

/* The probe's weights go far beyond any processor's caches, unless the model's own do not. */
static const size_t MOST_PROBE_BYTES = 512 << 20;

/* A smaller model has loaded and answered before timing would end. */
static const size_t WORTH_TIMING_BYTES = 64 << 20;

static const double RUN_SECONDS = 0.1, MOST_SECONDS = 10, ANSWER_SECONDS = 300;

/* Where nothing is timed, all ranks count as these. Only a choice between whole and sliced experts rests on
 * it. */
static const char STAND_IN[] = "m5-ultra";

/* The system keeps a part of the machine's memory, and the ranks there get equal parts of the rest. */
static double own_memory(const yoke_group *job, const struct worker_settings *settings,
                         const struct device_info *device)
{
    size_t all = system_memory(), kept = smaller(all / 16, (size_t)8 << 30);
    size_t usual = device->memory ? device->memory : (all - kept) / group_local_size(job);
    return (double)(settings->memory_limit ? settings->memory_limit : usual);
}

/* Links from even ranks go first, so that the pairs need not wait for each other. */
static bool time_links(yoke_group *job, struct link_info *onward)
{
    int rank = yoke_group_rank(job), size = yoke_group_size(job);
    for (int turn = 0; size > 1 && turn < 2; turn++) {
        bool leads = turn == rank % 2;
        struct link_info backward;
        if (!probe_link(job, (rank + (leads ? 1 : size - 1)) % size, leads, clock_now() + ANSWER_SECONDS,
                        leads ? onward : &backward))
            return false;
    }
    return true;
}

static double joules_so_far(struct energy *energy)
{
    json_t *reading = energy ? energy_read(energy) : NULL;
    double joules = json_number_value(json_member(reading, "joules"));
    json_decref(reading);
    return joules;
}

static bool time_device(const yoke_group *job, const struct worker_settings *settings, struct probe probe,
                        struct machine_info *machine)
{
    struct affinity affinity;
    struct device_settings device;
    struct energy *energy = energy_open();
    double start = clock_now();
    probe.bytes = smaller(smaller(probe.bytes, MOST_PROBE_BYTES), (size_t)machine->memory / 2);
    bool ok = worker_plan_affinity(&affinity, &device, settings, job) && probe_run(&probe, &device, machine);
    machine->watts = joules_so_far(energy) / (clock_now() - start) / group_local_size(job);
    energy_close(energy);
    affinity_free(&affinity);
    return ok;
}

/* Ranks on one machine share its memory's bandwidth here as they will at work. */
static bool examine(yoke_group *job, const struct worker_settings *settings, const struct device_info *device,
                    const struct probe *probe, struct machine_info *machine, struct link_info *onward)
{
    const char *link;
    if (!preset_machine(STAND_IN, machine, &link) || !preset_link(link, onward))
        return false;
    snprintf(machine->name, sizeof machine->name, "%s", group_host(job, yoke_group_rank(job)));
    machine->memory = own_memory(job, settings, device);
    machine->installed_memory = settings->memory_limit ? 0 : (double)device->installed_memory;
    machine->kind = device->traits.kind;
    machine->synchronisation_seconds = 0;
    return probe->seconds == 0 || (time_links(job, onward) && yoke_group_barrier(job) &&
                                   time_device(job, settings, *probe, machine));
}

json_t *protocol_stamp(json_t *order)
{
    if (json_object_update_new(
            order, json_pack("{s:s, s:i}", "version", YOKE_VERSION, "protocol", PROTOCOL_VERSION)) == 0)
        return order;
    json_decref(order);
    return NULL;
}

bool protocol_check_stamp(const json_t *order)
{
    const char *version = json_text(order, "version");
    json_int_t protocol = json_integer_value(json_member(order, "protocol"));
    if (!version || strcmp(version, YOKE_VERSION) != 0)
        return failure("it runs yoke " YOKE_VERSION ", but rank 0 runs %s", version ? version : "another");
    return protocol == PROTOCOL_VERSION ||
           failure("its build of yoke speaks protocol %d, but rank 0's speaks %lld; install one build on all",
                   PROTOCOL_VERSION, (long long)protocol);
}

/* A follower has no device until it has a plan. */
static bool try_device(const yoke_group *job, const struct worker_settings *settings,
                       struct device_info *info)
{
    struct affinity affinity;
    struct device_settings wanted;
    struct device *device =
        worker_plan_affinity(&affinity, &wanted, settings, job) ? device_create(&wanted) : NULL;
    bool ok = device;
    if (ok)
        *info = *device_info(device);
    device_free(device);
    affinity_free(&affinity);
    return ok;
}

bool capability_probe_follow(yoke_group *job, const struct worker_settings *settings,
                             const struct device *held, const json_t *order)
{
    struct probe probe = {.width = json_integer_value(json_member(order, "width")),
                          .bytes = json_integer_value(json_member(order, "bytes")),
                          .seconds = fmin(json_number_value(json_member(order, "seconds")), MOST_SECONDS)};
    for (size_t i = 0; i < COUNT_OF(probe.formats); i++) {
        const char *name = json_string_value(json_array_get(json_member(order, "formats"), i));
        snprintf(probe.formats[i], sizeof probe.formats[i], "%s", name ? name : "");
    }
    struct machine_info machine;
    struct link_info onward;
    struct device_info device;
    if (held)
        device = *device_info(held);
    if (!protocol_check_stamp(order) || (!held && !try_device(job, settings, &device)) ||
        !examine(job, settings, &device, &probe, &machine, &onward))
        return send_answer(job, NULL);
    return send_answer(
        job, json_pack("{s:o, s:o}", "machine", machine_to_json(&machine), "link", link_to_json(&onward)));
}

static bool hear(yoke_group *job, int rank, struct cluster *cluster)
{
    struct buffer message = {0};
    json_t *answer =
        group_receive(job, rank, &message, ANSWER_SECONDS) ? read_answer(job, rank, &message) : NULL;
    bool ok = answer && machine_from_json(&cluster->machines[rank], json_member(answer, "machine")) &&
              link_from_json(&cluster->links[rank], json_member(answer, "link"));
    json_decref(answer);
    buffer_free(&message);
    return ok;
}

static bool ask_all(const struct worker *worker, const struct cost_table *cost_table, double seconds,
                    struct cluster *cluster)
{
    int size = yoke_group_size(worker->job);
    struct probe *probe =
        &(struct probe){.bytes = cost_table->whole.cost.weight_bytes / size * 3 / 4, .seconds = seconds};
    probe_resemble(probe, worker->model);
    cluster->count = size;
    cluster->timed = probe->seconds > 0;
    bool ok = true;
    for (int rank = 1; ok && rank < size; rank++)
        ok = send_json(worker->job, rank, MESSAGE_PROBE,
                       protocol_stamp(json_pack("{s:[s, s], s:I, s:I, s:f}", "formats", probe->formats[0],
                                                probe->formats[1], "width", (json_int_t)probe->width, "bytes",
                                                (json_int_t)probe->bytes, "seconds", probe->seconds)));
    ok = ok && examine(worker->job, worker->settings, device_info(worker->device), probe,
                       &cluster->machines[0], &cluster->links[0]);
    for (int rank = 1; ok && rank < size; rank++)
        ok = hear(worker->job, rank, cluster);
    return ok;
}

/* Timing needs every rank, so a round without it first finds those that would refuse. */
bool capability_probe_lead(const struct worker *worker, const struct cost_table *cost_table, double seconds,
                           struct cluster *cluster)
{
    return ask_all(worker, cost_table, 0, cluster) && ask_all(worker, cost_table, seconds, cluster);
}

static bool has_one_kind(const struct cluster *cluster)
{
    size_t rank = 1;
    while (rank < cluster->count && cluster->machines[rank].kind == cluster->machines[0].kind)
        rank++;
    return rank == cluster->count;
}

/* Like devices on one machine are equals, so with a given split there is nothing to find out. */
static bool is_worth_timing(const struct worker *worker, const struct cost_table *cost_table,
                            const struct cluster *cluster, const struct plan_options *plan_options,
                            size_t stages)
{
    int size = yoke_group_size(worker->job);
    return size > 1 && cost_table->whole.cost.weight_bytes >= WORTH_TIMING_BYTES &&
           !(stages &&
             (plan_options->shares || (group_local_size(worker->job) == size && has_one_kind(cluster))));
}

static bool takes_images(const struct cluster *cluster)
{
    size_t rank = 0;
    while (rank < cluster->count && device_kind_info(cluster->machines[rank].kind)->takes_images)
        rank++;
    return rank == cluster->count;
}

static bool choose_anew(struct worker *worker, struct cost_table *cost_table, const struct cluster *cluster,
                        const struct plan_options *plan_options, struct plan_estimate *estimate)
{
    cost_table_close(cost_table);
    return cost_table_open(cost_table, worker->model, worker->device, plan_options->rows) &&
           capability_probe_choose(worker, cost_table, cluster, plan_options, estimate);
}

bool capability_probe_choose(struct worker *worker, struct cost_table *cost_table,
                             const struct cluster *cluster, const struct plan_options *plan_options,
                             struct plan_estimate *estimate)
{
    struct model *model = worker->model;
    if (model_tower(model) && !takes_images(cluster))
        return vision_leave_out(worker, "a rank computes through ggml, which takes only text") &&
               choose_anew(worker, cost_table, cluster, plan_options, estimate);
    if (!planner_choose(cost_table, cluster, plan_options, estimate))
        return false;
    if (plan_options->keeps_model)
        return true;
    if (!estimate->fits && model_tower(model))
        return vision_leave_out(worker, "the model does not fit with it") &&
               choose_anew(worker, cost_table, cluster, plan_options, estimate);
    if (estimate->fits || !model->speculator.optional)
        return true;
    model_drop_speculator(model);
    return choose_anew(worker, cost_table, cluster, plan_options, estimate);
}

bool capability_probe_plan(struct worker *worker, const struct plan_options *plan_options)
{
    struct cost_table cost_table = {0};
    struct plan_estimate estimate;
    struct cluster *cluster = allocate(1, sizeof *cluster);
    size_t stages;
    bool ok = cluster && plan_options_stages(plan_options, yoke_group_size(worker->job), &stages) &&
              cost_table_open(&cost_table, worker->model, worker->device, plan_options->rows) &&
              ask_all(worker, &cost_table, 0, cluster) &&
              capability_probe_choose(worker, &cost_table, cluster, plan_options, &estimate);
    ok = ok && (!plan_options->keeps_model || plan_check_fit(&estimate, plan_options));
    size_t needless = 0;
    worker->plan_timed = ok &&
                         !plan_history_recall(worker, &cost_table, plan_options, &estimate, &needless) &&
                         is_worth_timing(worker, &cost_table, cluster, plan_options, stages);
    if (worker->plan_timed)
        ok = (!worker->loaded || worker_unload(worker)) &&
             ask_all(worker, &cost_table, RUN_SECONDS, cluster) &&
             capability_probe_choose(worker, &cost_table, cluster, plan_options, &estimate);
    if (ok && worker->plan_timed && plan_options->may_leave_out)
        needless = planner_find_needless(&cost_table, plan_options, &estimate);
    if ((ok = ok && plan_check_fit(&estimate, plan_options))) {
        worker->plan_key = plan_history_key(worker, cluster, plan_options);
        worker->needless_rank = needless;
        if (needless)
            plan_history_add(worker, &estimate.candidate.plan, false);
        else
            worker->plan = estimate.candidate.plan;
    }
    cost_table_close(&cost_table);
    free(cluster);
    return ok;
}
