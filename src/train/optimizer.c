#include "train/optimizer.h"

#include <math.h>
#include <string.h>

#include "base/error.h"

static const double MEAN_DECAY = 0.9, SQUARE_DECAY = 0.999;
static const float EPSILON = 1e-8f;

static bool find_name(const char *name, const char *const names[3], int *found)
{
    for (*found = 0; name && *found < 3; ++*found)
        if (strcmp(name, names[*found]) == 0)
            return true;
    return failure("'%s' is not %s, %s or %s", name ? name : "", names[0], names[1], names[2]);
}

bool optimizer_name(struct optimizer *optimizer, const char *kind, const char *schedule)
{
    int found[2];
    if (!find_name(kind, (const char *[]){"sgd", "adam", "adamw"}, &found[0]) ||
        !find_name(schedule, (const char *[]){"constant", "linear", "cosine"}, &found[1]))
        return false;
    optimizer->kind = found[0];
    optimizer->schedule = found[1];
    return true;
}

double optimizer_squares(const float *states, size_t count)
{
    double sum = 0;
    for (const float *gradient = states + STATE_GRADIENT * count; count-- > 0; gradient++)
        sum += (double)*gradient * *gradient;
    return sum;
}

double optimizer_rate(const struct optimizer *optimizer, size_t done)
{
    if (done < optimizer->warmup)
        return optimizer->first_rate +
               (optimizer->rate - optimizer->first_rate) * (double)(done + 1) / (double)optimizer->warmup;
    done -= optimizer->warmup;
    double passed = done < optimizer->decay ? (double)done / (double)optimizer->decay : 1;
    double fallen = optimizer->schedule == SCHEDULE_LINEAR   ? passed
                    : optimizer->schedule == SCHEDULE_COSINE ? (1 - cos(M_PI * passed)) / 2
                                                             : 0;
    return optimizer->rate + fallen * (optimizer->last_rate - optimizer->rate);
}

/* Changes the gradient into the direction that Adam takes. */
static void follow_moments(const struct optimizer *optimizer, size_t done, float *states, size_t count)
{
    float *restrict gradient = states + STATE_GRADIENT * count, *restrict mean = states + STATE_MEAN * count,
                    *restrict square = states + STATE_SQUARE * count;
    double updates = optimizer->biased ? INFINITY : (double)done + 1;
    float mean_gain = (float)(1 / (1 - pow(MEAN_DECAY, updates))),
          square_gain = (float)(1 / (1 - pow(SQUARE_DECAY, updates)));
    for (size_t i = 0; i < count; i++) {
        mean[i] += (float)(1 - MEAN_DECAY) * (gradient[i] - mean[i]);
        square[i] += (float)(1 - SQUARE_DECAY) * (gradient[i] * gradient[i] - square[i]);
        gradient[i] = mean_gain * mean[i] / (sqrtf(square_gain * square[i]) + EPSILON);
    }
}

void optimizer_update(const struct optimizer *optimizer, size_t done, double norm, float *states,
                      size_t count)
{
    float *values = states + STATE_VALUES * count, *gradient = states + STATE_GRADIENT * count;
    if (optimizer->largest_norm > 0 && norm > optimizer->largest_norm) {
        float clipping = (float)(optimizer->largest_norm / norm);
        for (size_t i = 0; i < count; i++)
            gradient[i] *= clipping;
    }
    if (optimizer->kind != OPTIMIZER_SGD)
        follow_moments(optimizer, done, states, count);
    float rate = (float)optimizer_rate(optimizer, done),
          decay = optimizer->kind == OPTIMIZER_ADAMW ? (float)optimizer->weight_decay : 0;
    for (size_t i = 0; i < count; i++)
        values[i] -= rate * (gradient[i] + decay * values[i]);
    memset(gradient, 0, count * sizeof *gradient);
}
