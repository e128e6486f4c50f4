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

/* The probe's weights go far beyond any processor's caches, unless the model's own do not. */
static const size_t MOST_PROBE_BYTES = 512 << 20;

/* A smaller model has loaded and answered before timing would end. */
static const size_t WORTH_TIMING_BYTES = 64 << 20;

static const double RUN_SECONDS = 0.1, MOST_SECONDS = 10, ANSWER_SECONDS = 300;

/* Where nothing is timed, all ranks count as these. Only a choice between whole and sliced experts rests on
 * it. */
static const char STAND_IN[] = "m5-ultra";

/* The system keeps a part of the machine's memory, and the ranks there get equal parts of the rest. */
static double own_memory(const yoke_group *job, const struct stage_settings *settings,
                         const struct device_facts *device)
{
    size_t all = system_memory(), kept = smaller(all / 16, (size_t)8 << 30);
    size_t usual = device->memory ? device->memory : (all - kept) / group_local_size(job);
    return (double)(settings->memory_limit ? settings->memory_limit : usual);
}

/* Links from even ranks go first, so that the pairs need not wait for each other. */
static bool time_links(yoke_group *job, struct link_facts *onward)
{
    int rank = yoke_group_rank(job), size = yoke_group_size(job);
    for (int turn = 0; size > 1 && turn < 2; turn++) {
        bool leads = turn == rank % 2;
        struct link_facts backward;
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

static bool time_device(const yoke_group *job, const struct stage_settings *settings, struct probe probe,
                        struct machine_facts *machine)
{
    struct seating seating;
    struct device_settings device;
    struct energy *energy = energy_open();
    double start = clock_now();
    probe.bytes = smaller(smaller(probe.bytes, MOST_PROBE_BYTES), (size_t)machine->memory / 2);
    bool ok = stage_seat(&seating, &device, settings, job) && probe_run(&probe, &device, machine);
    machine->watts = joules_so_far(energy) / (clock_now() - start) / group_local_size(job);
    energy_close(energy);
    seating_free(&seating);
    return ok;
}

/* Ranks on one machine share its memory's bandwidth here as they will at work. */
static bool examine(yoke_group *job, const struct stage_settings *settings, const struct device_facts *device,
                    const struct probe *probe, struct machine_facts *machine, struct link_facts *onward)
{
    const char *link;
    if (!preset_machine(STAND_IN, machine, &link) || !preset_link(link, onward))
        return false;
    snprintf(machine->name, sizeof machine->name, "%s", group_host(job, yoke_group_rank(job)));
    machine->memory = own_memory(job, settings, device);
    machine->kind = device->traits.kind;
    machine->synchronisation_seconds = 0;
    return probe->seconds == 0 || (time_links(job, onward) && yoke_group_barrier(job) &&
                                   time_device(job, settings, *probe, machine));
}

json_t *survey_stamp(json_t *order)
{
    if (json_object_update_new(
            order, json_pack("{s:s, s:i}", "version", YOKE_VERSION, "protocol", PROTOCOL_VERSION)) == 0)
        return order;
    json_decref(order);
    return NULL;
}

bool survey_check_stamp(const json_t *order)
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
static bool try_device(const yoke_group *job, const struct stage_settings *settings,
                       struct device_facts *facts)
{
    struct seating seating;
    struct device_settings wanted;
    struct device *device = stage_seat(&seating, &wanted, settings, job) ? device_create(&wanted) : NULL;
    bool ok = device;
    if (ok)
        *facts = *device_facts(device);
    device_free(device);
    seating_free(&seating);
    return ok;
}

bool survey_follow(yoke_group *job, const struct stage_settings *settings, const json_t *order)
{
    struct probe probe = {.width = json_integer_value(json_member(order, "width")),
                          .bytes = json_integer_value(json_member(order, "bytes")),
                          .seconds = fmin(json_number_value(json_member(order, "seconds")), MOST_SECONDS)};
    for (size_t i = 0; i < COUNT_OF(probe.formats); i++) {
        const char *name = json_string_value(json_array_get(json_member(order, "formats"), i));
        snprintf(probe.formats[i], sizeof probe.formats[i], "%s", name ? name : "");
    }
    struct machine_facts machine;
    struct link_facts onward;
    struct device_facts device;
    if (!survey_check_stamp(order) || !try_device(job, settings, &device) ||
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

static bool ask_all(const struct worker *stage, const struct ledger *ledger, double seconds,
                    struct cluster *cluster)
{
    int size = yoke_group_size(stage->job);
    struct probe *probe =
        &(struct probe){.bytes = ledger->whole.cost.weight_bytes / size * 3 / 4, .seconds = seconds};
    probe_resemble(probe, stage->model);
    cluster->count = size;
    cluster->timed = probe->seconds > 0;
    bool ok = true;
    for (int rank = 1; ok && rank < size; rank++)
        ok = send_json(stage->job, rank, MESSAGE_SURVEY,
                       survey_stamp(json_pack("{s:[s, s], s:I, s:I, s:f}", "formats", probe->formats[0],
                                              probe->formats[1], "width", (json_int_t)probe->width, "bytes",
                                              (json_int_t)probe->bytes, "seconds", probe->seconds)));
    ok = ok && examine(stage->job, stage->settings, device_facts(stage->device), probe, &cluster->machines[0],
                       &cluster->links[0]);
    for (int rank = 1; ok && rank < size; rank++)
        ok = hear(stage->job, rank, cluster);
    return ok;
}

/* Timing needs every rank, so a round without it first finds those that would refuse. */
bool survey_lead(const struct worker *stage, const struct ledger *ledger, double seconds,
                 struct cluster *cluster)
{
    return ask_all(stage, ledger, 0, cluster) && ask_all(stage, ledger, seconds, cluster);
}

static bool has_one_kind(const struct cluster *cluster)
{
    size_t rank = 1;
    while (rank < cluster->count && cluster->machines[rank].kind == cluster->machines[0].kind)
        rank++;
    return rank == cluster->count;
}

/* Like devices on one machine are equals, so with a given split there is nothing to find out. */
static bool is_worth_timing(const struct worker *stage, const struct ledger *ledger,
                            const struct cluster *cluster, const struct wishes *wishes, size_t stages)
{
    int size = yoke_group_size(stage->job);
    return size > 1 && ledger->whole.cost.weight_bytes >= WORTH_TIMING_BYTES &&
           !(stages && (wishes->shares || (group_local_size(stage->job) == size && has_one_kind(cluster))));
}

/* A guesser that nobody asked for gives way to the model itself. */
static bool choose(struct worker *stage, struct ledger *ledger, const struct cluster *cluster,
                   const struct wishes *wishes, struct plan_estimate *outlook)
{
    if (!planner_choose(ledger, cluster, wishes, outlook))
        return false;
    if (outlook->fits || !stage->model->guesser.optional)
        return true;
    model_drop_guesser(stage->model);
    ledger_close(ledger);
    return ledger_open(ledger, stage->model, stage->device, wishes->rows) &&
           choose(stage, ledger, cluster, wishes, outlook);
}

bool survey_plan(struct worker *stage, const struct wishes *wishes)
{
    struct ledger ledger = {0};
    struct plan_estimate outlook;
    struct cluster *cluster = allocate(1, sizeof *cluster);
    size_t stages;
    bool ok = cluster && wishes_stages(wishes, yoke_group_size(stage->job), &stages) &&
              ledger_open(&ledger, stage->model, stage->device, wishes->rows) &&
              ask_all(stage, &ledger, 0, cluster) && choose(stage, &ledger, cluster, wishes, &outlook);
    stage->plan_timed = ok && !plan_history_recall(stage, &ledger, wishes, &outlook) &&
                        is_worth_timing(stage, &ledger, cluster, wishes, stages);
    if (stage->plan_timed)
        ok = ask_all(stage, &ledger, RUN_SECONDS, cluster) &&
             choose(stage, &ledger, cluster, wishes, &outlook);
    if ((ok = ok && outlook_check(&outlook, wishes))) {
        stage->plan = outlook.scheme.plan;
        stage->plan_key = plan_history_key(stage, cluster, wishes);
    }
    ledger_close(&ledger);
    free(cluster);
    return ok;
}
