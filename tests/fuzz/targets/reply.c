/* Sections: a reply; its form, as JSON that names a syntax; the prompt. */
#include <string.h>

#include "base/random.h"
#include "fuzz/walk.h"
#include "text/output_parser/schema.h"

/* The pieces, with a mark wherever the kind changes. */
struct reading {
    struct buffer parts; /* of a call */
    struct buffer text;
    enum delta_kind kind;
};

static bool read_piece(void *context, const struct output_delta *piece)
{
    struct reading *reading = context;
    require(piece->size > 0 && valid_size((struct span){piece->text, piece->size}) == piece->size);
    if (piece->kind == DELTA_CALL_PART)
        return buffer_append(&reading->parts, piece->text, piece->size);
    if (reading->parts.size) {
        struct span parts = {reading->parts.data, reading->parts.size};
        require(piece->kind > DELTA_ANSWER &&
                span_starts_with((struct span){piece->text, piece->size}, parts));
        buffer_free(&reading->parts);
    }
    if (piece->kind == DELTA_CALL_DROPPED)
        return true;
    if (piece->kind == DELTA_CALL) {
        json_t *arguments = json_parse("the arguments", piece->text, piece->size);
        require(json_is_object(arguments) || strstr(error_message(), "a key with U+0000"));
        json_decref(arguments);
        buffer_print(&reading->text, "\xff%s\xff", piece->name);
    } else if (piece->kind != reading->kind) {
        buffer_print(&reading->text, "\xff%d", piece->kind);
    }
    reading->kind = piece->kind;
    return buffer_append(&reading->text, piece->text, piece->size);
}

/* In pushes of up to `most` bytes, or with 0 in one. */
static bool parse(const struct reply_form *form, struct span reply, size_t most, uint64_t seed,
                  struct reading *reading)
{
    struct output_parser *parser;
    struct reply_form streaming = *form;
    streaming.streams_calls = true;
    bool ok = attempt(parser = output_parser_create(&streaming, read_piece, reading));
    for (size_t at = 0, size; ok && at < reply.size; at += size) {
        size = most ? smaller(1 + random_bits(seed, at) % most, reply.size - at) : reply.size;
        ok = attempt(output_parser_push(parser, reply.data + at, size));
    }
    ok = ok && attempt(output_parser_finish(parser, reply.size % 2));
    buffer_print(&reading->text, "\xff%p", ok ? (const void *)output_parser_stop(parser) : NULL);
    output_parser_free(parser);
    return ok;
}

static bool parse_in_two_paths(const struct reply_form *form, struct span reply, uint64_t seed)
{
    struct reading whole = {0}, cut = {0};
    bool ok = parse(form, reply, 0, 0, &whole);
    require(parse(form, reply, seed % 2 ? 1 : 12, seed, &cut) == ok);
    require(!ok || span_equals((struct span){whole.text.data, whole.text.size},
                               (struct span){cut.text.data, cut.text.size}));
    buffer_free(&whole.text);
    buffer_free(&cut.text);
    return ok;
}

static void parse_constrained(const struct reply_form *form, uint64_t seed)
{
    struct grammar *grammar = NULL;
    struct buffer text = {0};
    if (attempt(reply_grammar(form, &grammar)) && grammar && walk(grammar, seed, &text) && text.size)
        parse_in_two_paths(form, (struct span){text.data, text.size}, seed);
    buffer_free(&text);
    grammar_free(grammar);
}

static struct tool_format syntax_in(const json_t *json)
{
    const struct markup *markup = MARKUPS;
    while (markup[1].name && !json_text_is(json, "syntax", markup->name))
        markup++;
    return (struct tool_format){markup, markup->thinking, json_is_true(json_member(json, "reasons")),
                                .turns = {"<assistant>", "<assistant>"}};
}

bool fuzz_reply(const struct input *input)
{
    json_t *json = section_json(input->sections[1]);
    struct tool_format tool_format = syntax_in(json);
    struct buffer prompt = {.data = (char *)input->sections[2].data, .size = input->sections[2].size};
    struct reply_form form = {.tool_format = json_member(json, "syntax") ? &tool_format : NULL,
                              .prompt = &prompt,
                              .tools = json_member(json, "tools"),
                              .choice = (size_t)json_integer_value(json_member(json, "choice")) % 3,
                              .tool = json_text(json, "tool"),
                              .single_call = json_is_true(json_member(json, "single_call")),
                              .schema = json_member(json, "schema"),
                              .stops = json_member(json, "stops")};
    bool parsed = is_utf8(&prompt) && parse_in_two_paths(&form, input->sections[0], input->seed);
    if (parsed && input->seed % 16 == 0) /* compiling is slow beside parsing */
        parse_constrained(&form, input->seed);
    json_decref(json);
    return parsed;
}
