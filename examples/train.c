/* Trains a small network to tell three spirals apart, and saves it.
 *
 *     train spirals.safetensors
 *     yoke launch -n 3 -- train spirals.safetensors
 *
 * Each rank has some of the points, and all make the same updates. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <yoke/array.h>

enum { POINTS = 600, CLASSES = 3, HIDDEN = 32, STEPS = 600, WEIGHTS = 6 };

/* Gives this rank's count. */
static size_t make_points(const yoke_group *group, float points[POINTS][2], float classes[POINTS])
{
    size_t count = 0;
    for (int i = yoke_group_rank(group); i < POINTS; i += yoke_group_size(group), count++) {
        float radius = 0.2f + (float)i / POINTS,
              angle = 6 * radius + 6.2832f * (float)(i % CLASSES) / CLASSES;
        points[count][0] = radius * cosf(angle);
        points[count][1] = radius * sinf(angle);
        classes[count] = (float)(i % CLASSES);
    }
    return count;
}

static bool train(yoke_graph *graph, yoke_group *group, const char *path)
{
    static const char *const names[WEIGHTS] = {"0.weight", "0.bias",   "1.weight",
                                               "1.bias",   "2.weight", "2.bias"};
    static const size_t widths[] = {2, HIDDEN, HIDDEN, CLASSES};
    float points[POINTS][2], classes[POINTS];
    size_t count = make_points(group, points, classes);

    yoke_array *weights[WEIGHTS], *gradients[WEIGHTS];
    yoke_array *x = yoke_array_variable(graph, points[0], YOKE_SHAPE(count, 2));
    for (size_t i = 0; i < WEIGHTS / 2; i++) {
        weights[2 * i] =
            yoke_array_normal(graph, i, 1 / sqrtf((float)widths[i]), YOKE_SHAPE(widths[i], widths[i + 1]));
        weights[2 * i + 1] = yoke_array_variable(graph, NULL, YOKE_SHAPE(widths[i + 1]));
        x = yoke_array_matmul(i ? yoke_array_apply(x, YOKE_SILU) : x, weights[2 * i]);
        x = yoke_array_add(x, weights[2 * i + 1]);
    }
    yoke_array *losses = yoke_array_cross_entropy(x, yoke_array_variable(graph, classes, YOKE_SHAPE(count)));
    yoke_array *share = yoke_array_scale(yoke_array_sum(losses, 0), 1.0f / POINTS);
    yoke_array *loss = yoke_array_all_sum(share, group);
    if (!yoke_array_gradients(share, weights, WEIGHTS, gradients))
        return false;
    for (size_t i = 0; i < WEIGHTS; i++)
        gradients[i] = yoke_array_all_sum(gradients[i], group);

    yoke_optimizer_settings settings;
    yoke_optimizer_defaults(&settings, sizeof settings);
    settings.learning_rate = 0.02;
    settings.schedule = "cosine";
    settings.steps = STEPS;
    yoke_optimizer *optimizer = yoke_optimizer_create(&settings, weights, gradients, WEIGHTS);
    for (int step = 0; step <= STEPS; step++) {
        const float *value = optimizer ? yoke_array_values(loss) : NULL;
        if (value && step % 100 == 0 && yoke_group_rank(group) == 0)
            printf("Step %d: loss %.4f\n", step, *value);
        if (!value || (step < STEPS && !yoke_optimizer_step(optimizer)))
            return false;
    }
    return yoke_group_rank(group) > 0 || yoke_array_save(path, names, weights, WEIGHTS);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s FILE\n", argv[0]);
        return 2;
    }
    yoke_group *group = yoke_group_join(NULL);
    yoke_graph *graph = group ? yoke_graph_create(1) : NULL;
    bool ok = graph && train(graph, group, argv[1]);
    if (!ok)
        fprintf(stderr, "%s\n", yoke_error());
    yoke_graph_free(graph);
    yoke_group_leave(group);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
