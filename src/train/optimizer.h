/* SGD, Adam and AdamW, with a schedule for the learning rate, on one flat list of floats. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct optimizer {
    enum { OPTIMIZER_SGD, OPTIMIZER_ADAM, OPTIMIZER_ADAMW } kind;
    enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE } schedule;
    double rate, weight_decay;
    double largest_norm;  /* of the gradient; 0 for no limit */
    size_t warmup, decay; /* updates in which the rate rises from the first, and then may fall to the last */
    double first_rate, last_rate;
    bool biased; /* Adam's means are used as they are, though they start from zero */
};

/* What training keeps for each float. The last two are Adam's. */
enum { STATE_VALUES, STATE_GRADIENT, STATE_MEAN, STATE_SQUARE, STATES };

static inline size_t optimizer_states(const struct optimizer *optimizer)
{
    return optimizer->kind == OPTIMIZER_SGD ? STATE_MEAN : STATES;
}

/* Sets the kind and the schedule: sgd, adam or adamw, and constant, linear or cosine. */
bool optimizer_name(struct optimizer *optimizer, const char *kind, const char *schedule);

/* The sum of the gradient's squares. */
double optimizer_squares(const float *states, size_t count);

/* For the update that follows so many. */
double optimizer_rate(const struct optimizer *optimizer, size_t done);

/* `states` is [optimizer_states][count], and `norm` that of the whole gradient, of which this may be a part.
 * It clears the gradient. */
void optimizer_update(const struct optimizer *optimizer, size_t done, double norm, float *states,
                      size_t count);
