#include "worker/protocol.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"

static void put(struct buffer *message, size_t number)
{
    uint32_t word = number;
    buffer_append(message, &word, sizeof word);
}

static void begin(struct buffer *message, enum message_kind kind)
{
    buffer_truncate(message, 0);
    put(message, kind);
}

struct message_reader {
    const uint32_t *words;
    size_t left;
    bool short_of_words;
};

static struct message_reader reader_of(const struct buffer *message)
{
    return (struct message_reader){(const uint32_t *)message->data, message->size / sizeof(uint32_t), false};
}

static const uint32_t *take_words(struct message_reader *reader, size_t count)
{
    const uint32_t *words = reader->words;
    reader->short_of_words |= count > reader->left;
    if (reader->short_of_words)
        return NULL;
    reader->words += count;
    reader->left -= count;
    return words;
}

static size_t take(struct message_reader *reader)
{
    const uint32_t *word = take_words(reader, 1);
    return word ? *word : 0;
}

enum message_kind message_kind(const struct buffer *message)
{
    struct message_reader reader = reader_of(message);
    return (enum message_kind)take(&reader);
}

bool send_json(yoke_group *group, int peer, enum message_kind kind, json_t *body)
{
    struct buffer message = {0};
    char *text = json_dumps(body, JSON_COMPACT);
    begin(&message, kind);
    bool ok = (text || failure("cannot compose a message for rank %d", peer)) &&
              buffer_append_text(&message, text) && group_send(group, peer, message.data, message.size);
    buffer_free(&message);
    free(text);
    json_decref(body);
    return ok;
}

json_t *message_json(const struct buffer *message)
{
    size_t start = smaller(sizeof(uint32_t), message->size);
    return json_parse("a rank's message", message->data + start, message->size - start);
}

bool send_answer(yoke_group *group, json_t *body)
{
    return body ? send_json(group, 0, MESSAGE_READY, body)
                : send_json(group, 0, MESSAGE_FAILED,
                            json_pack("{s:o}", "error", json_of_text(error_message())));
}

json_t *read_answer(const yoke_group *group, int rank, const struct buffer *message)
{
    json_t *answer = message_json(message);
    if (!answer || message_kind(message) == MESSAGE_READY)
        return answer;
    const char *error = json_text(answer, "error");
    error_set("rank %d on %s: %s", rank, group_host(group, rank), error ? error : "out of turn");
    json_decref(answer);
    return NULL;
}

