#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "cli/commands.h"
#include "cli/lora_config.h"
#include "cli/model_flags.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "yoke/train.h"

/* Of the flags of commands that run a model, those that mean the same here. */
static const char *const SHARED_FLAGS[] = {"--model",   "--quantize",     "--quantize-except", "--precise",
                                           "--threads", "--memory-limit", "--pipeline"};

enum { SAVING_SECONDS = 60 }; /* after SIGTERM, for the ranks to end an iteration and save */

struct training_progress {
    size_t iterations, tokens;
    double loss, seconds;
};

struct lora {
    struct model_flags model;
    yoke_train_settings training;
    const char *type, *config;
    int64_t layers, rank, batch, iterations, accumulation, longest, seed, warmup, decay;
    int64_t report_period, validation_period, saving_period, validation_batches, test_batches;
    bool json;
    struct training_progress recent, all; /* since the last line, and since the start */
    json_t *losses, *validation_losses, *test_loss;
};

static void add_progress(struct training_progress *progress, const yoke_train_event *report)
{
    *progress =
        (struct training_progress){progress->iterations + 1, progress->tokens + report->tokens,
                                   progress->loss + report->loss, progress->seconds + report->seconds};
}

static void tell_iteration(struct lora *self, const yoke_train_event *report)
{
    const struct training_progress *recent = &self->recent, *all = &self->all;
    size_t left = self->training.iterations - report->iteration;
    add_progress(&self->recent, report);
    add_progress(&self->all, report);
    json_array_append_new(self->losses, json_real(report->loss));
    if (left && report->iteration % self->report_period)
        return;
    fprintf(stderr, "Iter %zu: train loss %.3f, learning rate %.3e, %.1f tokens/s%s\n", report->iteration,
            recent->loss / (double)recent->iterations, report->learning_rate,
            (double)recent->tokens / recent->seconds,
            time_left(left ? (double)left * all->seconds / (double)all->iterations : -1).text);
    self->recent = (struct training_progress){0};
}

static void tell_data(const yoke_train_event *report)
{
    fprintf(stderr, "%s: %zu rows, %zu tokens\n", report->path, report->rows, report->tokens);
    if (report->truncated)
        fprintf(stderr, "yoke: warning: %zu rows were cut off at --max-seq-length or the model's context\n",
                report->truncated);
    if (report->dropped)
        fprintf(stderr, "yoke: warning: %zu rows were left out, with no token to predict\n", report->dropped);
}

static atomic_bool interrupted;
static volatile sig_atomic_t interrupting_signal;

static void interrupt(int number)
{
    interrupting_signal = number;
    interrupted = true;
}

static bool was_interrupted(void *context)
{
    (void)context;
    return interrupted;
}

