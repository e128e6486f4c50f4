/* The adapter in mlx-lm's form, and the checkpoint of an unfinished run. docs/internals/formats.md has its
 * format. Rank 0 has the files, and the tensors pass through it one at a time. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/json.h"
#include "base/random.h"
#include "models/fingerprint.h"
#include "train/trainer.h"

static const char CHECKPOINT[] = "checkpoint.safetensors", CONFIG[] = "adapter_config.json", VERSION[] = "1";

/* What a file has of each parameter, by the ends of the tensors' names. */
static const char *const SUFFIXES[STATES] = {
    [STATE_VALUES] = "", [STATE_MEAN] = ".mean", [STATE_SQUARE] = ".square"};

/* One tensor on its way. */
struct tensor_transfer {
    struct trainer *trainer;
    struct safetensors_writer writer;
    struct tensors tensors;
    uint64_t offset;
    const struct parameter *parameter;
    float *own; /* NULL if this rank does not have it */
    struct buffer name, held, stored;
};

static bool leads(const struct trainer *trainer)
{
    return yoke_group_rank(trainer->job) == 0;
}

/* mlx-lm stores a lone matrix's factors transposed. */
static bool is_transposed(const struct parameter *parameter)
{
    return !parameter->stack && parameter->role <= FACTOR_UP;
}

static struct shape stored_shape(const struct parameter *parameter)
{
    return parameter->stack                  ? SHAPE(parameter->stack, parameter->rows, parameter->columns)
           : parameter->role == WHOLE_VECTOR ? SHAPE(parameter->columns)
           : is_transposed(parameter)        ? SHAPE(parameter->columns, parameter->rows)
                                             : SHAPE(parameter->rows, parameter->columns);
}

static void rearrange(const struct tensor_transfer *transfer, bool inwards)
{
    const struct parameter *parameter = transfer->parameter;
    float *held = (float *)transfer->held.data, *stored = (float *)transfer->stored.data;
    size_t columns = parameter->columns, step = is_transposed(parameter) ? parameter->rows : 1;
    for (size_t row = 0; row < parameter_items(parameter) / columns; row++, held += columns) {
        size_t place = row < parameter->interleaved_rows ? interleaved_row(row, parameter->interleaved) : row;
        float *line = stored + (is_transposed(parameter) ? place : place * columns);
        for (size_t i = 0; i < columns; i++)
            *(inwards ? &held[i] : &line[i * step]) = inwards ? line[i * step] : held[i];
    }
}

static bool each_tensor(struct tensor_transfer *transfer, size_t states,
                        bool (*move)(struct tensor_transfer *))
{
    const struct trainer *trainer = transfer->trainer;
    for (const struct parameter *parameter = trainer_parameters(trainer); parameter;
         parameter = parameter->next)
        for (size_t state = 0; state < states; state++) {
            if (!SUFFIXES[state])
                continue;
            transfer->parameter = parameter;
            transfer->own =
                parameter->values ? parameter->values + state * trainer->stage_graph.parameters : NULL;
            buffer_truncate(&transfer->name, 0);
            buffer_truncate(&transfer->held, 0);
            buffer_truncate(&transfer->stored, 0);
            watchdog_advance(heartbeat_watchdog(trainer->worker.settings->heartbeat));
            if (!buffer_print(&transfer->name, "%s%s%s", trainer->worker.model->mlx_root, parameter->name,
                              SUFFIXES[state]) ||
                !buffer_extend(&transfer->held, parameter_items(parameter) * sizeof(float)) ||
                !buffer_extend(&transfer->stored, transfer->held.size) || !move(transfer))
                return false;
        }
    return true;
}

static void transfer_free(struct tensor_transfer *transfer)
{
    free(transfer->tensors.items);
    buffer_free(&transfer->name);
    buffer_free(&transfer->held);
    buffer_free(&transfer->stored);
}

static bool declare_tensor(struct tensor_transfer *transfer)
{
    struct shape shape = stored_shape(transfer->parameter);
    return safetensors_declare(&transfer->writer, transfer->name.data, DTYPE_F32, &shape, &(uint64_t){0});
}

static bool write_tensor(struct tensor_transfer *transfer)
{
    const struct trainer *trainer = transfer->trainer;
    size_t size = transfer->held.size;
    int owner = 0;
    while (trainer->worker.plan.bounds[owner + 1] <= transfer->parameter->layer)
        owner++;
    if (transfer->own)
        memcpy(transfer->held.data, transfer->own, size);
    if (owner && !yoke_group_broadcast(trainer->job, transfer->held.data, size, owner))
        return false;
    if (!leads(trainer))
        return true;
    rearrange(transfer, false);
    transfer->offset += size;
    return safetensors_write(&transfer->writer, transfer->offset - size, transfer->stored.data, size);
}

