/* The part of a request that is about the inputs of an embedding model or a reranker. */
#include "base/json_fields.h"
#include "engine/engine.h"

/* What is the same for a request's inputs. */
struct input_reader {
    struct request_params *params;
    const struct text_processor *text_processor;
    const struct pooling *pooling;
    bool truncates;
};

/* One of the model's prompts, which is a text to put before an input. `*prompt` is NULL for none. */
static bool find_prompt(const struct input_reader *reader, const char *name, const char **prompt)
{
    name = name ? name : reader->pooling->default_prompt;
    *prompt = name ? json_text(reader->pooling->prompts, name) : NULL;
    return !name || *prompt || failure("the model has no prompt named '%.80s'", name);
}

/* The first of these names, which end with NULL, that the model has a prompt for. */
static const char *known_name(const struct input_reader *reader, const char *const *names)
{
    while (*names && !json_text(reader->pooling->prompts, *names))
        names++;
    return *names;
}

/* `second` is NULL unless the input is a pair. */
static bool encode_templated(const struct input_reader *reader, const char *prompt, json_t *first,
                             json_t *second, struct tokens *tokens)
{
    json_t *request =
        json_pack("{s:[o*, {s:s, s:O}, o*], s:b}", "messages",
                  prompt && *prompt ? json_pack("{s:s, s:s}", "role", "system", "content", prompt) : NULL,
                  "role", second ? "query" : "user", "content", first,
                  second ? json_pack("{s:s, s:O}", "role", "document", "content", second) : NULL,
                  "add_generation_prompt", reader->pooling->adds_generation_prompt);
    struct buffer text = {0};
    bool ok = (request || failure("out of memory")) &&
              chat_template_render(reader->text_processor->chat, request, &text) &&
              params_encode_prompt(reader->params, reader->text_processor, text.data, text.size,
                                   TEXT_RENDERED, tokens);
    buffer_free(&text);
    json_decref(request);
    return ok;
}

static bool encode_fragment(const struct input_reader *reader, const char *prompt, const json_t *input,
                            struct tokens *tokens)
{
    struct buffer text = {0};
    bool whole, keeps_end = reader->pooling->truncates_left;
    bool ok =
        buffer_append_text(&text, prompt ? prompt : "") &&
        buffer_append(&text, json_string_value(input), json_string_length(input)) &&
        text_processor_encode_prompt(reader->text_processor, text.data, text.size, TEXT_FRAGMENT,
                                     keeps_end ? INT32_MAX : reader->pooling->max_tokens, tokens, &whole);
    buffer_free(&text);
    return ok;
}

static void truncate_to(const struct input_reader *reader, struct tokens *tokens, size_t count)
{
    if (reader->pooling->truncates_left && count < tokens->count)
        memmove(tokens->ids, tokens->ids + tokens->count - count, count * sizeof *tokens->ids);
    tokens->count = smaller(tokens->count, count);
}

/* As the tokenizers library's `longest_first`: the shorter text keeps up to half of the room. */
static void truncate_texts(const struct input_reader *reader, struct tokens texts[2], size_t room)
{
    size_t longer = texts[0].count <= texts[1].count;
    truncate_to(reader, &texts[!longer], room / 2);
    truncate_to(reader, &texts[longer], room - texts[!longer].count);
}

static bool encode_plain(const struct input_reader *reader, const char *prompt, const json_t *first,
                         const json_t *second, size_t index)
{
    const struct special_tokens *special =
        tokenizer_special_tokens(reader->text_processor->tokenizer, second);
    struct tokens texts[2] = {0}, *tokens = &reader->params->prompts[index];
    bool ok = special && encode_fragment(reader, prompt, first, &texts[0]) &&
              (!second || encode_fragment(reader, NULL, second, &texts[1]));
    if (ok && reader->truncates) {
        size_t added = special->before.count + special->between.count + special->after.count;
        truncate_texts(reader, texts, larger(reader->pooling->max_tokens, added) - added);
    }
    if (ok && special->has_types)
        reader->params->second_segments[index] = special->before.count + texts[0].count + special->untyped;
    for (size_t i = 0; ok && i < 5; i++) {
        const struct tokens *part = (const struct tokens *[]){&special->before, &texts[0], &special->between,
                                                              &texts[1], &special->after}[i];
        ok = tokens_append(tokens, part->ids, part->count);
    }
    tokens_free(&texts[0]);
    tokens_free(&texts[1]);
    return ok;
}

