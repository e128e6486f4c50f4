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
    size_t place; /* as in a cache_request */
    bool speculates;
};

static bool add_holdings(struct kv_transfer *transfer, int rank, const struct subgraph *part,
                         size_t first_place, bool speculates)
{
    for (size_t place = 0; place < part->count; place++) {
        const yoke_array *array = part->arrays[place];
        size_t heads = cache_heads(array);
        if (heads == 0)
            continue;
        if (!reserve(&transfer->holdings, &transfer->holding_capacity, transfer->holding_count + 1,
                     sizeof *transfer->holdings))
            return false;
        transfer->holdings[transfer->holding_count++] =
            (struct kv_holder){cache_owner(array),
                               {array->first_head, array->first_head + heads},
                               rank,
                               first_place + place,
                               speculates};
    }
    return true;
}

static int compare_holders(const void *first, const void *second)
{
    const struct kv_holder *a = first, *b = second;
    if (a->speculates != b->speculates)
        return a->speculates - b->speculates;
    return a->whole == b->whole ? a->rank - b->rank : a->whole->index < b->whole->index ? -1 : 1;
}

bool kv_transfer_create(struct kv_transfer *transfer, struct scheduler *scheduler)
{
    struct leader *leader = executor_leader(scheduler->executor);
    *transfer = (struct kv_transfer){.scheduler = scheduler};
    bool ok = scheduler_check(scheduler);
    for (int rank = 0; ok && rank < yoke_group_size(leader->group); rank++) {
        struct rank_shard rank_shard;
        const struct subgraph *layers = &rank_shard.parts[PART_LAYERS];
        ok = plan_rank_shard(&leader->worker.plan, leader->worker.model, rank, &rank_shard) &&
             add_holdings(transfer, rank, layers, 0, false) &&
             add_holdings(transfer, rank, &rank_shard.parts[PART_DRAFT_LAYERS], layers->count, true);
        rank_shard_free(&rank_shard);
    }
    if (ok && transfer->holding_count)
        qsort(transfer->holdings, transfer->holding_count, sizeof *transfer->holdings, compare_holders);
    return ok;
}

void kv_transfer_free(struct kv_transfer *transfer)
{
    free(transfer->holdings);
    buffer_free(&transfer->share);
    *transfer = (struct kv_transfer){0};
}

bool kv_transfer_open(struct kv_transfer *transfer)
{
    struct scheduler *scheduler = transfer->scheduler;
    struct leader *leader = executor_leader(scheduler->executor);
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
    transfer->open = false;
    return ok ? !transfer->scheduler->broken : failure("%s", message);
}

/* The tokens of some of a cache's entries, with only the pages that they are on. */
static struct seq_chunk run_of(const struct kv_transfer *transfer, const struct sequence *sequence,
                               const yoke_array *array, size_t first_entry, size_t entries)
{
    size_t position = first_entry * cache_stride_of(array), count = entries * cache_stride_of(array);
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

static size_t record_bytes(const struct kv_transfer *transfer, const yoke_array *array)
{
    return device_record_bytes(executor_leader(transfer->scheduler->executor)->worker.device, array);
}

static bool read_chunk(struct kv_transfer *transfer, const yoke_array *array, struct seq_chunk chunk,
                       char *records)
{
    size_t record = record_bytes(transfer, array), count = entries_of(array, chunk.position, chunk.count);
    struct range known = {0}; /* the heads that were read last */
    for (const struct kv_holder *h = transfer->holdings; h < transfer->holdings + transfer->holding_count;
         h++) {
        if (h->whole != array || (h->heads.first >= known.first && h->heads.end <= known.end))
            continue;
        size_t bytes = range_size(h->heads) * record;
        const char *share =
            ask(transfer, h->rank, &(struct cache_request){h->place, chunk, count * bytes, NULL});
        if (!share)
            return false;
        copy_rows(records + h->heads.first * record, cache_heads(array) * record, share, bytes, count, bytes);
        known = h->heads;
    }
    return true;
}

static bool write_chunk(struct kv_transfer *transfer, const yoke_array *array, struct seq_chunk chunk,
                        const char *records)
{
    size_t record = record_bytes(transfer, array), count = entries_of(array, chunk.position, chunk.count);
    for (const struct kv_holder *h = transfer->holdings; h < transfer->holdings + transfer->holding_count;
         h++) {
        if (h->whole != array)
            continue;
        size_t bytes = range_size(h->heads) * record;
        buffer_truncate(&transfer->share, 0);
        char *share = buffer_extend(&transfer->share, count * bytes);
        if (!share)
            return false;
        copy_rows(share, bytes, records + h->heads.first * record, cache_heads(array) * record, count, bytes);
        if (!ask(transfer, h->rank, &(struct cache_request){h->place, chunk, count * bytes, share}))
            return false;
    }
    return true;
}

bool kv_transfer_read(struct kv_transfer *transfer, const struct sequence *sequence, const yoke_array *array,
                      size_t position, size_t count, void *records)
{
    return read_chunk(transfer, array, run_of(transfer, sequence, array, position, count), records);
}

bool kv_transfer_write(struct kv_transfer *transfer, const struct sequence *sequence, const yoke_array *array,
                       size_t position, size_t count, const void *records)
{
    return write_chunk(transfer, array, run_of(transfer, sequence, array, position, count), records);
}

static struct seq_chunk chunk_of_page(const struct pool_page *page)
{
    if (page->pool == POOL_SLOTS)
        return (struct seq_chunk){0, 1, .slot = page->number, .tables = {{.first = 1}, {.first = 1}}};
    struct seq_chunk chunk = {page->index * PAGE_TOKENS, PAGE_TOKENS,
                              .tables = {{.first = page->index + 1}, {.first = page->index + 1}}};
    chunk.tables[page->pool] = (struct page_table){page->index, 1, &page->number};
    return chunk;
}

/* Of a holder's operation, if that is its first holder. */
static size_t bytes_on_page(const struct kv_transfer *transfer, size_t holder, const struct pool_page *page)
{
    const yoke_array *array = transfer->holdings[holder].whole;
    size_t pool = array->operation != OP_KV_WRITE ? POOL_SLOTS
                  : array->kv_cache.window        ? CACHE_GROUP_WINDOW
                                                  : CACHE_GROUP_FULL;
    if (pool != page->pool || (holder > 0 && transfer->holdings[holder - 1].whole == array))
        return 0;
    struct seq_chunk chunk = chunk_of_page(page);
    return entries_of(array, chunk.position, chunk.count) * cache_heads(array) *
           record_bytes(transfer, array);
}

size_t kv_transfer_page_bytes(const struct kv_transfer *transfer, struct pool_page page)
{
    size_t bytes = 0;
    for (size_t holder = 0; holder < transfer->holding_count; holder++)
        bytes += bytes_on_page(transfer, holder, &page);
    return bytes;
}

bool kv_transfer_page(struct kv_transfer *transfer, struct pool_page page, void *records, bool writes)
{
    char *next = records;
    for (size_t holder = 0; holder < transfer->holding_count; holder++) {
        const yoke_array *array = transfer->holdings[holder].whole;
        size_t bytes = bytes_on_page(transfer, holder, &page);
        if (bytes && !(writes ? write_chunk(transfer, array, chunk_of_page(&page), next)
                              : read_chunk(transfer, array, chunk_of_page(&page), next)))
            return false;
        next += bytes;
    }
    return true;
}
