/* Runs a JSON array of jobs from stdin, and prints an array of their results, each of which may be {error}.
 *
 * A job has a `template`'s source, or none for plain text, and the members of a reply_form. Its prompt is
 * `prompt`, or `request` rendered. The result has `syntax` and `prompt`, and then
 * - for a `reply`, whose characters stand for bytes: `readings`, the distinct results of parsing it whole,
 * byte by byte and, unless it is `long`, cut at each byte and at random;
 * - for `walks`, with the tokenizer in the folder of the first argument: that many random `replies` that the
 *   grammar allows, each with its `reading`. Null if there is no grammar. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"
#include "printing.h"
#include "text/masking.h"
#include "text/output_parser/tool_format.h"

enum { RANDOM_CUTS = 16, LONGEST_WALK = 20000 };

/* Pieces of one kind in a row are joined. */
struct reading {
    json_t *pieces;
    enum delta_kind kind;
    struct buffer text, parts;
};

/* Of the job: whether its reply was cut off, and the most bytes of a call that came before the call. */
static bool cut_off;
static size_t most_streamed;

static void end_run(struct reading *reading)
{
    if (reading->text.size)
        json_array_append_new(reading->pieces,
                              json_pack("[ss%]", reading->kind == DELTA_ANSWER ? "answer" : "reasoning",
                                        reading->text.data, reading->text.size));
    buffer_free(&reading->text);
}

static bool read_piece(void *context, const struct output_delta *piece)
{
    struct reading *reading = context;
    if (!piece->size || valid_size((struct span){piece->text, piece->size}) < piece->size)
        return failure("a piece is empty, or not of whole characters");
    if (piece->kind == DELTA_CALL_PART)
        return buffer_append(&reading->parts, piece->text, piece->size);
    if (reading->parts.size) {
        json_t *early = json_parse("the parts", reading->parts.data, reading->parts.size);
        if (early || piece->kind <= DELTA_ANSWER ||
            !span_starts_with((struct span){piece->text, piece->size}, span_of(reading->parts.data)))
            return failure("the parts are not the start of a call: %s", reading->parts.data);
        most_streamed =
            piece->kind == DELTA_CALL ? larger(most_streamed, reading->parts.size) : most_streamed;
        buffer_free(&reading->parts);
    }
    if (piece->kind == DELTA_CALL_DROPPED)
        return true;
    if (piece->kind != reading->kind)
        end_run(reading);
    reading->kind = piece->kind;
    if (piece->kind != DELTA_CALL)
        return buffer_append(&reading->text, piece->text, piece->size);
    return json_array_append_new(reading->pieces,
                                 json_pack("[sss%]", "call", piece->name, piece->text, piece->size)) == 0;
}

/* Pushes `first` bytes, then `most` at a time, or with a `seed` up to that many. */
static json_t *parse(const struct reply_form *form, struct span reply, size_t first, size_t most,
                     uint64_t seed)
{
    struct reading reading = {.pieces = json_new_array()};
    struct reply_form streaming = *form;
    streaming.streams_calls = true;
    struct output_parser *parser = output_parser_create(&streaming, read_piece, &reading);
    bool ok = parser && output_parser_push(parser, reply.data, first);
    for (size_t at = first, size; ok && at < reply.size; at += size) {
        size = seed ? 1 + random_bits(seed, at) % most : most;
        ok = output_parser_push(parser, reply.data + at, size < reply.size - at ? size : reply.size - at);
    }
    bool reasoning = ok && output_parser_reasoning(parser);
    ok = ok && output_parser_finish(parser, cut_off);
    end_run(&reading);
    json_t *result = ok ? json_pack("{sO sO? sb}", "pieces", reading.pieces, "stop",
                                    output_parser_stop(parser), "reasoning", reasoning)
                        : NULL;
    output_parser_free(parser);
    json_decref(reading.pieces);
    return result;
}

static bool add_distinct(json_t *readings, json_t *reading)
{
    if (!json_equal(json_array_get(readings, 0), reading))
        return json_array_append_new(readings, reading) == 0;
    json_decref(reading);
    return true;
}

static bool parse_all_ways(const struct reply_form *form, const json_t *job, json_t *result)
{
    struct span spelled = span_of_json(json_member(job, "reply"));
    struct buffer bytes = {0};
    buffer_append(&bytes, "", 0);
    for (size_t at = 0; at < spelled.size;)
        buffer_append(&bytes, &(char){(char)character_next(spelled, &at)}, 1);
    struct span reply = {bytes.data, bytes.size};
    json_t *readings = json_new_array();
    cut_off = json_member(job, "cut_off");
    most_streamed = 0;
    bool thorough = !json_member(job, "long"),
         ok = add_distinct(readings, parse(form, reply, reply.size, 1, 0)) &&
              add_distinct(readings, parse(form, reply, 0, 1, 0));
    for (size_t cut = 0; ok && thorough && cut < reply.size; cut++)
        ok = add_distinct(readings, parse(form, reply, cut, reply.size, 0));
    for (uint64_t seed = 1; ok && thorough && seed <= RANDOM_CUTS; seed++)
        ok = add_distinct(readings, parse(form, reply, 0, 12, seed));
    json_object_set_new(result, "readings", readings);
    json_object_set_new(result, "streamed", json_integer((json_int_t)most_streamed));
    buffer_free(&bytes);
    return ok;
}