static bool read_input(const struct input_reader *reader, const char *prompt, json_t *first, json_t *second,
                       size_t index)
{
    struct tokens *tokens = &reader->params->prompts[index];
    size_t most = reader->pooling->max_tokens;
    if (json_is_array(first)) {
        if (!params_read_token_ids(first, "input", reader->text_processor->vocabulary, tokens))
            return false;
        if (reader->truncates)
            truncate_to(reader, tokens, most);
    } else if (reader->pooling->templated ? !encode_templated(reader, prompt, first, second, tokens)
                                          : !encode_plain(reader, prompt, first, second, index)) {
        return false;
    }
    if (tokens->count == 0)
        return failure("input %zu is empty", index);
    return tokens->count <= most ||
           failure_as(YOKE_CONTEXT_LENGTH, "input %zu is too long: the maximum context length is %zu tokens",
                      index, most);
}

/* `extra` prompts come before the inputs. */
static bool start_reading(struct input_reader *reader, struct request_params *params,
                          const struct engine *engine, size_t inputs, size_t extra)
{
    *reader = (struct input_reader){params, engine->text_processor, &engine->model->pooling, true};
    params->pooled_model = engine->model;
    params->copies = 1;
    params->dimensions = reader->pooling->score ? 1 : engine->model->decoder.hidden;
    params->normalizes = reader->pooling->normalizes;
    if (inputs < 1 || inputs > YOKE_MAX_INPUTS)
        return failure("there are %zu inputs, but a request takes from 1 to %d", inputs, YOKE_MAX_INPUTS);
    return field_is(params->body, "model", JSON_STRING) &&
           field_is(params->body, "prompt_name", JSON_STRING) &&
           field_truth(params->body, "truncate", &reader->truncates) &&
           params_make_prompts(params, inputs + extra) &&
           (params->second_segments = allocate(inputs + extra, sizeof *params->second_segments));
}

bool params_read_embedding(struct request_params *params, const struct engine *engine)
{
    json_t *given = json_member(params->body, "input");
    bool several = json_is_array(given) && !json_is_number(json_array_get(given, 0));
    size_t count = several ? json_array_size(given) : 1;
    struct input_reader reader;
    const char *prompt;
    if (!start_reading(&reader, params, engine, count, 0) ||
        !field_count(params->body, "dimensions", 1, params->dimensions, &params->dimensions) ||
        !field_truth(params->body, "normalize", &params->normalizes) ||
        !find_prompt(&reader, json_text(params->body, "prompt_name"), &prompt))
        return false;
    for (size_t i = 0; i < count; i++) {
        json_t *input = several ? json_array_get(given, i) : given;
        if (!json_is_string(input) && !json_is_array(input))
            return failure("input is required, as a string, token ids, or an array of either");
        if (!read_input(&reader, prompt, input, NULL, i))
            return false;
    }
    return true;
}

/* Cohere's and Jina's clients may wrap a document in an object. */
static json_t *document_at(const json_t *documents, size_t index)
{
    json_t *document = json_array_get(documents, index);
    document = json_is_object(document) ? json_member(document, "text") : document;
    if (!json_is_string(document))
        error_set("documents: item %zu is neither a string nor an object with `text`", index);
    return json_is_string(document) ? document : NULL;
}

/* An embedding model gets the query and each document apart, with the prompts that it has for them. */
static bool read_apart(struct input_reader *reader, json_t *query, const json_t *documents)
{
    static const char *const query_names[] = {"query", NULL}, *const document_names[] = {
                                                                  "document", "passage", "corpus", NULL};
    const char *chosen = json_text(reader->params->body, "prompt_name"), *prompt;
    reader->params->normalizes = true;
    bool ok = find_prompt(reader, chosen ? chosen : known_name(reader, query_names), &prompt) &&
              read_input(reader, prompt, query, NULL, 0) &&
              find_prompt(reader, known_name(reader, document_names), &prompt);
    for (size_t i = 0; ok && i < json_array_size(documents); i++)
        ok = document_at(documents, i) && read_input(reader, prompt, document_at(documents, i), NULL, 1 + i);
    return ok;
}

bool params_read_rerank(struct request_params *params, const struct engine *engine)
{
    json_t *query = json_member(params->body, "query"), *documents = json_member(params->body, "documents");
    bool takes_pairs = engine->model->pooling.score;
    struct input_reader reader;
    const char *prompt;
    if (!field_needed(params->body, "query", JSON_STRING) ||
        !field_needed(params->body, "documents", JSON_ARRAY) ||
        !start_reading(&reader, params, engine, json_array_size(documents), !takes_pairs))
        return false;
    if (!takes_pairs)
        return read_apart(&reader, query, documents);
    bool ok = find_prompt(&reader, json_text(params->body, "prompt_name"), &prompt);
    for (size_t i = 0; ok && i < json_array_size(documents); i++)
        ok = document_at(documents, i) && read_input(&reader, prompt, query, document_at(documents, i), i);
    return ok;
}
