/* A JSON object, with a member for each kind of message to read. Those of words are nested lists of them. */
#include <stdlib.h>

#include "fetch/weight_message.h"
#include "fuzz/harness.h"
#include "launch/channel.h"
#include "worker/follower.h"
#include "worker/kv_access.h"

enum { FILE_BYTES = 600, FILE_BYTE = 'w' };

/* The first has a recurrent state, and the second a window. */
static const char *const CONFIGS[] = {
    "{\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2, \"linear_num_key_heads\": 1, "
    "\"linear_num_value_heads\": 1, \"linear_key_head_dim\": 4, \"linear_value_head_dim\": 4}",
    "{\"model_type\": \"qwen2\", \"use_sliding_window\": true, \"sliding_window\": 70, "
    "\"max_window_layers\": 1}"};

static struct worker *stage_of(size_t kind)
{
    static struct worker stages[COUNT_OF(CONFIGS)];
    struct worker *worker = &stages[kind];
    if (worker->model)
        return worker;
    json_t *config = json_parse("the config", CONFIGS[kind], strlen(CONFIGS[kind]));
    json_object_update_new(config, json_pack("{si si si si si si si}", "num_hidden_layers", 2, "hidden_size",
                                             8, "vocab_size", 9, "intermediate_size", 8, "head_dim", 8,
                                             "num_attention_heads", 1, "num_key_value_heads", 1));
    worker->capacity = (struct capacity){8, 3, {4, kind * 3}};
    worker->plan = (struct plan){1, 1, {0, 2}, {1}, false};
    require((worker->model = model_open_with(&(struct model_source){"", .random = true}, NULL, config)) &&
            (worker->device = device_create(&(struct device_settings){.threads = 1})) &&
            plan_rank_shard(&worker->plan, worker->model, 0, &worker->rank_shard) &&
            (worker->runners[PART_LAYERS] =
                 runner_create(worker->device, worker->rank_shard.parts,
                               &(struct runner_settings){.program.capacity = worker->capacity})));
    json_decref(config);
    return worker;
}

