/* Gradients, optimisers and files. */
#include <math.h>
#include <stdlib.h>

#include "api/arrays.h"
#include "api/model.h"
#include "graph/gradient.h"
#include "train/optimizer.h"

struct yoke_optimizer {
    struct optimizer optimizer;
    size_t done, items, count;
    float *states;
    struct {
        yoke_array *variable, *gradient;
    } pairs[];
};

bool yoke_array_gradients(yoke_array *result, yoke_array *const *arrays, size_t count, yoke_array **gradients)
{
    if (!arrays_given(arrays, count) || !GIVEN(result, count ? arrays[0] : result))
        return false;
    if (!gradient_record(result, arrays, count, gradients))
        graph_fail(result->graph);
    bool ok = array_result(result);
    for (size_t i = 0; !ok && i < count; i++)
        gradients[i] = NULL;
    return ok;
}

void yoke_optimizer_defaults(yoke_optimizer_settings *settings, size_t size)
{
    const yoke_optimizer_settings defaults = {size, "adam", 1e-3, 0.01, .schedule = "constant"};
    memcpy(memset(settings, 0, size), &defaults, smaller(size, sizeof defaults));
}

static bool read_settings(struct optimizer *optimizer, const yoke_optimizer_settings *given)
{
    yoke_optimizer_settings settings;
    yoke_optimizer_defaults(&settings, sizeof settings);
    if (!api_adopt(&settings, sizeof settings, given))
        return false;
    *optimizer = (struct optimizer){.rate = settings.learning_rate,
                                    .weight_decay = settings.weight_decay,
                                    .largest_norm = settings.largest_norm,
                                    .warmup = settings.warmup,
                                    .decay = settings.steps - settings.warmup};
    return optimizer_name(optimizer, settings.method, settings.schedule) &&
           (isfinite(optimizer->rate + optimizer->weight_decay) ||
            failure("the learning rate or the weight decay is NaN or Inf")) &&
           (optimizer->schedule == SCHEDULE_CONSTANT || settings.steps > settings.warmup ||
            failure("a %s schedule needs more steps than those of its warmup", settings.schedule));
}

yoke_optimizer *yoke_optimizer_create(const yoke_optimizer_settings *settings, yoke_array *const *variables,
                                      yoke_array *const *gradients, size_t count)
{
    struct optimizer optimizer;
    size_t items = 0;
    if (!(count || failure("an optimiser needs variables")) || !arrays_given(variables, count) ||
        !arrays_given(gradients, count) || !GIVEN(variables[0], gradients[0]) ||
        !read_settings(&optimizer, settings))
        return NULL;
    for (size_t i = 0; i < count; items += shape_items(&variables[i++]->shape))
        if (variables[i]->operation != OP_CONSTANT ||
            !shape_equal(&variables[i]->shape, &gradients[i]->shape)) {
            error_set("an optimiser cannot take %s%s and its gradient %s",
                      shape_text(&variables[i]->shape).text,
                      variables[i]->operation == OP_CONSTANT ? "" : ", which is no variable,",
                      shape_text(&gradients[i]->shape).text);
            return NULL;
        }
    struct arena *arena = &variables[0]->graph->arena;
    yoke_optimizer *self = arena_allocate(arena, 1, sizeof *self + count * sizeof *self->pairs);
    float *states = self ? arena_allocate(arena, optimizer_states(&optimizer) * items, sizeof *states) : NULL;
    if (!states)
        return NULL;
    *self = (yoke_optimizer){optimizer, 0, items, count, states};
    for (size_t i = 0; i < count; i++) {
        self->pairs[i].variable = variables[i];
        self->pairs[i].gradient = gradients[i];
    }
    return self;
}

bool yoke_optimizer_step(yoke_optimizer *optimizer)
{
    if (!optimizer)
        return false;
    float *values = optimizer->states, *gradient = values + STATE_GRADIENT * optimizer->items;
    for (size_t i = 0, start = 0, items; i < optimizer->count; i++, start += items) {
        const float *found = yoke_array_values(optimizer->pairs[i].gradient);
        if (!found)
            return false;
        items = yoke_array_items(optimizer->pairs[i].variable);
        memcpy(values + start, optimizer->pairs[i].variable->numbers, items * sizeof *values);
        memcpy(gradient + start, found, items * sizeof *found);
    }
    double squares = optimizer_squares(optimizer->states, optimizer->items);
    if (!isfinite(squares))
        return failure("the gradient of step %zu is NaN or Inf", optimizer->done + 1);
    optimizer_update(&optimizer->optimizer, optimizer->done++, sqrt(squares), optimizer->states,
                     optimizer->items);
    for (size_t i = 0; i < optimizer->count; values += yoke_array_items(optimizer->pairs[i++].variable))
        yoke_array_set(optimizer->pairs[i].variable, values);
    return true;
}

bool yoke_array_save(const char *path, const char *const *names, yoke_array *const *arrays, size_t count)
{
    struct safetensors_writer writer = {0};
    bool ok = count || failure("there are no arrays to save");
    for (size_t i = 0; ok && i < count; i++)
        ok = yoke_array_values(arrays[i]) &&
             (strcmp(names[i], "__metadata__") != 0 || failure("no tensor can be named __metadata__")) &&
             safetensors_declare(&writer, names[i], DTYPE_F32, &arrays[i]->shape, &(uint64_t){0});
    ok = ok && safetensors_begin(&writer, path, "pt");
    for (size_t i = 0, offset = 0, size; ok && i < count; i++, offset += size)
        ok = safetensors_write(&writer, offset, yoke_array_values(arrays[i]),
                               size = yoke_array_items(arrays[i]) * sizeof(float));
    return safetensors_close(&writer, ok);
}

static yoke_array *read_variable(struct graph *graph, const struct tensor *tensor)
{
    float *values;
    if (!dtype_is_float(tensor->dtype))
        return graph_refuse(graph, "%s: tensor %s is %s, and not F32, F16 or BF16", tensor->path,
                            tensor->name, tensor->type);
    yoke_array *variable = array_variable(graph, tensor->shape, &values);
    return values && tensor_read_floats(tensor, 0, shape_items(&tensor->shape), values) ? variable
                                                                                        : graph_fail(graph);
}

yoke_array *yoke_array_load(yoke_graph *graph, const char *path, const char *name)
{
    struct arena arena = {0};
    struct tensors tensors = {0};
    yoke_array *variable = NULL;
    if (graph && safetensors_list(path, &arena, &tensors)) {
        size_t i = 0;
        while (i < tensors.count && strcmp(tensors.items[i].name, name) != 0)
            i++;
        variable =
            array_result(i < tensors.count ? read_variable(graph->graph, &tensors.items[i])
                                           : graph_refuse(graph->graph, "%s has no tensor %s", path, name));
    }
    free(tensors.items);
    arena_free(&arena);
    return variable;
}
