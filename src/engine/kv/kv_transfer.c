#include "engine/kv/kv_transfer.h"

#include <math.h>
#include <stdlib.h>

#include "worker/kv_access.h"

/* An operation of some rank, which has a range of the heads of one of the model's. Where there are few heads,
 * several ranks have the same. */
struct kv_holder {
    const yoke_array *whole;
    struct range heads;
    int rank;
    size_t place; /* in the rank's part */
};

static bool add_holdings(struct kv_transfer *transfer, int rank, const struct subgraph *part)
{
    for (size_t place = 0; place < part->count; place++) {
        const yoke_array *array = part->arrays[place];
        size_t heads = cache_heads(array);
        if (heads == 0)
            continue;
        if (!reserve(&transfer->holdings, &transfer->holding_capacity, transfer->holding_count + 1,
                     sizeof *transfer->holdings))
            return false;
        transfer->holdings[transfer->holding_count++] = (struct kv_holder){
            cache_owner(array), {array->first_head, array->first_head + heads}, rank, place};
    }
    return true;
}

bool kv_transfer_open(struct kv_transfer *transfer, struct scheduler *scheduler,
                      const struct sequence *sequence)
{
    struct leader *leader = executor_leader(scheduler->executor);
    *transfer = (struct kv_transfer){.scheduler = scheduler, .sequence = sequence};
    bool ok = scheduler_check(scheduler);
    for (int rank = 0; ok && rank < yoke_group_size(leader->group); rank++) {
        struct rank_shard rank_shard;
        ok = plan_rank_shard(&leader->worker.plan, leader->worker.model, rank, &rank_shard) &&
             add_holdings(transfer, rank, &rank_shard.parts[PART_LAYERS]);
        rank_shard_free(&rank_shard);
    }
    if (!ok)
        return false;
    transfer->open = leader_announce(leader, MESSAGE_OPEN_CACHE);
    scheduler->broken = !transfer->open;
    return transfer->open;
}

bool kv_transfer_close(struct kv_transfer *transfer, bool ok)
{
    char message[ERROR_CAPACITY];
    error_copy(message);
    yoke_group *group = executor_leader(transfer->scheduler->executor)->group;
    for (int rank = 1; transfer->open && rank < yoke_group_size(group); rank++)
        transfer->scheduler->broken |= !send_json(group, rank, MESSAGE_CLOSE_CACHE, json_new_object());
    free(transfer->holdings);
    buffer_free(&transfer->share);
    return ok ? !transfer->scheduler->broken : failure("%s", message);
}

/* The tokens of some of a cache's entries, with only the pages that they are on. */
static struct seq_chunk run_of(const struct kv_transfer *transfer, const yoke_array *array,
                               size_t first_entry, size_t entries)
{
    size_t position = first_entry * cache_stride_of(array), count = entries * cache_stride_of(array);
    const struct sequence *sequence = transfer->sequence;
    struct seq_chunk chunk = {position, count,
                              .slot = sequence->restored
                                          ? sequence->restored
                                          : (size_t)(sequence - transfer->scheduler->sequences)};
    size_t end = divide_up(position + count, PAGE_TOKENS);
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
        const struct page_list *list = &sequence->lists[cache_group];
        size_t first = larger(position / PAGE_TOKENS, list->first);
        chunk.tables[cache_group] =
            list->count && first < end
                ? (struct page_table){first, end - first, list->pages + (first - list->first)}
                : (struct page_table){.first = end};
    }
    return chunk;
}

/* Gives what a rank has read, which is nothing if it was asked to write, or NULL. A write is answered too, so
 * that records never pile up before a slow rank. */
static const void *ask(struct kv_transfer *transfer, int rank, const struct cache_request *request)
{
    struct leader *leader = executor_leader(transfer->scheduler->executor);
    struct buffer *message = &leader->message;
    bool answered = rank == 0 ? kv_access_serve(&leader->worker, request, message)
                              : write_cache_request(message, request) &&
                                    group_send(leader->group, rank, message->data, message->size) &&
                                    group_receive(leader->group, rank, message, INFINITY);
    const void *records = answered ? read_records(message, request->records ? 0 : request->size) : NULL;
    transfer->scheduler->broken = !records;
    return records;
}

static void copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t rows,
                      size_t bytes)
{
    for (size_t row = 0; row < rows; row++)
        memcpy(to + row * to_stride, from + row * from_stride, bytes);
}

bool kv_transfer_read(struct kv_transfer *transfer, const yoke_array *array, size_t position, size_t count,
                      void *records)
{
    size_t record = device_record_bytes(executor_leader(transfer->scheduler->executor)->worker.device, array);
    struct range known = {0}; /* the heads that were read last */
    for (const struct kv_holder *h = transfer->holdings; h < transfer->holdings + transfer->holding_count;
         h++) {
        if (h->whole != array || (h->heads.first >= known.first && h->heads.end <= known.end))
            continue;
        size_t bytes = range_size(h->heads) * record;
        const char *share = ask(
            transfer, h->rank,
            &(struct cache_request){h->place, run_of(transfer, array, position, count), count * bytes, NULL});
        if (!share)
            return false;
        copy_rows((char *)records + h->heads.first * record, cache_heads(array) * record, share, bytes, count,
                  bytes);
        known = h->heads;
    }
    return true;
}

bool kv_transfer_write(struct kv_transfer *transfer, const yoke_array *array, size_t position, size_t count,
                       const void *records)
{
    size_t record = device_record_bytes(executor_leader(transfer->scheduler->executor)->worker.device, array);
    for (const struct kv_holder *h = transfer->holdings; h < transfer->holdings + transfer->holding_count;
         h++) {
        if (h->whole != array)
            continue;
        size_t bytes = range_size(h->heads) * record;
        buffer_truncate(&transfer->share, 0);
        char *share = buffer_extend(&transfer->share, count * bytes);
        if (!share)
            return false;
        copy_rows(share, bytes, (const char *)records + h->heads.first * record, cache_heads(array) * record,
                  count, bytes);
        if (!ask(transfer, h->rank,
                 &(struct cache_request){h->place, run_of(transfer, array, position, count), count * bytes,
                                         share}))
            return false;
    }
    return true;
}
