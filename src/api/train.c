#include "yoke/train.h"

#include "api/model.h"
#include "base/json.h"
#include "train/training.h"

void yoke_train_defaults(yoke_train_settings *settings, size_t size)
{
    const yoke_train_settings defaults = {
        .size = size,
        .split = "auto",
        .train = true,
        .adapter_path = "adapters",
        .max_seq_length = 2048,
        .num_layers = 16,
        .rank = 8,
        .scale = 20,
        .iterations = 1000,
        .batch_size = 4,
        .grad_accumulation_steps = 1,
        .optimizer = "adam",
        .lr_schedule = "constant",
        .learning_rate = 1e-5,
        .weight_decay = 0.01,
        .steps_per_eval = 200,
        .save_every = 100,
        .val_batches = 25,
        .test_batches = 500,
    };
    memset(settings, 0, size);
    memcpy(settings, &defaults, smaller(size, sizeof defaults));
}

static bool check_settings(const yoke_train_settings *self)
{
    const struct {
        const char *name;
        size_t value, least, most;
    } counts[] = {
        {"max_seq_length", self->max_seq_length, 2, 1 << 20},
        {"num_layers", self->num_layers, 1, SIZE_MAX},
        {"rank", self->rank, 1, 4096},
        {"iterations", self->iterations, 1, 1000000000},
        {"batch_size", self->batch_size, 1, 65536},
        {"grad_accumulation_steps", self->grad_accumulation_steps, 1, 1000000},
        {"steps_per_eval", self->steps_per_eval, 1, SIZE_MAX},
        {"save_every", self->save_every, 1, SIZE_MAX},
    };
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i].value < counts[i].least || counts[i].value > counts[i].most)
            return failure_as(YOKE_INVALID, "%s must be from %zu to %zu", counts[i].name, counts[i].least,
                              counts[i].most);
    if (!self->model || !self->data || !self->adapter_path || !self->optimizer || !self->lr_schedule)
        return failure_as(YOKE_INVALID, "model, data, adapter_path, optimizer and lr_schedule are required");
    if (!self->train && !self->test)
        return failure_as(YOKE_INVALID, "train or test must be set");
    return !self->train || *self->adapter_path ||
           failure_as(YOKE_INVALID, "adapter_path cannot be empty for training");
}

static struct training training_of(const yoke_train_settings *self)
{
    return (struct training){
        .worker = {.model = self->model,
                   .adapter = self->train || !*self->adapter_path ? NULL : self->adapter_path,
                   .quantize = self->quantize,
                   .exceptions = self->quantize_except,
                   .precise = self->precise,
                   .threads = self->threads,
                   .memory_limit = self->memory_limit,
                   .progress = self->on_download,
                   .context = self->context},
        .data = self->data,
        .folder = self->adapter_path,
        .start = self->resume_adapter_file,
        .split = self->split,
        .trains = self->train,
        .tests = self->test,
        .recomputes = self->grad_checkpoint,
        .in_order = self->in_order,
        .seed = self->seed,
        .batch = self->batch_size,
        .iterations = self->iterations,
        .accumulation = self->grad_accumulation_steps,
        .validation_period = self->steps_per_eval,
        .saving_period = self->save_every,
        .batches = {[DATA_VALID] = self->val_batches, [DATA_TEST] = self->test_batches},
        .dataset = {{self->prompt_feature, self->completion_feature, self->chat_feature, self->text_feature},
                    self->max_seq_length,
                    self->mask_prompt},
        .design = {self->full, self->rank, self->num_layers, self->scale, self->keys},
        .optimizer = {.rate = self->learning_rate,
                      .weight_decay = self->weight_decay,
                      .largest_norm = self->max_grad_norm,
                      .warmup = self->warmup,
                      .decay = self->decay_steps,
                      .first_rate = self->first_learning_rate,
                      .last_rate = self->last_learning_rate,
                      .biased = self->no_bias_correction},
        .should_stop = self->should_stop,
        .listener = self->on_event,
        .context = self->context,
    };
}

char *yoke_train(yoke_group *job, const yoke_train_settings *given)
{
    yoke_train_settings settings;
    yoke_train_defaults(&settings, sizeof settings);
    if (!api_adopt(&settings, sizeof settings, given) || !check_settings(&settings))
        return NULL;
    struct training training = training_of(&settings);
    if (!optimizer_name(&training.optimizer, settings.optimizer, settings.lr_schedule)) {
        error_set_code(YOKE_INVALID);
        return NULL;
    }
    json_t *summary = NULL;
    bool ok = training_run(&training, job, &summary);
    char *text = !ok ? NULL : summary ? json_dumps(summary, JSON_COMPACT) : format_text("{}");
    json_decref(summary);
    return text;
}