/* Until there is progress to save, and for a second time, a signal ends the program at once. */
static void catch_signals(void)
{
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESTART | SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static void tell(void *context, const yoke_train_event *report)
{
    struct lora *self = context;
    if (report->kind == YOKE_TRAIN_DATA) {
        tell_data(report);
    } else if (report->kind == YOKE_TRAIN_RESUMED) {
        fprintf(stderr, "Iter %zu: resumed from %s\n", report->iteration, report->path);
    } else if (report->kind == YOKE_TRAIN_SAVED) {
        fprintf(stderr, "Iter %zu: saved the adapter in %s\n", report->iteration, report->path);
    } else if (report->kind == YOKE_TRAIN_LOSS) {
        if (self->all.iterations == 0)
            catch_signals();
        tell_iteration(self, report);
    } else if (report->kind == YOKE_TRAIN_VALIDATION_LOSS) {
        fprintf(stderr, "Iter %zu: validation loss %.3f, in %.1f s\n", report->iteration, report->loss,
                report->seconds);
        json_array_append_new(
            self->validation_losses,
            json_pack("{s:I, s:f}", "iteration", (json_int_t)report->iteration, "loss", report->loss));
    } else {
        self->test_loss = json_real(report->loss);
        if (!self->json)
            printf("Test loss %.3f, perplexity %.3f\n", report->loss, exp(report->loss));
    }
}

static bool report(const struct lora *self, json_t *summary)
{
    const json_t *ranks = json_member(summary, "ranks");
    for (size_t rank = 0; !self->json && rank < json_array_size(ranks); rank++) {
        const json_t *figures = json_array_get(ranks, rank);
        long long first = json_integer_value(json_member(figures, "first_layer"));
        fprintf(stderr, "Rank %zu on %s: layers %lld-%lld, peak memory %.3f GB\n", rank,
                json_text(figures, "host"), first,
                first + json_integer_value(json_member(figures, "layers")) - 1,
                json_number_value(json_member(figures, "peak_memory")));
    }
    if (!self->json)
        return true;
    json_t *result = json_pack("{s:O, s:O, s:O?, s:I, s:f}", "losses", self->losses, "validation_losses",
                               self->validation_losses, "test_loss", self->test_loss, "trained_tokens",
                               (json_int_t)self->all.tokens, "training_tps",
                               self->all.tokens ? (double)self->all.tokens / self->all.seconds : 0);
    json_object_update(result, summary);
    return print_json(result);
}

/* A count of -1 becomes the largest. */
static void settle(struct lora *self)
{
    const yoke_load_settings *load = &self->model.settings;
    yoke_train_settings *training = &self->training;
    training->model = load->model;
    training->quantize = load->quantize;
    training->quantize_except = load->quantize_except;
    training->precise = load->precise;
    training->threads = load->threads;
    training->split = self->model.pipeline ? "pipeline" : training->split;
    training->seed = self->seed;
    training->batch_size = self->batch;
    training->iterations = self->iterations;
    training->grad_accumulation_steps = self->accumulation;
    training->steps_per_eval = self->validation_period;
    training->save_every = self->saving_period;
    training->val_batches = self->validation_batches;
    training->test_batches = self->test_batches;
    training->max_seq_length = self->longest;
    training->rank = self->rank;
    training->num_layers = self->layers ? (size_t)self->layers : SIZE_MAX;
    training->warmup = self->warmup;
    training->decay_steps = self->decay;
    training->full = strcmp(self->type, "full") == 0;
    training->on_download = show_download;
    training->on_event = tell;
    training->should_stop = was_interrupted;
    training->context = self;
}

static int run(struct lora *self)
{
    yoke_group *job = yoke_group_join(NULL);
    char *text = NULL;
    json_t *summary = NULL;
    settle(self);
    self->losses = json_new_array();
    self->validation_losses = json_new_array();
    bool ok = job &&
              memory_limit_of(&self->model, yoke_group_rank(job), yoke_group_size(job),
                              &self->training.memory_limit) &&
              (text = yoke_train(job, &self->training)) &&
              (summary = json_parse("the summary", text, strlen(text))) &&
              (yoke_group_rank(job) > 0 || report(self, summary));
    int status = ok ? EXIT_SUCCESS : report_failure();
    yoke_group_leave(job);
    yoke_free(text);
    json_decref(summary);
    json_decref(self->losses);
    json_decref(self->validation_losses);
    json_decref(self->test_loss);
    return !ok && interrupted ? 128 + interrupting_signal : status;
}

static int check_flags(const struct lora *self, const char *command)
{
    const yoke_train_settings *training = &self->training;
    if (strcmp(self->type, "dora") == 0)
        return usage_error(command, "--fine-tune-type dora is not supported");
    if (!training->data || !(training->train || training->test))
        return usage_error(command, "it needs --data, and --train or --test");
    if (training->train && !*training->adapter_path)
        return usage_error(command, "--train needs an --adapter-path that is not empty");
    if (self->model.pipeline && strcmp(training->split, "data") == 0)
        return usage_error(command, "--pipeline contradicts --split data");
    return KEEP_GOING;
}

/* Makes `words` the file's flags and then those given. Other ranks get them, and so need no file. */
static int add_config(struct lora *self, const struct usage *usage, char **argv, struct arena *arena,
                      struct words *words)
{
    static char none[] = "--config=";
    struct usage in_file = *usage;
    in_file.command = "lora -c FILE";
    if (!words_append(words, argv[0]) ||
        (self->config && *self->config && !lora_config_read(self->config, arena, words)))
        return report_failure();
    int status = parse_flags(&in_file, (int)words->count, words->items);
    bool ok = true;
    for (char **word = argv + 1; ok && *word; word++)
        ok = words_append(words, *word);
    self->model.ranks.mpi_arguments.count = 0;
    return ok && words_append(words, none) ? status : report_failure();
}

int command_lora(int argc, char **argv)
{
    yoke_train_settings usual;
    yoke_train_defaults(&usual, sizeof usual);
    usual.train = false;
    struct lora self = {.training = usual,
                        .type = "lora",
                        .layers = (int64_t)usual.num_layers,
                        .rank = (int64_t)usual.rank,
                        .batch = (int64_t)usual.batch_size,
                        .iterations = (int64_t)usual.iterations,
                        .accumulation = (int64_t)usual.grad_accumulation_steps,
                        .longest = (int64_t)usual.max_seq_length,
                        .report_period = 10,
                        .validation_period = (int64_t)usual.steps_per_eval,
                        .saving_period = (int64_t)usual.save_every,
                        .validation_batches = (int64_t)usual.val_batches,
                        .test_batches = (int64_t)usual.test_batches};
    yoke_train_settings *training = &self.training;
    const struct flag own[] = {
        {"--train", NULL, "Train an adapter on train.jsonl, and validate it on any valid.jsonl",
         .on = &training->train},
        {"--test", NULL, "Give the adapter's loss on test.jsonl", .on = &training->test},
        {"--data", "FOLDER", "With those files", .text = &training->data},
        {"--adapter-path", "FOLDER", "For the adapter (default adapters); an empty one tests the model alone",
         .text = &training->adapter_path},
        {"--resume-adapter-file", "FILE", "An adapters.safetensors to start from",
         .text = &training->resume_adapter_file},
        {"--prompt-feature", "NAME", "The rows' member with the prompt (default prompt)",
         .text = &training->prompt_feature},
        {"--completion-feature", "NAME", "With the completion (default completion)",
         .text = &training->completion_feature},
        {"--chat-feature", "NAME", "With the messages (default messages)", .text = &training->chat_feature},
        {"--text-feature", "NAME", "With plain text (default text)", .text = &training->text_feature},
        {"--mask-prompt", NULL, "Train on the last message only", .on = &training->mask_prompt},
        {"--max-seq-length", "N", "Cut rows off after so many tokens (default 2048)",
         .integer = &self.longest, .least = 2, .most = 1 << 20},
        {"--num-layers", "N", "Adapt the last N (default 16; -1 is all)", .integer = &self.layers,
         .least = -1, .most = 1e6},
        {"--rank", "N", "Of each matrix's adapter (default 8)", .integer = &self.rank, .least = 1,
         .most = 4096},
        {"--scale", "X", "The factor on its output (default 20)", .real = &training->scale, .most = 1e9},
        {"--keys", "NAME,...", "The matrices to adapt, such as q_proj,v_proj (default: all but routers)",
         .text = &training->keys},
        {"--iters", "N", "Batches to train on (default 1000)", .integer = &self.iterations, .least = 1,
         .most = 1e9},
        {"--batch-size", "N", "Rows in each, over all ranks (default 4)", .integer = &self.batch, .least = 1,
         .most = 65536},
        {"--grad-accumulation-steps", "N", "Batches for each update (default 1)",
         .integer = &self.accumulation, .least = 1, .most = 1e6},
        {"--grad-checkpoint", NULL, "Recompute each layer in the backward pass, to save memory",
         .on = &training->grad_checkpoint},
        {"--optimizer", "adam|adamw|sgd", "How the adapter follows its gradient (default adam)",
         .text = &training->optimizer},
        {"--learning-rate", "X", "At its highest (default 1e-5)", .real = &training->learning_rate,
         .most = 1e6},
        {"--lr-schedule", "constant|linear|cosine", "How that falls (default constant)",
         .text = &training->lr_schedule},
        {"--warmup", "N", "Updates in which it first rises", .integer = &self.warmup, .most = 1e9},
        {"--decay-steps", "N", "Updates in which it then falls (default: the rest)", .integer = &self.decay,
         .most = 1e9},
        {"--first-learning-rate", "X", "From which it rises (default 0)",
         .real = &training->first_learning_rate, .most = 1e6},
        {"--last-learning-rate", "X", "To which it falls (default 0)", .real = &training->last_learning_rate,
         .most = 1e6},
        {"--weight-decay", "X", "For adamw (default 0.01)", .real = &training->weight_decay, .most = 1e6},
        {"--max-grad-norm", "X", "Clip the gradient to this length", .real = &training->max_grad_norm,
         .most = 1e9},
        {"--no-bias-correction", NULL, "Run Adam as mlx-lm does", .on = &training->no_bias_correction},
        {"--seed", "N", "For the first values and the order of rows (default 0)", .integer = &self.seed,
         .most = 0x1p53},
        {"--no-shuffle", NULL, "Take the rows in the file's order", .on = &training->in_order},
        {"--steps-per-report", "N", "Batches between lines of progress (default 10)",
         .integer = &self.report_period, .least = 1, .most = 1e9},
        {"--steps-per-eval", "N", "Between validations (default 200)", .integer = &self.validation_period,
         .least = 1, .most = 1e9},
        {"--save-every", "N", "Between checkpoints (default 100)", .integer = &self.saving_period, .least = 1,
         .most = 1e9},
        {"--val-batches", "N", "For a validation (default 25; -1 is all)",
         .integer = &self.validation_batches, .least = -1, .most = 1e9},
        {"--test-batches", "N", "For the test (default 500; -1 is all)", .integer = &self.test_batches,
         .least = -1, .most = 1e9},
        {"--split", "auto|data|pipeline", "Data or pipeline parallelism (default: data, if the model fits)",
         .text = &training->split},
        {"--fine-tune-type", "lora|dora|full",
         "Train factors (the default), or the layers themselves; dora is not supported", .text = &self.type},
        {"-c, --config", "FILE", "mlx-lm's YAML file of settings, which flags override",
         .text = &self.config},
        {"--json", NULL, "Print one object with the losses and the speed", .on = &self.json},
        {0},
    };
    struct flag shared[COUNT_OF(SHARED_FLAGS) + 1] = {0};
    for (const struct flag *flag = model_flags_table(&self.model); flag->names; flag++)
        for (size_t i = 0; i < COUNT_OF(SHARED_FLAGS); i++)
            if (strcmp(flag->names, SHARED_FLAGS[i]) == 0)
                shared[i] = *flag;
    const struct usage usage = {
        "lora", "--model MODEL --data FOLDER (--train | --test) [flags]",
        "Fine-tunes on the CPU, and writes an adapter that yoke and mlx-lm load. If a run was\n"
        "interrupted, the same command goes on from its last checkpoint.\n",
        (const struct flag *[]){own, shared, self.model.ranks.table, NULL}, NULL};
    struct arena arena = {0};
    struct words words = {0};
    int status = parse_flags(&usage, argc, argv);
    status = status == KEEP_GOING ? add_config(&self, &usage, argv, &arena, &words) : status;
    status =
        status == KEEP_GOING ? parse_model_flags(&usage, &self.model, (int)words.count, words.items) : status;
    status = status == KEEP_GOING ? check_flags(&self, usage.command) : status;
    self.model.ranks.patience = SAVING_SECONDS;
    status = status == KEEP_GOING ? start_ranks(&self.model.ranks, (int)words.count, words.items) : status;
    status = status == KEEP_GOING ? run(&self) : status;
    free(words.items);
    arena_free(&arena);
    return status;
}
