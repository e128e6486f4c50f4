/* Brings the ranks from nothing to where they can train, and takes that down again. */
#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/system.h"
#include "comm/stream.h"
#include "fetch/fetch.h"
#include "train/trainer.h"
#include "worker/capability_probe.h"
#include "worker/model_setup.h"
#include "worker/protocol.h"

/* Steps of fewer tokens would read the weights too often. */
enum { LEAST_ROWS = 256 };

static bool read_data(struct trainer *trainer)
{
    static const char *const names[] = {"train", "valid", "test"};
    const struct training *settings = trainer->settings;
    const struct model *model = trainer->worker.model;
    struct dataset_settings cutting = settings->dataset;
    cutting.longest = smaller(cutting.longest, model->decoder.context);
    struct text_processor text_processor = {0};
    bool ok = (folder_exists(settings->data) ||
               failure("%s is no folder; --data takes one with train.jsonl, valid.jsonl or test.jsonl",
                       settings->data)) &&
              text_processor_load(&text_processor, model, false, NULL);
    for (enum data_kind kind = 0; ok && kind < DATA_KINDS; kind++) {
        struct dataset *dataset = &trainer->data[kind];
        char *path = format_text("%s/%s.jsonl", settings->data, names[kind]);
        bool wanted = kind == DATA_TEST ? settings->tests : settings->trains;
        if ((ok = path) && wanted && (kind != DATA_VALID || file_exists(path)) &&
            (ok = dataset_read(dataset, path, model, &text_processor, cutting) &&
                  (dataset->count || kind == DATA_VALID || failure("%s has no rows", path))))
            trainer_tell(trainer, (yoke_train_event){YOKE_TRAIN_DATA, .path = path,
                                                     .tokens = dataset->tokens.count, .rows = dataset->count,
                                                     .truncated = dataset->cut, .dropped = dataset->dropped});
        free(path);
    }
    text_processor_free(&text_processor);
    return ok;
}

static bool introduce(struct trainer *trainer)
{
    if (yoke_group_size(trainer->job) == 1)
        return true;
    struct buffer message = {0};
    json_t *model = worker_manifest(&trainer->worker);
    bool ok = model;
    for (int rank = 1; ok && rank < yoke_group_size(trainer->job); rank++) {
        json_t *answer = NULL;
        ok = send_json(trainer->job, rank, MESSAGE_ASSIGN,
                       protocol_stamp(json_pack("{s:O}", "model", model))) &&
             worker_await_answer(&trainer->worker, rank, &message, INFINITY) &&
             (answer = read_answer(trainer->job, rank, &message));
        json_decref(answer);
    }
    json_decref(model);
    buffer_free(&message);
    return ok;
}

static bool join(struct trainer *trainer)
{
    struct buffer message = {0};
    json_t *order = group_receive(trainer->job, 0, &message, INFINITY) ? message_json(&message) : NULL;
    bool ok =
        order && protocol_check_stamp(order) &&
        worker_join(&trainer->worker, &trainer->worker_settings, trainer->job, json_member(order, "model")) &&
        send_answer(trainer->job, json_new_object());
    json_decref(order);
    buffer_free(&message);
    return ok;
}

static bool open_model(struct trainer *trainer)
{
    const struct training *settings = trainer->settings;
    struct worker *worker = &trainer->worker;
    if (settings->trains && !(worker->adapter = adapter_create(&settings->design)))
        return false;
    if (yoke_group_rank(trainer->job) > 0)
        return join(trainer);
    return worker_open(worker, &trainer->worker_settings, trainer->job) &&
           model_check_generates(worker->model) &&
           (!settings->trains || adapter_check_design(worker->adapter)) && read_data(trainer) &&
           (!settings->trains || trainer_claim_folder(trainer)) && introduce(trainer);
}

static bool share_data(struct trainer *trainer)
{
    size_t rows = LEAST_ROWS;
    for (enum data_kind kind = 0; kind < DATA_KINDS; kind++) {
        if (!dataset_share(&trainer->data[kind], trainer->job))
            return false;
        rows = larger(rows, dataset_longest(&trainer->data[kind]));
    }
    size_t pages = rows / PAGE_TOKENS + MOST_RUNS;
    trainer->capacity = (struct capacity){rows, 1, {pages, pages}};
    return true;
}

static bool place_parameters(struct trainer *trainer)
{
    const struct train_graph *stage_graph = &trainer->stage_graph;
    float *next = trainer->states = arena_allocate(
        &trainer->arena, optimizer_states(&trainer->optimizer) * stage_graph->parameters, sizeof(float));
    for (struct parameter *parameter = trainer_parameters(trainer); next && parameter;
         parameter = parameter->next)
        if (parameter->layer >= stage_graph->first && parameter->layer < stage_graph->end) {
            parameter->values = next;
            parameter->gradient = next + STATE_GRADIENT * stage_graph->parameters;
            next += parameter_items(parameter);
        }
    return next;
}