static bool read_stored(struct tensor_transfer *transfer)
{
    struct tensor *tensor = tensors_find(&transfer->tensors, tensor_key(transfer->name.data));
    struct shape shape = stored_shape(transfer->parameter);
    if (!tensor)
        return failure("tensor %s is missing", transfer->name.data);
    if (!shape_equal(&tensor->shape, &shape) || !dtype_is_float(tensor->dtype))
        return failure("tensor %s is %s %s, and not floats of shape %s", tensor->name, tensor->type,
                       shape_text(&tensor->shape).text, shape_text(&shape).text);
    tensor->used = true;
    if (!tensor_read_floats(tensor, 0, shape_items(&shape), (float *)transfer->stored.data))
        return false;
    rearrange(transfer, true);
    return true;
}

static bool read_tensor(struct tensor_transfer *transfer)
{
    if ((leads(transfer->trainer) && !read_stored(transfer)) ||
        !yoke_group_broadcast(transfer->trainer->job, transfer->held.data, transfer->held.size, 0))
        return false;
    if (transfer->own)
        memcpy(transfer->own, transfer->held.data, transfer->held.size);
    return true;
}

static bool read_file(struct trainer *trainer, const char *path, size_t states)
{
    struct tensor_transfer transfer = {.trainer = trainer};
    struct tensors *tensors = &transfer.tensors;
    if (leads(trainer) && !(safetensors_list(path, &trainer->arena, tensors) && tensors_sort(tensors))) {
        transfer_free(&transfer);
        return false;
    }
    bool ok = each_tensor(&transfer, states, read_tensor);
    for (size_t i = 0; ok && i < tensors->count; i++)
        ok = tensors->items[i].used || failure("tensor %s has no place", tensors->items[i].name);
    transfer_free(&transfer);
    return ok || !leads(trainer)
               ? ok
               : failure_within("%s does not fit --fine-tune-type, --num-layers, --rank and --keys", path);
}

static json_t *json_of_hash(uint64_t hash)
{
    return json_sprintf("%016" PRIx64, hash);
}

static json_t *json_of_file_hash(const char *path)
{
    char piece[1 << 16];
    struct pinned_file file;
    bool ok = pinned_file_open(&file, path, true);
    uint64_t hash = 0, size = file.status.st_size;
    for (uint64_t at = 0; ok && at < size; at += sizeof piece)
        if ((ok = pinned_file_read(&file, at, piece, smaller(sizeof piece, size - at))))
            hash = hash_bytes(hash, piece, smaller(sizeof piece, size - at));
    pinned_file_close(&file);
    return ok ? json_of_hash(hash) : NULL;
}

/* All that decides where a run goes from a checkpoint, under the names of its flags. */
static json_t *describe_run(const struct trainer *trainer)
{
    const struct training *settings = trainer->settings;
    const struct optimizer *optimizer = &trainer->optimizer;
    struct identity identity;
    if (!model_identify(trainer->worker.model, &identity))
        return NULL;
    json_t *run = json_pack(
        "{s:o, s:[s?, s?], s:o, s:[I, b], s:I, s:I, s:I, s:f, s:[i, f, b], s:[f, i, I, I, f, f], s:f, s:b, "
        "s:O}",
        "--model", json_of_hash(identity.config ^ identity.weights), "--quantize", settings->worker.quantize,
        settings->worker.exceptions, "--data", json_of_hash(dataset_hash(&trainer->data[DATA_TRAIN])),
        "--seed", (json_int_t)settings->seed, settings->in_order, "--batch-size", (json_int_t)settings->batch,
        "--iters", (json_int_t)settings->iterations, "--grad-accumulation-steps",
        (json_int_t)settings->accumulation, "--scale", settings->design.scale, "--optimizer",
        (int)optimizer->kind, optimizer->weight_decay, optimizer->biased, "--learning-rate", optimizer->rate,
        (int)optimizer->schedule, (json_int_t)optimizer->warmup, (json_int_t)optimizer->decay,
        optimizer->first_rate, optimizer->last_rate, "--max-grad-norm", optimizer->largest_norm, "--precise",
        settings->worker.precise, "--resume-adapter-file", trainer->start_hash);
    if (!run)
        error_set("cannot describe the run");
    return run;
}

