#include "train/dataset.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/random.h"
#include "text/output_parser.h"

enum { LARGEST_FILE = 1 << 30 };

struct dataset_reader {
    struct dataset *dataset;
    const struct model *model;
    const struct text_processor *text_processor;
    struct dataset_settings settings;
    struct tokens row;
    struct buffer text;
};

static bool encode_chat(struct dataset_reader *reader, const json_t *request)
{
    buffer_truncate(&reader->text, 0);
    reader->row.count = 0;
    return conversation_render(reader->text_processor->chat, request, NULL, &reader->text) &&
           text_processor_encode(reader->text_processor, reader->text.data, reader->text.size, TEXT_RENDERED,
                                 &reader->row);
}

/* As in mlx-lm, that is as many tokens as the chat has without its last message. */
static bool measure_prompt(struct dataset_reader *reader, json_t *row, size_t *count)
{
    json_t *request = json_copy(row), *messages = json_copy(json_member(row, "messages"));
    size_t last = json_array_size(messages) - 1;
    json_object_set_new(request, "add_generation_prompt",
                        json_boolean(json_text_is(json_array_get(messages, last), "role", "assistant")));
    json_array_remove(messages, last);
    bool ok = json_object_set_new(request, "messages", messages) == 0
                  ? last == 0 || encode_chat(reader, request)
                  : failure("out of memory");
    *count = last ? reader->row.count : 0;
    json_decref(request);
    return ok;
}

static bool encode_text(struct dataset_reader *reader, const json_t *text)
{
    struct tokens *row = &reader->row;
    int32_t end = reader->text_processor->tokenizer ? tokenizer_end(reader->text_processor->tokenizer) : -1;
    end = end < 0 && reader->text_processor->stops.count ? reader->text_processor->stops.ids[0] : end;
    if (reader->settings.mask_prompt)
        return failure("--mask-prompt needs \"messages\", or \"prompt\" and \"completion\"");
    row->count = 0;
    return text_processor_encode(reader->text_processor, json_string_value(text), json_string_length(text),
                                 TEXT_PLAIN, row) &&
           (end < 0 || (row->count && row->ids[row->count - 1] == end) || tokens_append(row, &end, 1));
}

static bool add_row(void *context, json_t *row, bool *enough)
{
    struct dataset_reader *reader = context;
    struct dataset *dataset = reader->dataset;
    const json_t *text = json_member(row, "text");
    size_t prompt = 0;
    *enough = false;
    if (text ? !encode_text(reader, text)
             : (reader->settings.mask_prompt && json_array_size(json_member(row, "messages")) &&
                !measure_prompt(reader, row, &prompt)) ||
                   !encode_chat(reader, row))
        return false;
    struct example example = {dataset->tokens.count, smaller(reader->row.count, reader->settings.longest),
                              larger(prompt, 1)};
    dataset->cut += example.count < reader->row.count;
    if (example.first_target >= example.count) {
        dataset->dropped++;
        return true;
    }
    if (!model_check_tokens(reader->model, reader->row.ids, example.count) ||
        !tokens_append(&dataset->tokens, reader->row.ids, example.count) ||
        !reserve(&dataset->examples, &dataset->capacity, dataset->count + 1, sizeof example))
        return false;
    dataset->examples[dataset->count++] = example;
    return true;
}

bool dataset_read(struct dataset *dataset, const char *path, const struct model *model,
                  const struct text_processor *text_processor, struct dataset_settings settings)
{
    struct dataset_reader reader = {dataset, model, text_processor, .settings = settings};
    struct buffer file = {0};
    bool ok = file_read_text(path, LARGEST_FILE, &file) &&
              samples_visit(path, &file, &settings.columns, add_row, &reader);
    buffer_free(&file);
    buffer_free(&reader.text);
    tokens_free(&reader.row);
    return ok && (dataset->count || !dataset->dropped ||
                  failure("no row of %s has a token to predict among its first %zu", path, settings.longest));
}

void dataset_free(struct dataset *dataset)
{
    tokens_free(&dataset->tokens);
    free(dataset->examples);
}

bool dataset_share(struct dataset *dataset, yoke_group *group)
{
    struct tokens *tokens = &dataset->tokens;
    size_t counts[] = {tokens->count, dataset->count};
    if (!yoke_group_broadcast(group, counts, sizeof counts, 0) ||
        !reserve(&tokens->ids, &tokens->capacity, counts[0], sizeof *tokens->ids) ||
        !reserve(&dataset->examples, &dataset->capacity, counts[1], sizeof *dataset->examples))
        return false;
    tokens->count = counts[0];
    dataset->count = counts[1];
    return dataset->count == 0 ||
           (yoke_group_broadcast(group, tokens->ids, tokens->count * sizeof *tokens->ids, 0) &&
            yoke_group_broadcast(group, dataset->examples, dataset->count * sizeof *dataset->examples, 0));
}

size_t dataset_longest(const struct dataset *dataset)
{
    size_t longest = 0;
    for (size_t i = 0; i < dataset->count; i++)
        longest = larger(longest, dataset->examples[i].count);
    return longest;
}

uint64_t dataset_hash(const struct dataset *dataset)
{
    return hash_bytes(hash_bytes(0, dataset->tokens.ids, dataset->tokens.count * sizeof *dataset->tokens.ids),
                      dataset->examples, dataset->count * sizeof *dataset->examples);
}

void dataset_shuffle(const struct dataset *dataset, uint64_t seed, size_t epoch, size_t *order)
{
    for (size_t i = 0; i < dataset->count; i++) {
        size_t place = random_bits(random_bits(seed, epoch), i) % (i + 1);
        order[i] = place == i ? i : order[place];
        order[place] = i;
    }
}
