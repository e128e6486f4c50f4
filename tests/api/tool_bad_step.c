/* tool_bad_step MODEL, on two ranks: rank 0 sends a real follower a step without the first of the pages that
 * its attention reads. Each rank prints its error. */
#include <stdio.h>
#include <stdlib.h>

#include "api/model.h"
#include "worker/protocol.h"

static bool lead(struct leader *leader)
{
    size_t hidden = leader->worker.model->decoder.hidden;
    struct seq_chunk chunk = {
        .position = 100, .count = 1, .wanted = 1, .tables[CACHE_GROUP_FULL] = {1, 1, &(uint32_t){0}}};
    const struct step step = {.tokens = &(int32_t){1}, .chunks = &chunk, .chunk_count = 1, .rows = 1};
    float *states = allocate(hidden, sizeof *states);
    struct buffer message = {0};
    bool ok = states && write_step(&message, MESSAGE_STEP, &step, states, hidden) &&
              group_send(leader->group, 1, message.data, message.size) &&
              group_receive(leader->group, 1, &message, 60);
    buffer_free(&message);
    free(states);
    return ok;
}

int main(int argc, char **argv)
{
    yoke_load_settings settings;
    yoke_load_defaults(&settings, sizeof settings);
    settings.model = argv[argc - 1];
    settings.split = "pipeline";
    yoke_model *model = yoke_load(&settings);
    bool ok = model && (yoke_rank(model) == 0 ? lead(&model->leader) : yoke_follow(model));
    puts(ok ? "accepted" : error_message());
    fflush(stdout);
    yoke_close(model);
    return EXIT_SUCCESS;
}