static bool annotate(struct trainer *trainer, struct safetensors_writer *writer)
{
    json_t *run = describe_run(trainer);
    char *text = run ? json_dumps(run, JSON_COMPACT) : NULL,
         *iteration = format_text("%zu", trainer->iteration);
    bool ok = run && iteration && (text || failure("out of memory")) &&
              safetensors_annotate(writer, "version", VERSION) && safetensors_annotate(writer, "run", text) &&
              safetensors_annotate(writer, "iteration", iteration);
    json_decref(run);
    free(text);
    free(iteration);
    return ok;
}

static bool write_file(struct trainer *trainer, const char *name)
{
    struct tensor_transfer transfer = {.trainer = trainer};
    bool whole = name == CHECKPOINT;
    size_t states = whole ? optimizer_states(&trainer->optimizer) : 1;
    char *path = format_text("%s/%s", trainer->settings->folder, name);
    bool ok =
        path &&
        (!leads(trainer) ||
         (each_tensor(&transfer, states, declare_tensor) && (!whole || annotate(trainer, &transfer.writer)) &&
          safetensors_begin(&transfer.writer, path, whole ? "yoke-training" : "mlx"))) &&
        each_tensor(&transfer, states, write_tensor);
    ok = leads(trainer) ? safetensors_close(&transfer.writer, ok) : ok;
    transfer_free(&transfer);
    free(path);
    return ok;
}

/* The matrices' names within a layer. */
static json_t *list_keys(const struct trainer *trainer)
{
    json_t *keys = json_new_array();
    for (const struct parameter *parameter = trainer_parameters(trainer); parameter;
         parameter = parameter->next) {
        const char *name = strchr(strchr(parameter->name, '.') + 1, '.') + 1;
        json_t *key = json_of_bytes(name, strlen(name) - strlen(".lora_a"));
        size_t i = 0;
        while (i < json_array_size(keys) && !json_equal(json_array_get(keys, i), key))
            i++;
        if (i == json_array_size(keys))
            json_array_append(keys, key);
        json_decref(key);
    }
    return keys;
}

static json_t *make_config(const struct trainer *trainer)
{
    const struct lora_init *design = &trainer->settings->design;
    return json_pack(
        "{s:s, s:o, s:I, s:o}", "fine_tune_type", design->full ? "full" : "lora", "model",
        json_of_text(trainer->worker.settings->model), "num_layers",
        (json_int_t)smaller(design->layers, trainer->worker.model->decoder.layers), "lora_parameters",
        design->full ? json_null()
                     : json_pack("{s:I, s:f, s:f, s:o}", "rank", (json_int_t)design->rank, "scale",
                                 design->scale, "dropout", 0.0, "keys", list_keys(trainer)));
}

static bool write_config(const struct trainer *trainer)
{
    json_t *config = make_config(trainer);
    bool ok = json_write(trainer->settings->folder, CONFIG, config);
    json_decref(config);
    return ok;
}

static bool refuse_adapter(void *folder, const char *path, const char *name)
{
    (void)path;
    return failure("%s holds an adapter already, in %s; choose another --adapter-path, or remove it",
                   (const char *)folder, name);
}

/* One that this run would write, however the model is named. */
static bool has_own_config(const struct trainer *trainer)
{
    json_t *found = json_read_object(trainer->settings->folder, CONFIG, true), *own = make_config(trainer);
    json_object_del(found, "model");
    json_object_del(own, "model");
    bool same = json_equal(found, own);
    json_decref(found);
    json_decref(own);
    return same;
}

static bool remove_checkpoint(const struct trainer *trainer)
{
    char *path = format_text("%s/%s", trainer->settings->folder, CHECKPOINT);
    bool ok = path && (unlink(path) == 0 || errno == ENOENT || system_failure("cannot remove %s", path));
    free(path);
    return ok;
}

bool trainer_save(struct trainer *trainer, bool done)
{
    char *numbered = format_text("%07zu_adapters.safetensors", trainer->iteration);
    bool ok = numbered && (done || write_file(trainer, CHECKPOINT)) &&
              (!leads(trainer) || write_config(trainer)) && write_file(trainer, "adapters.safetensors") &&
              (done || write_file(trainer, numbered)) &&
              (!done || !leads(trainer) || remove_checkpoint(trainer));
    free(numbered);
    if (ok)
        trainer_tell(trainer, (yoke_train_event){YOKE_TRAIN_SAVED, .path = trainer->settings->folder});
    return ok;
}