json_t *with_capacity(json_t *object, const struct capacity *capacity)
{
    json_t *sizes = json_pack("[I, I, I, I]", (json_int_t)capacity->rows, (json_int_t)capacity->slots,
                              (json_int_t)capacity->pages[CACHE_GROUP_FULL],
                              (json_int_t)capacity->pages[CACHE_GROUP_WINDOW]);
    if (json_object_set_new(object, "capacity", sizes) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static void read_sizes(const json_t *object, const char *key, size_t sizes[static 4])
{
    for (size_t i = 0; i < 4; i++)
        sizes[i] = json_integer_value(json_array_get(json_member(object, key), i));
}

struct capacity capacity_in(const json_t *object)
{
    size_t sizes[4];
    read_sizes(object, "capacity", sizes);
    return (struct capacity){
        (uint32_t)sizes[0], (uint32_t)sizes[1], {(uint32_t)sizes[2], (uint32_t)sizes[3]}};
}

json_t *kv_memory_to_json(const struct kv_memory *kv_memory)
{
    const struct footprint *footprint = &kv_memory->footprint;
    return json_pack("{s:[I, I, I, I]}", "room", (json_int_t)kv_memory->bytes,
                     (json_int_t)footprint->page[CACHE_GROUP_FULL],
                     (json_int_t)footprint->page[CACHE_GROUP_WINDOW], (json_int_t)footprint->slot);
}

struct kv_memory kv_memory_from_json(const json_t *object)
{
    size_t sizes[4];
    read_sizes(object, "room", sizes);
    return (struct kv_memory){sizes[0], {.page = {sizes[1], sizes[2]}, .slot = sizes[3]}};
}

static void put_table(struct buffer *message, const struct page_table *table)
{
    put(message, table->first);
    put(message, table->count);
    if (table->count)
        buffer_append(message, table->pages, table->count * sizeof *table->pages);
}

static void put_run(struct buffer *message, const struct seq_chunk *run)
{
    put(message, run->position);
    put(message, run->count);
    put(message, run->wanted);
    put(message, run->slot);
    put(message, run->restored);
    put(message, run->by_token);
    put_table(message, &run->snapshots);
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
        put_table(message, &run->tables[cache_group]);
}

static void put_multimodal(struct buffer *message, const struct step *step, bool for_first_stage)
{
    size_t count = for_first_stage ? step->embeddings.count : 0;
    put(message, step->multimodal != NULL);
    if (!step->multimodal)
        return;
    buffer_append(message, step->multimodal, step->rows * sizeof *step->multimodal);
    put(message, count);
    put(message, step->embeddings.width);
    if (count)
        buffer_append(message, step->embeddings.rows, count * step->embeddings.width * sizeof(float));
}

bool write_step(struct buffer *message, enum message_kind kind, const struct step *step, const float *states,
                size_t width)
{
    begin(message, kind);
    put(message, step->chunk_count);
    for (size_t i = 0; i < step->chunk_count; i++)
        put_run(message, &step->chunks[i]);
    put_multimodal(message, step, !states);
    return buffer_append(message, step->tokens, step->rows * sizeof *step->tokens) &&
           (!states || buffer_append(message, states, step->rows * width * sizeof *states));
}

bool write_words(struct buffer *message, enum message_kind kind, const void *words, size_t count)
{
    begin(message, kind);
    return buffer_append(message, words, count * sizeof(uint32_t));
}

bool write_result(struct buffer *message, const struct step *step, const float *states, size_t width)
{
    begin(message, MESSAGE_RESULT);
    for (const struct seq_chunk *run = step->chunks; run < step->chunks + step->chunk_count; run++) {
        states += run->count * width;
        buffer_append(message, states - run->wanted * width, run->wanted * width * sizeof *states);
    }
    return !message->failed;
}

static bool read_table(struct message_reader *reader, size_t limit, struct page_table *table)
{
    table->first = take(reader);
    table->count = take(reader);
    bool valid = (table->pages = take_words(reader, table->count));
    for (size_t i = 0; valid && i < table->count; i++)
        valid = table->pages[i] < limit;
    return valid;
}

static bool read_run(struct message_reader *reader, const struct capacity *capacity, struct seq_chunk *run)
{
    run->position = take(reader);
    run->count = take(reader);
    run->wanted = take(reader);
    run->slot = take(reader);
    run->restored = take(reader);
    size_t by_token = take(reader);
    run->by_token = by_token;
    bool valid = by_token <= 1 && run->count > 0 && run->wanted <= run->count &&
                 run->slot < capacity->slots && run->restored < capacity->slots &&
                 read_table(reader, capacity->slots, &run->snapshots);
    for (size_t cache_group = 0; valid && cache_group < CACHE_GROUPS; cache_group++) {
        struct page_table *table = &run->tables[cache_group];
        valid = read_table(reader, capacity->pages[cache_group], table) &&
                (!capacity->pages[cache_group] ||
                 table->first + table->count == divide_up(run->position + run->count, PAGE_TOKENS));
    }
    return valid;
}

static const void *take_rest(struct message_reader *reader, bool valid, size_t count)
{
    if (valid && !reader->short_of_words && reader->left == count)
        return reader->words;
    error_set("a rank sent a message that makes no sense");
    return NULL;
}

static bool read_multimodal(struct message_reader *reader, struct step *step)
{
    size_t present = take(reader);
    if (present != 1)
        return present == 0;
    step->multimodal =
        (const void *)take_words(reader, step->rows * sizeof *step->multimodal / sizeof(uint32_t));
    step->embeddings.count = take(reader);
    step->embeddings.width = take(reader);
    step->embeddings.rows =
        (const float *)take_words(reader, step->embeddings.count * step->embeddings.width);
    return true;
}

bool read_step(const struct buffer *message, const struct capacity *capacity, size_t width,
               struct seq_chunk *chunks, struct step *step, const float **states)
{
    struct message_reader reader = reader_of(message);
    size_t kind = take(&reader);
    bool valid = kind == MESSAGE_STEP || kind == MESSAGE_DRAFT_STEP;
    *step = (struct step){.chunk_count = take(&reader), .chunks = chunks};
    valid = valid && step->chunk_count <= capacity->rows;
    for (size_t i = 0; valid && i < step->chunk_count; i++) {
        valid = read_run(&reader, capacity, &chunks[i]);
        step->rows += chunks[i].count;
    }
    valid = valid && read_multimodal(&reader, step);
    step->tokens = (const int32_t *)take_words(&reader, step->rows);
    const void *rest = take_rest(&reader, valid && step->rows <= capacity->rows, step->rows * width);
    *states = width ? rest : NULL;
    return rest;
}

size_t message_words(const struct buffer *message)
{
    return larger(reader_of(message).left, 1) - 1;
}

const void *read_words(const struct buffer *message, enum message_kind kind, size_t count)
{
    struct message_reader reader = reader_of(message);
    bool valid = take(&reader) == kind;
    return take_rest(&reader, valid, count);
}

bool write_cache_request(struct buffer *message, const struct cache_request *request)
{
    begin(message, request->records ? MESSAGE_WRITE_CACHE : MESSAGE_READ_CACHE);
    put(message, request->place);
    put(message, request->size);
    put_run(message, &request->chunk);
    return request->records ? buffer_append(message, request->records, request->size) : !message->failed;
}

/* The rest of a message, which may end within a word. */
static const void *take_bytes(struct message_reader *reader, const struct buffer *message, bool valid,
                              size_t size)
{
    size_t word = sizeof *reader->words;
    return take_rest(reader, valid && message->size % word == size % word, size / word);
}

bool read_cache_request(const struct buffer *message, const struct capacity *capacity,
                        struct cache_request *request)
{
    struct message_reader reader = reader_of(message);
    bool writes = take(&reader) == MESSAGE_WRITE_CACHE;
    request->place = take(&reader);
    request->size = take(&reader);
    bool valid = read_run(&reader, capacity, &request->chunk);
    const void *rest = take_bytes(&reader, message, valid, writes ? request->size : 0);
    request->records = writes ? rest : NULL;
    return rest;
}

void *write_records(struct buffer *message, size_t size)
{
    begin(message, MESSAGE_RECORDS);
    return buffer_extend(message, size);
}

const void *read_records(const struct buffer *message, size_t size)
{
    struct message_reader reader = reader_of(message);
    bool valid = take(&reader) == MESSAGE_RECORDS;
    return take_bytes(&reader, message, valid, size);
}
