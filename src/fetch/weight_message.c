#include "fetch/weight_message.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Above the largest header of a safetensors file. */
enum { LARGEST_REPLY = 256 << 20 };

struct weight_message_head {
    uint32_t kind;
    uint16_t thread;
    uint8_t checked, failed;
    uint32_t count, store;
};

bool write_weight_message(struct buffer *message, const struct weight_message *weight_message)
{
    struct weight_message_head head = {
        weight_message->kind,   (uint16_t)weight_message->thread, weight_message->checked,
        weight_message->failed, (uint32_t)weight_message->count,  (uint32_t)weight_message->store};
    buffer_truncate(message, 0);
    return buffer_append(message, &head, sizeof head) &&
           buffer_append(message, weight_message->regions,
                         weight_message->count * sizeof *weight_message->regions) &&
           buffer_append(message, weight_message->data, weight_message->size);
}

bool read_weight_message(const struct buffer *message, struct weight_message *weight_message)
{
    struct weight_message_head head = {0};
    if (message->size >= sizeof head)
        memcpy(&head, message->data, sizeof head);
    if (head.kind < WEIGHT_MESSAGE_ASK_BYTES || head.kind > WEIGHT_MESSAGE_ROUND_END ||
        head.count > (message->size - sizeof head) / sizeof *weight_message->regions)
        return failure("a rank sent an unexpected message");
    size_t start = sizeof head + head.count * sizeof *weight_message->regions;
    *weight_message = (struct weight_message){.kind = head.kind,
                                              .store = head.store,
                                              .thread = head.thread,
                                              .checked = head.checked,
                                              .failed = head.failed,
                                              .regions = (const void *)(message->data + sizeof head),
                                              .count = head.count,
                                              .data = message->data + start,
                                              .size = message->size - start};
    return true;
}

static bool check_request(const struct store *store, const struct weight_message *request)
{
    bool ok = store &&
              (request->kind == WEIGHT_MESSAGE_ASK_BYTES || request->kind == WEIGHT_MESSAGE_KEEP_BYTES) &&
              request->count > 0 && store_check(store, request->regions, request->count);
    uint64_t size = 0;
    for (size_t i = 0; ok && i < request->count; i++)
        ok = request->regions[i].shard == request->regions[0].shard &&
             (size += region_size(&request->regions[i])) <= LARGEST_REPLY;
    if (ok && request->kind == WEIGHT_MESSAGE_KEEP_BYTES)
        ok = size == request->size && store->shards[request->regions[0].shard].folder;
    return ok || failure("a rank sent a request for weights that makes no sense");
}

static bool are_checked(const struct shard *shard, const struct byte_region *regions, size_t count)
{
    struct byte_regions found = {0};
    for (size_t i = 0; i < count && shard_find_checked(shard, &regions[i], &found);)
        i++;
    bool checked = regions_size(found.items, found.count) == regions_size(regions, count);
    free(found.items);
    return checked;
}

bool weight_message_serve(struct store *store, const struct weight_message *request, struct buffer *reply)
{
    if (!check_request(store, request))
        return false;
    struct shard *shard = &store->shards[request->regions[0].shard];
    bool keeps = request->kind == WEIGHT_MESSAGE_KEEP_BYTES;
    if (!write_weight_message(reply,
                              &(struct weight_message){
                                  .kind = WEIGHT_MESSAGE_REPLY,
                                  .thread = request->thread,
                                  .checked = !keeps && are_checked(shard, request->regions, request->count)}))
        return false;
    if (keeps)
        return shard_keep(shard, request->regions, request->count, request->data, request->checked);
    for (const struct byte_region *region = request->regions; region < request->regions + request->count;
         region++) {
        void *data = buffer_extend(reply, region_size(region));
        if (!data || !shard_read(shard, region, data, extent_size(region->bytes)))
            return false;
    }
    return true;
}

bool weight_message_ask_leader(void *group, struct store *store, const struct byte_regions *missing)
{
    struct buffer message = {0};
    bool ok = true;
    for (size_t first = 0, count; ok && first < missing->count; first += count) {
        const struct byte_region *regions = missing->items + first;
        struct shard *shard = &store->shards[regions->shard];
        for (count = 1; first + count < missing->count && regions[count].shard == regions->shard;)
            count++;
        struct weight_message reply;
        /* The leader attends to one rank after another. */
        ok = write_weight_message(&message, &(struct weight_message){.kind = WEIGHT_MESSAGE_ASK_BYTES,
                                                                     .store = store->kind,
                                                                     .regions = regions,
                                                                     .count = count}) &&
             group_send(group, 0, message.data, message.size) &&
             group_receive(group, 0, &message, INFINITY) && read_weight_message(&message, &reply) &&
             (reply.size == regions_size(regions, count) ||
              failure("rank 0 sent other bytes than were asked for")) &&
             shard_keep(shard, regions, count, reply.data, reply.checked);
    }
    buffer_free(&message);
    return ok;
}
