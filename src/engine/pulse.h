/* Tells rank 0 which ranks still answer, whatever they compute and however long a step takes. */
#pragma once

#include <jansson.h>

#include "yoke/comm.h"

/* Gives an object with a rank's figures. It runs on the pulse's own thread. */
typedef json_t *pulse_reporter(void *context);

/* The whole job calls it together. */
struct pulse *pulse_start(yoke_group *job, pulse_reporter *report, void *context);
void pulse_stop(struct pulse *pulse); /* takes NULL too */

/* For any thread of rank 0: a list of each rank's latest figures. They also have its `silence` in seconds,
 * and once it is gone the reason as `lost`. */
json_t *pulse_read(struct pulse *pulse);