/* The first release did not record every flag. */
static bool check_run(const struct trainer *trainer, const char *text)
{
    json_t *saved = json_parse("its run", text, strlen(text)), *run = saved ? describe_run(trainer) : NULL,
           *value;
    bool ok = run;
    const char *flag;
    json_object_foreach(run, flag, value)
    {
        ok = ok &&
             (!json_get(saved, flag) || json_equal(value, json_get(saved, flag)) ||
              failure("it is of an unfinished run with another %s; give that run's flags, choose another "
                      "--adapter-path, or remove it",
                      flag));
    }
    json_decref(saved);
    json_decref(run);
    return ok;
}

static bool read_progress(struct trainer *trainer)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", trainer->settings->folder, CHECKPOINT);
    json_t *metadata = safetensors_metadata(path);
    const char *iteration = json_text(metadata, "iteration"), *run = json_text(metadata, "run");
    if (!metadata)
        return false;
    trainer->iteration = iteration ? strtoul(iteration, NULL, 10) : 0;
    bool ok = json_text_is(metadata, "format", "yoke-training") &&
                      json_text_is(metadata, "version", VERSION) && run && trainer->iteration
                  ? check_run(trainer, run)
                  : failure("it is no checkpoint of training, or one of a later yoke");
    json_decref(metadata);
    return ok || failure_within("%s", path);
}

bool trainer_claim_folder(struct trainer *trainer)
{
    const char *folder = trainer->settings->folder, *start = trainer->settings->start;
    if (!(trainer->start_hash = start ? json_of_file_hash(start) : json_null()) || !folder_create(folder))
        return false;
    if (access(folder, W_OK) != 0 || (trainer->folder_lock = open(folder, O_RDONLY | O_CLOEXEC)) < 0)
        return system_failure("cannot write to %s", folder);
    if (flock(trainer->folder_lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return failure("another run is training in %s; choose another --adapter-path", folder);
    if (folder_has(folder, CHECKPOINT)
            ? !read_progress(trainer)
            : !folder_visit(folder, "*adapters.safetensors", refuse_adapter, (void *)folder))
        return false;
    if (folder_has(folder, CONFIG) && !has_own_config(trainer))
        return trainer->iteration
                   ? failure("the unfinished run in %s has another --fine-tune-type, --num-layers, --rank or "
                             "--keys, or another program has "
                             "written there; give that run's flags, or choose another --adapter-path",
                             folder)
                   : refuse_adapter((void *)folder, NULL, CONFIG);
    return folder_visit(folder, "adapter_model.*", refuse_adapter, (void *)folder);
}

/* As in mlx-lm and PEFT, so that a new adapter adds nothing. */
static void draw_values(const struct trainer *trainer)
{
    for (const struct parameter *parameter = trainer_parameters(trainer); parameter;
         parameter = parameter->next) {
        uint64_t seed = hash_bytes(trainer->settings->seed, parameter->name, strlen(parameter->name));
        for (size_t i = 0;
             parameter->values && parameter->role == FACTOR_DOWN && i < parameter_items(parameter); i++)
            parameter->values[i] = (float)((2 * random_unit(seed, i) - 1) / sqrt((double)parameter->columns));
    }
}

static bool copy_values(const struct trainer *trainer)
{
    const struct checkpoint *checkpoint = &trainer->worker.model->checkpoint;
    struct pool *pool = pool_create(trainer->worker.affinity.threads);
    bool ok = pool;
    for (const struct weight *weight = checkpoint->weights; ok && weight; weight = weight->next)
        ok = !weight->parameter || !weight->parameter->values || weight_seed_parameter(weight, pool);
    for (const struct vector *vector = checkpoint->vectors; ok && vector; vector = vector->next)
        ok = !vector->parameter || !vector->parameter->values || vector_seed_parameter(vector);
    pool_free(pool);
    return ok;
}

bool trainer_restore(struct trainer *trainer)
{
    const struct training *settings = trainer->settings;
    char *path = format_text("%s/%s", settings->folder, CHECKPOINT);
    bool ok = path && yoke_group_broadcast(trainer->job, &trainer->iteration, sizeof trainer->iteration, 0);
    if (ok && trainer->iteration && (ok = read_file(trainer, path, optimizer_states(&trainer->optimizer))))
        trainer_tell(trainer, (yoke_train_event){YOKE_TRAIN_RESUMED, .path = path});
    else if (ok && settings->start)
        ok = read_file(trainer, settings->start, 1);
    else if (ok && settings->design.full)
        ok = copy_values(trainer);
    else if (ok)
        draw_values(trainer);
    free(path);
    return ok;
}