/* Numbers take `width` bytes each. */
static void flatten(const json_t *value, size_t width, struct buffer *bytes)
{
    if (json_is_integer(value))
        buffer_append(bytes, &(json_int_t){json_integer_value(value)}, width);
    buffer_append(bytes, json_string_value(value), json_string_length(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        flatten(json_array_get(value, i), width, bytes);
}

/* With no spare room, so that reading past its end is seen. */
static struct buffer message_of(const json_t *value, size_t width, size_t zeros)
{
    struct buffer loose = {0};
    flatten(value, width, &loose);
    struct buffer message = {.data = allocate(loose.size + zeros + 1, 1), .size = loose.size + zeros};
    require(message.data && !loose.failed);
    memcpy(message.data, loose.data, loose.size);
    buffer_free(&loose);
    return message;
}

/* A changed count of rows would never fit the tokens, so those are filled up. */
static bool take_step(struct worker *worker, const json_t *value)
{
    bool read = false;
    for (size_t more = 0; !read && more <= worker->capacity.rows; more++) {
        struct buffer message = message_of(value, 4, 4 * more), again = {0};
        struct seq_chunk chunks[8];
        struct step step;
        const float *states;
        read = attempt(read_step(&message, &worker->capacity, 0, chunks, &step, &states));
        if (read)
            require(write_step(&again, message_kind(&message), &step, NULL, 0) &&
                    !memcmp(again.data, message.data, again.size));
        attempt(follower_submit(worker, PART_LAYERS, &message, chunks, &step, false));
        buffer_free(&message);
        buffer_free(&again);
    }
    return read;
}

/* It is tried at every place of the part. */
static bool take_cache_request(struct worker *worker, const json_t *value)
{
    bool writes = json_integer_value(json_array_get(value, 0)) == MESSAGE_WRITE_CACHE;
    size_t records = writes ? (size_t)json_integer_value(json_array_get(value, 2)) % 4096 : 0;
    struct buffer message = message_of(value, 4, records), answer = {0};
    struct cache_request request;
    bool read = attempt(read_cache_request(&message, &worker->capacity, &request)), served = false;
    for (request.place = 0; read && request.place <= worker->rank_shard.parts->count; request.place++) {
        struct buffer moved = {0};
        require(write_cache_request(&moved, &request));
        if (attempt(kv_access_answer(worker, &moved, &answer)))
            require((served = read_records(&answer, request.records ? 0 : request.size)));
        buffer_free(&moved);
    }
    buffer_free(&message);
    buffer_free(&answer);
    return served;
}

/* Whatever is asked, only bytes of the model's one file may come back. */
static bool take_weight_message(struct worker *worker, const json_t *value)
{
    (void)worker;
    char bytes[FILE_BYTES];
    scratch_put("weights", (struct span){memset(bytes, FILE_BYTE, sizeof bytes), sizeof bytes});
    json_t *names = json_pack("{sb}", "weights", true);
    struct store *store = store_of_folder(scratch_folder(), names);
    struct buffer message = message_of(value, 8, 0), answer = {0};
    struct weight_message request, reply;
    bool served = attempt(read_weight_message(&message, &request)) &&
                  attempt(weight_message_serve(store, &request, &answer));
    if (served)
        require(read_weight_message(&answer, &reply) &&
                reply.size == regions_size(request.regions, request.count) &&
                strspn(reply.data, (char[]){FILE_BYTE, 0}) == reply.size);
    buffer_free(&message);
    buffer_free(&answer);
    store_close(store);
    json_decref(names);
    return served;
}

static bool take_plan(struct worker *worker, const json_t *value)
{
    struct plan plan, again;
    size_t ranks = 1 + (json_array_size(json_member(value, "shares")) - 1) % GROUP_MOST_RANKS;
    if (!attempt(plan_from_json(&plan, value, worker->model, ranks)))
        return false;
    json_t *json = plan_to_json(&plan);
    require(plan_from_json(&again, json, worker->model, ranks));
    require(plan.bounds[plan.stages] == worker->model->decoder.layers);
    json_decref(json);
    for (size_t rank = 0; rank < ranks; rank++) {
        struct rank_shard rank_shard;
        attempt(plan_rank_shard(&plan, worker->model, rank, &rank_shard));
        rank_shard_free(&rank_shard);
    }
    return true;
}

static bool take_answer(struct worker *worker, const json_t *value)
{
    struct buffer message = message_of(value, 4, 0);
    json_t *body;
    bool read = attempt(body = message_json(&message));
    cache_bytes((struct footprint[]){kv_memory_from_json(body).footprint},
                (struct capacity[]){capacity_in(body)});
    attempt(read_words(&message, MESSAGE_HEAD, worker->model->decoder.hidden));
    json_decref(body);
    buffer_free(&message);
    return read;
}

/* Gives the frames again as bytes, which arrived so many at a time. */
static bool read_frames(const struct buffer *bytes, size_t piece, struct buffer *frames)
{
    struct channel channel = {0};
    for (size_t at = 0; at < bytes->size; at += piece) {
        buffer_append(&channel.incoming, bytes->data + at, smaller(piece, bytes->size - at));
        for (const struct frame *frame; (frame = channel_next(&channel));) {
            require(frame->kind <= REPORT_FAILED && frame->body.data[frame->body.size] == '\0');
            buffer_append(frames, &(uint8_t){frame->kind}, 1);
            number_encode(buffer_extend(frames, NUMBER_BYTES), frame->body.size);
            buffer_append(frames, frame->body.data, frame->body.size);
        }
    }
    bool ok = !channel.failed;
    channel_free(&channel);
    return ok;
}

static bool take_frames(struct worker *worker, const json_t *value)
{
    (void)worker;
    struct buffer bytes = message_of(value, 1, 0), whole = {0}, cut = {0};
    bool ok = read_frames(&bytes, LARGEST_INPUT, &whole);
    require(read_frames(&bytes, 1, &cut) == ok && cut.size == whole.size);
    require(!cut.size ||
            (!memcmp(cut.data, bytes.data, cut.size) && !memcmp(whole.data, bytes.data, cut.size)));
    buffer_free(&bytes);
    buffer_free(&whole);
    buffer_free(&cut);
    return ok;
}

bool fuzz_wire(const struct input *input)
{
    static const struct {
        const char *key;
        bool (*take)(struct worker *worker, const json_t *value);
    } kinds[] = {{"step", take_step}, {"cache", take_cache_request}, {"weights", take_weight_message},
                 {"plan", take_plan}, {"answer", take_answer},       {"frames", take_frames}};
    json_t *json = section_json(input->sections[0]);
    struct worker *worker = stage_of(json_is_true(json_member(json, "window")));
    bool ok = json;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (json_member(json, kinds[i].key))
            ok = kinds[i].take(worker, json_member(json, kinds[i].key)) && ok;
    json_decref(json);
    return ok;
}
