#include "worker/kv_access.h"

#include "graph/validate.h"

bool kv_access_serve(const struct worker *worker, const struct cache_request *request, struct buffer *answer)
{
    size_t layers = worker->rank_shard.parts[PART_LAYERS].count;
    enum part_kind kind = request->place < layers ? PART_LAYERS : PART_DRAFT_LAYERS;
    size_t place = request->place - (kind == PART_LAYERS ? 0 : layers);
    const struct subgraph *part = &worker->rank_shard.parts[kind];
    if (!subgraph_check_cache(part, place, &request->chunk))
        return false;
    const yoke_array *array = part->arrays[place];
    if (request->size != entries_of(array, request->chunk.position, request->chunk.count) *
                             cache_heads(array) * device_record_bytes(worker->device, array))
        return failure("its KV cache has another layout than rank 0's; give every rank the same flags");
    void *records = write_records(answer, request->records ? 0 : request->size);
    if (!records)
        return false;
    struct program *program = runner_program(worker->runners[kind]);
    return request->records ? program_write_cache(program, array, &request->chunk, request->records)
                            : program_read_cache(program, array, &request->chunk, records);
}

bool kv_access_answer(const struct worker *worker, const struct buffer *message, struct buffer *answer)
{
    struct cache_request request;
    return read_cache_request(message, &worker->capacity, &request) &&
           kv_access_serve(worker, &request, answer);
}
