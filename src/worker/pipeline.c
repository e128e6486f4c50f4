#include "worker/pipeline.h"

#include "worker/protocol.h"

static bool send_message(const struct worker *worker, int rank, const struct buffer *message)
{
    return group_send(worker->job, rank, message->data, message->size);
}

bool pipeline_send_step(const struct worker *worker, int rank, const struct step *step,
                        struct buffer *message)
{
    const float *states = runner_output(worker->runners[PART_LAYERS]);
    return states &&
           write_step(message, MESSAGE_STEP, step, states, worker_output_width(worker, PART_LAYERS)) &&
           send_message(worker, rank, message);
}

bool pipeline_send_result(const struct worker *worker, const struct step *step, struct buffer *message)
{
    const float *states = runner_output(worker->runners[PART_LAYERS]);
    return states && write_result(message, step, states, worker_output_width(worker, PART_LAYERS)) &&
           send_message(worker, 0, message);
}

bool pipeline_send_rows(const struct worker *worker, int rank, const float *rows, size_t count,
                        struct buffer *message)
{
    return write_words(message, MESSAGE_RESULT, rows, count * worker->model->decoder.state_width) &&
           send_message(worker, rank, message);
}

const float *pipeline_receive_rows(const struct worker *worker, int rank, size_t count, double seconds,
                                   struct buffer *message)
{
    if (!group_receive(worker->job, rank, message, seconds))
        return NULL;
    return read_words(message, MESSAGE_RESULT, count * worker->model->decoder.state_width);
}
