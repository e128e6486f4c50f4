#include "fetch/weight_message.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Above the largest header of a safetensors file. */
enum { LARGEST_REPLY = 256 << 20 };

struct parcel_head {
    uint32_t kind;
    uint16_t thread;
    uint8_t checked, failed;
    uint32_t count, store;
};

bool write_parcel(struct buffer *message, const struct weight_message *parcel)
{
    struct parcel_head head = {parcel->kind,   (uint16_t)parcel->thread, parcel->checked,
                               parcel->failed, (uint32_t)parcel->count,  (uint32_t)parcel->store};
    buffer_truncate(message, 0);
    return buffer_append(message, &head, sizeof head) &&
           buffer_append(message, parcel->patches, parcel->count * sizeof *parcel->patches) &&
           buffer_append(message, parcel->data, parcel->size);
}

bool read_parcel(const struct buffer *message, struct weight_message *parcel)
{
    struct parcel_head head = {0};
    if (message->size >= sizeof head)
        memcpy(&head, message->data, sizeof head);
    if (head.kind < PARCEL_ASK_BYTES || head.kind > PARCEL_ROUND_END ||
        head.count > (message->size - sizeof head) / sizeof *parcel->patches)
        return failure("a rank sent a message out of turn");
    size_t start = sizeof head + head.count * sizeof *parcel->patches;
    *parcel = (struct weight_message){.kind = head.kind,
                              .store = head.store,
                              .thread = head.thread,
                              .checked = head.checked,
                              .failed = head.failed,
                              .patches = (const void *)(message->data + sizeof head),
                              .count = head.count,
                              .data = message->data + start,
                              .size = message->size - start};
    return true;
}

static bool check_request(const struct store *store, const struct weight_message *request)
{
    bool ok = store && (request->kind == PARCEL_ASK_BYTES || request->kind == PARCEL_KEEP_BYTES) &&
              request->count > 0 && store_check(store, request->patches, request->count);
    uint64_t size = 0;
    for (size_t i = 0; ok && i < request->count; i++)
        ok = request->patches[i].shard == request->patches[0].shard &&
             (size += patch_size(&request->patches[i])) <= LARGEST_REPLY;
    if (ok && request->kind == PARCEL_KEEP_BYTES)
        ok = size == request->size && store->shards[request->patches[0].shard].folder;
    return ok || failure("a rank sent a request for weights that makes no sense");
}

static bool are_checked(const struct shard *shard, const struct byte_region *patches, size_t count)
{
    struct byte_regions found = {0};
    for (size_t i = 0; i < count && shard_find_checked(shard, &patches[i], &found);)
        i++;
    bool checked = patches_size(found.items, found.count) == patches_size(patches, count);
    free(found.items);
    return checked;
}

bool parcel_serve(struct store *store, const struct weight_message *request, struct buffer *reply)
{
    if (!check_request(store, request))
        return false;
    struct shard *shard = &store->shards[request->patches[0].shard];
    bool keeps = request->kind == PARCEL_KEEP_BYTES;
    if (!write_parcel(reply, &(struct weight_message){
                                 .kind = PARCEL_REPLY,
                                 .thread = request->thread,
                                 .checked = !keeps && are_checked(shard, request->patches, request->count)}))
        return false;
    if (keeps)
        return shard_keep(shard, request->patches, request->count, request->data, request->checked);
    for (const struct byte_region *patch = request->patches; patch < request->patches + request->count; patch++) {
        void *data = buffer_extend(reply, patch_size(patch));
        if (!data || !shard_read(shard, patch, data, extent_size(patch->bytes)))
            return false;
    }
    return true;
}

bool parcel_ask_leader(void *group, struct store *store, const struct byte_regions *missing)
{
    struct buffer message = {0};
    bool ok = true;
    for (size_t first = 0, count; ok && first < missing->count; first += count) {
        const struct byte_region *patches = missing->items + first;
        struct shard *shard = &store->shards[patches->shard];
        for (count = 1; first + count < missing->count && patches[count].shard == patches->shard;)
            count++;
        struct weight_message reply;
        /* The leader attends to one rank after another. */
        ok = write_parcel(&message, &(struct weight_message){.kind = PARCEL_ASK_BYTES,
                                                     .store = store->kind,
                                                     .patches = patches,
                                                     .count = count}) &&
             group_send(group, 0, message.data, message.size) &&
             group_receive(group, 0, &message, INFINITY) && read_parcel(&message, &reply) &&
             (reply.size == patches_size(patches, count) ||
              failure("rank 0 sent other bytes than were asked for")) &&
             shard_keep(shard, patches, count, reply.data, reply.checked);
    }
    buffer_free(&message);
    return ok;
}
