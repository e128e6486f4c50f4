/* Pipeline parallelism's transfers, for inference and training: activations to the next stage, and results or
 * gradients back. `message` is the caller's buffer, which is kept between transfers. */
#pragma once

#include "worker/worker.h"

/* Waits for the stage's layers, and sends the step with their output to a rank of the next stage. */
bool pipeline_send_step(const struct worker *worker, int rank, const struct step *step,
                        struct buffer *message);

/* The same for the last stage, which sends rank 0 only the rows that the step wants. */
bool pipeline_send_result(const struct worker *worker, const struct step *step, struct buffer *message);

/* Sends rows of hidden states, or of their gradients. */
bool pipeline_send_rows(const struct worker *worker, int rank, const float *rows, size_t count,
                        struct buffer *message);

/* Receives what either of the last two sent, into `message`. It gives NULL after a failure or after
 * `seconds`. */
const float *pipeline_receive_rows(const struct worker *worker, int rank, size_t count, double seconds,
                                   struct buffer *message);