/* The tokenizer's first 256 ids are bytes. Those after them are markup, which walks favour so that they end.
 */
static bool walk(struct matcher *matcher, const struct tokenizer *tokenizer, uint64_t seed,
                 struct buffer *text)
{
    size_t size = tokenizer_size(tokenizer);
    float *logits = calloc(size, sizeof *logits);
    struct detokenizer detokenizer = {.tokenizer = tokenizer};
    bool ok = buffer_append(text, "", 0) && logits;
    for (size_t step = 0; ok; step++) {
        for (size_t id = 0; id < size; id++)
            logits[id] = (id < 256 ? 0.f : 2.5f) - (float)log(-log(random_unit(seed, step * size + id)));
        ok = (step < LONGEST_WALK || failure("the walk does not end: %s", text->data)) &&
             mask_logits(matcher, logits, size);
        int32_t best = 0;
        for (size_t id = 0; id < size; id++)
            best = logits[id] > logits[best] ? (int32_t)id : best;
        if (best == tokenizer_end(tokenizer))
            break;
        ok = ok && matcher_accept(matcher, best) && detokenizer_push(&detokenizer, best, text);
    }
    free(logits);
    return ok && detokenizer_finish(&detokenizer, text);
}

static bool walk_all(const struct reply_form *form, const char *folder, size_t count, json_t *result)
{
    struct tokenizer *tokenizer = tokenizer_load(folder);
    struct tokens stops = {.ids = &(int32_t){tokenizer ? tokenizer_end(tokenizer) : 0}, .count = 1};
    struct token_trie *token_trie =
        tokenizer ? token_trie_create(tokenizer, tokenizer_size(tokenizer), &stops) : NULL;
    struct grammar *grammar = NULL;
    bool ok = token_trie && reply_grammar(form, &grammar);
    json_object_set_new(result, "replies", grammar ? json_new_array() : json_null());
    for (size_t seed = 0; ok && grammar && seed < count; seed++) {
        struct matcher *matcher = matcher_create(grammar, token_trie);
        struct buffer text = {0};
        ok = matcher && walk(matcher, tokenizer, seed, &text) &&
             json_array_append_new(json_member(result, "replies"),
                                   json_pack("{ss% so}", "text", text.data, text.size, "reading",
                                             parse(form, (struct span){text.data, text.size}, 0, 3, 0))) == 0;
        buffer_free(&text);
        matcher_free(matcher);
    }
    grammar_free(grammar);
    token_trie_free(token_trie);
    tokenizer_free(tokenizer);
    return ok;
}

static bool run(const json_t *job, const struct chat_template *chat, const char *folder, json_t *result)
{
    struct buffer prompt = {0};
    struct reply_form form = {.tool_format = chat ? tool_format_of(chat) : NULL,
                              .prompt = &prompt,
                              .tools = json_member(job, "tools"),
                              .choice = json_text_is(job, "choice", "none")       ? TOOLS_NONE
                                        : json_text_is(job, "choice", "required") ? TOOLS_REQUIRED
                                                                                  : TOOLS_AUTO,
                              .tool = json_text(job, "tool"),
                              .single_call = json_is_true(json_member(job, "single_call")),
                              .schema = json_member(job, "schema"),
                              .stops = json_member(job, "stops")};
    const json_t *request = json_member(job, "request"), *walks = json_member(job, "walks");
    json_t *before = json_deep_copy(request);
    bool ok = request ? conversation_render(chat, request, NULL, &prompt) &&
                            (json_equal(request, before) || failure("the request has changed"))
                      : buffer_append_text(&prompt, json_text(job, "prompt") ? json_text(job, "prompt") : "");
    json_object_set_new(result, "syntax",
                        chat ? json_of_text(tool_format_name(form.tool_format)) : json_null());
    json_object_set_new(result, "prompt", json_of_bytes(prompt.data, prompt.size));
    ok = ok && (!json_member(job, "reply") || parse_all_ways(&form, job, result)) &&
         (!walks || walk_all(&form, folder, (size_t)json_integer_value(walks), result));
    json_decref(before);
    buffer_free(&prompt);
    return ok;
}

int main(int count, char **arguments)
{
    json_t *jobs = count == 2 ? json_read("-") : NULL;
    if (!jobs) {
        fprintf(stderr, "%s\n", count == 2 ? error_message() : "usage: tool_reply FOLDER");
        return 1;
    }
    json_t *results = json_new_array();
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *job = json_array_get(jobs, i);
        const char *source = json_text(job, "template");
        struct chat_template *chat = source ? chat_template_load_with(arguments[1], source) : NULL;
        json_t *result = json_new_object();
        if ((source && !chat) || !run(job, chat, arguments[1], result))
            json_object_set_new(result, "error", json_of_text(error_message()));
        json_array_append_new(results, result);
        chat_template_free(chat);
    }
    int status = print_value(results) != 0;
    json_decref(results);
    json_decref(jobs);
    return status;
}