static bool fetch_weights(struct trainer *trainer)
{
    struct worker *worker = &trainer->worker;
    if (!worker_complete_files(worker, &(uint64_t){0}))
        return false;
    int32_t lacking = !worker_has_files(worker);
    if (!yoke_group_all_max(trainer->job, &lacking, &lacking, 1, YOKE_I32))
        return false;
    worker->rank_shard = trainer->stage_graph.forward;
    bool ok = !lacking || worker_fetch(worker, false, (struct fetch_stats[GROUP_MOST_RANKS]){0});
    worker->rank_shard = (struct rank_shard){0};
    return ok;
}

static void free_passes(struct trainer *trainer)
{
    for (size_t i = trainer->microbatch_count; i-- > 0;) {
        host_program_free(trainer->passes[i].program);
        trainer->passes[i].program = NULL;
    }
}

static bool renew_passes(struct trainer *trainer)
{
    free_passes(trainer);
    for (size_t i = 0; i < trainer->microbatch_count; i++)
        if (!(trainer->passes[i].program =
                  host_program_create(trainer->worker.device, &trainer->stage_graph.layers,
                                      &trainer->capacity, trainer->passes->program)))
            return false;
    return true;
}

/* A program reads vectors only as it is made. */
bool trainer_refresh(struct trainer *trainer)
{
    return device_refresh(trainer->worker.device) &&
           (!trainer->settings->design.full || renew_passes(trainer));
}

static bool create_programs(struct trainer *trainer)
{
    const struct train_graph *stage_graph = &trainer->stage_graph;
    struct device *device = trainer->worker.device;
    struct arena *arena = &trainer->arena;
    size_t passes = train_graph_microbatches(stage_graph, trainer,
                                             trainer->worker.plan.stages - 1 - trainer->place),
           rows = trainer->capacity.rows, pages = trainer->capacity.pages[CACHE_GROUP_FULL];
    if (!(trainer->pages = arena_allocate(arena, pages, sizeof *trainer->pages)) ||
        !(trainer->passes = arena_allocate(arena, passes, sizeof *trainer->passes)) ||
        !device_load(device, &stage_graph->layers))
        return false;
    for (size_t page = 0; page < pages; page++)
        trainer->pages[page] = (uint32_t)page;
    for (; trainer->microbatch_count < passes; trainer->microbatch_count++) {
        struct microbatch *microbatch = &trainer->passes[trainer->microbatch_count];
        if (!(microbatch->tokens = arena_allocate(arena, rows, sizeof *microbatch->tokens)) ||
            !(microbatch->targets = arena_allocate(arena, rows, sizeof *microbatch->targets)))
            return false;
    }
    if (!renew_passes(trainer))
        return false;
    return !stage_graph->ends ||
           (device_load(device, &stage_graph->head) &&
            (trainer->head = host_program_create(device, &stage_graph->head,
                                                 &(struct capacity){.rows = LOSS_ROWS}, NULL)));
}

/* The heartbeat ends every wait after a fault, so the collectives need no timeout. */
bool trainer_open(struct trainer *trainer, const struct training *settings, yoke_group *job)
{
    *trainer =
        (struct trainer){settings, settings->worker, settings->optimizer, .job = job, .folder_lock = -1};
    size_t updates = divide_up(settings->iterations, settings->accumulation);
    if (!trainer->optimizer.decay)
        trainer->optimizer.decay = updates - smaller(trainer->optimizer.warmup, updates);
    trainer->worker_settings.device = "cpu";
    yoke_group_set_timeout(job, INFINITY);
    struct heartbeat *heartbeat = trainer->worker_settings.heartbeat = heartbeat_create();
    const size_t *bounds = trainer->worker.plan.bounds;
    if (!heartbeat || !heartbeat_start(heartbeat, job) || !open_model(trainer) || !share_data(trainer) ||
        !trainer_plan(trainer) ||
        !train_graph_make(&trainer->stage_graph, trainer, bounds[trainer->place],
                          bounds[trainer->place + 1]) ||
        !place_parameters(trainer) || !fetch_weights(trainer) ||
        (settings->trains && !trainer_restore(trainer)))
        return false;
    heartbeat_expect_progress(heartbeat);
    system_trim_heap();
    return create_programs(trainer);
}

bool trainer_close(struct trainer *trainer, bool ok)
{
    struct heartbeat *heartbeat = trainer->worker_settings.heartbeat;
    struct buffer message = {0};
    /* Rank 0 would take it for a fault if another left first. */
    if (heartbeat && yoke_group_rank(trainer->job) > 0)
        ok = ((ok || trainer->failed_alike) && group_receive(trainer->job, 0, &message, INFINITY)) ||
             heartbeat_complain(heartbeat);
    if (heartbeat)
        heartbeat_stop(heartbeat);
    for (int rank = 1; ok && yoke_group_rank(trainer->job) == 0 && rank < yoke_group_size(trainer->job);
         rank++)
        send_json(trainer->job, rank, MESSAGE_STOP, json_new_object());
    buffer_free(&message);
    host_program_free(trainer->head);
    free_passes(trainer);
    worker_close(&trainer->worker);
    train_graph_free(&trainer->stage_graph);
    for (enum data_kind kind = 0; kind < DATA_KINDS; kind++)
        dataset_free(&trainer->data[kind]);
    descriptor_close(&trainer->folder_lock);
    json_decref(trainer->start_hash);
    buffer_free(&trainer->message);
    arena_free(&trainer->arena);
    heartbeat_free(heartbeat);
    return ok;
}
