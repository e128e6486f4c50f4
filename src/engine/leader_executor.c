#include "engine/leader_executor.h"

#include "worker/speculator.h"

static struct recovery *recovery_of(const struct executor *executor)
{
    return ((const struct leader_executor *)executor)->recovery;
}

static struct heartbeat *heartbeat_of(const struct executor *executor)
{
    return executor_leader(executor)->worker.settings->heartbeat;
}

static struct runner *runner_of(const struct executor *executor, enum part_kind part)
{
    return executor_leader(executor)->worker.runners[part];
}

void leader_executor_arm(const struct executor *executor)
{
    heartbeat_watchdog(heartbeat_of(executor))->armed = true;
}

bool leader_executor_disarm(const struct executor *executor, bool ok)
{
    heartbeat_watchdog(heartbeat_of(executor))->armed = false;
    return ok;
}

static bool submit(struct executor *executor, const struct step *step, bool downloads)
{
    leader_executor_arm(executor);
    return leader_executor_disarm(executor, leader_send(executor_leader(executor), step, downloads));
}

static bool receive(struct executor *executor, size_t rows, bool wait, const float **states)
{
    leader_executor_arm(executor);
    return leader_executor_disarm(executor, leader_receive(executor_leader(executor), rows, wait, states));
}

static const float *draft(struct executor *executor, const struct step *step, const float *input)
{
    leader_executor_arm(executor);
    const float *states = leader_draft(executor_leader(executor), step, input);
    leader_executor_disarm(executor, states);
    return states;
}

static bool submit_head(struct executor *executor, enum part_kind head, const float *states,
                        const uint32_t *rows, size_t count, bool downloads)
{
    leader_executor_arm(executor);
    return leader_executor_disarm(
        executor, leader_head(executor_leader(executor), head, states, rows, count, downloads));
}

static bool sample(struct executor *executor, enum part_kind head, const struct sample_request *requests,
                   size_t *count)
{
    leader_executor_arm(executor);
    return leader_executor_disarm(executor, runner_sample(runner_of(executor, head), requests, count));
}

static bool wait_for(struct executor *executor, enum part_kind part)
{
    leader_executor_arm(executor);
    return leader_executor_disarm(executor, runner_wait(runner_of(executor, part)));
}

static const float *output(struct executor *executor, enum part_kind part)
{
    return program_output(runner_program(runner_of(executor, part)));
}

static const struct sample *samples(struct executor *executor, enum part_kind head)
{
    return program_samples(runner_program(runner_of(executor, head)));
}

static json_t *report(struct executor *executor, const struct capacity *used)
{
    return leader_report(executor_leader(executor), used);
}

static void explain_nonfinite(struct executor *executor)
{
    heartbeat_blame_nonfinite(heartbeat_of(executor));
}

static void read_info(struct executor *executor)
{
    const struct leader *leader = executor_leader(executor);
    const struct worker *worker = &leader->worker;
    const struct speculator *speculator = &worker->model->speculator;
    const struct decoder *decoder =
        speculator->draft_model ? &speculator->draft_model->decoder : &worker->model->decoder;
    executor->info = (struct executor_info){
        .model = worker->model,
        .max_sequences = recovery_of(executor)->kv_request.sequences,
        .max_restarts = recovery_of(executor)->settings.restarts,
        .plan = worker->plan,
        .degraded = recovery_is_degraded(recovery_of(executor)),
        .budget = leader->budget,
        .cache_spec = leader->cache_spec,
        .kv_epoch = worker->kv_epoch,
        .asynchronous = worker_is_asynchronous(worker),
        .max_draft_tokens = speculator_most(worker),
        .uses_ngrams = speculator_uses_ngrams(worker),
        .always_speculates = worker->settings->speculation.always,
        .speculator = {speculator->logits, speculator->draft_model, speculator->input,
                       leader->speculator_cost.recurrent, leader->speculator_cost.window, decoder->vocabulary,
                       speculator->input ? shape_items(&speculator->input->shape) : 0,
                       speculator->states ? shape_items(&speculator->states->shape) : 0,
                       speculator->block.size ? &speculator->block : NULL},
    };
}

static bool is_recovery_due(struct executor *executor, bool idle)
{
    return recovery_due(recovery_of(executor), idle);
}

static bool recover(struct executor *executor, bool failed, const atomic_bool *interrupted)
{
    if (!recovery_run(recovery_of(executor), failed, interrupted))
        return false;
    read_info(executor);
    return true;
}

static const char *last_fault(const struct executor *executor)
{
    return recovery_of(executor)->cause;
}

static bool encode_image(struct executor *executor, const struct image *image,
                         struct image_encoding *encoding)
{
    const struct leader *leader = executor_leader(executor);
    double products = (leader->cost.quantized_products + leader->cost.float_products) *
                      (double)leader->budget.capacity.rows;
    return model_check_tower(leader->worker.model) &&
           image_encoder_advance(leader->worker.image_encoder, image, products, encoding);
}

void leader_executor_open(struct leader_executor *self, struct recovery *recovery)
{
    static const struct executor_backend backend = {
        submit, receive,           draft,           submit_head, sample,     wait_for,    output, samples,
        report, explain_nonfinite, is_recovery_due, recover,     last_fault, encode_image};
    *self = (struct leader_executor){{.backend = &backend}, recovery, recovery->leader};
    read_info(&self->executor);
}
