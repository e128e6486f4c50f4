/* What a rank measures, and tells of itself. */
#pragma once

#include "worker/worker.h"

/* Measures the device's limits, and starts to count energy and to profile. The whole job calls it together.
 */
bool worker_start_meters(struct worker *worker);

/* What a loaded rank publishes in its heartbeat. */
json_t *worker_figures(const struct worker *worker);

/* Figures for people, once `used` pages and slots were touched. A metered stage adds readings: its `clock`,
 * `limits`, `work` and `energy` so far, and its `profile` since the last report. */
json_t *worker_report(const struct worker *worker, const struct capacity *used);
