#include "text/output_parser/parser.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/output_parser/call.h"
#include "text/output_parser/stops.h"

enum parser_state {
    IN_GAP,       /* where markup may come next, after any blanks */
    IN_MARKUP,    /* which is held until it is whole, or proves to be text */
    IN_REASONING, /* these two give their text as it comes */
    IN_ANSWER,
};

enum parser_event {
    REASONING_OPENS,
    REASONING_CLOSES,
    MESSAGE_OPENS,
    MESSAGE_ENDS,
    CALL,
    CALLS_END,
    NOTHING
};

/* Two patterns in a row, and what they mean. */
struct mark {
    const char *first, *second;
    enum parser_event event;
};

/* How a call that is only its JSON starts. */
static const char INNER_OBJECT[] = "{\"name\"";

struct output_parser {
    struct reply_form form;
    delta_consumer *read; /* NULL while the prompt's end is read */
    void *context;

    struct buffer cut;  /* a character that lacks its end */
    struct buffer text; /* valid UTF-8 */
    size_t start;       /* of what has been neither given nor dropped. Other offsets count from here */
    size_t at;          /* how far that has been looked through */
    bool ended, whole;

    enum parser_state state;
    enum parser_event event; /* of the markup being scanned */
    struct scan scan;
    size_t margin;             /* newlines to drop if they come next */
    bool callable, reasoned;   /* reasoning opens only once, and only first */
    bool addressed;            /* this message's header has passed */
    bool listing, list_called; /* among calls, and one of those was taken */
    size_t calls;
    bool given[2], parted[2]; /* by kind of text: there has been some, and its message has ended */

    /* Calls within reasoning are held. They count only if the reply ends with them, and its reasoning never
     * did. */
    bool lenient; /* about that, and about missing tags */
    bool holding;
    size_t held_calls, unclosed; /* the second is how far the reasoning's end was looked for */

    struct stops stops;
    struct buffer arguments;
    struct buffer streamed; /* of the call being scanned */
    size_t next_part;       /* how long that must be before more of it is streamed */
};

static struct input unread(const struct output_parser *parser)
{
    return (struct input){
        {parser->text.data + parser->start, parser->text.size - parser->start}, parser->ended, parser->whole};
}

static bool emit(struct output_parser *parser, enum delta_kind kind, struct span text, const char *name)
{
    return !text.size || !parser->read ||
           parser->read(parser->context, &(struct output_delta){kind, text.data, text.size, name});
}

static bool emit_passed(struct output_parser *parser)
{
    struct buffer *text = &parser->stops.text;
    size_t size = text->size - parser->stops.held;
    bool ok = emit(parser, DELTA_ANSWER, (struct span){text->data, size}, NULL);
    buffer_remove_front(text, size);
    return ok;
}

static bool break_answer(struct output_parser *parser)
{
    stops_break(&parser->stops);
    return emit_passed(parser);
}

static void drop(struct output_parser *parser, size_t size)
{
    parser->start += size;
    parser->at -= smaller(size, parser->at);
}

static bool give(struct output_parser *parser, enum delta_kind kind, size_t size)
{
    struct span text = span_between(unread(parser).text, 0, size);
    if (!size)
        return true;
    drop(parser, size);
    bool ok = !parser->parted[kind] || emit(parser, kind, span_of("\n\n"), NULL);
    parser->given[kind] = true;
    parser->parted[kind] = false;
    return ok && (kind == DELTA_ANSWER ? stops_pass(&parser->stops, text) && emit_passed(parser)
                                       : emit(parser, kind, text, NULL));
}

/* The marks that may come next. */
static size_t list_marks(const struct output_parser *parser, struct mark *marks)
{
    const struct markup *markup = parser->form.tool_format->markup;
    const struct thinking *thinking = parser->form.tool_format->thinking;
    bool fresh = !parser->given[DELTA_ANSWER] && !parser->calls;
    size_t count = 0;
    if (markup->channels && !parser->holding) {
        marks[count++] = (struct mark){markup->channels->end, "", MESSAGE_ENDS};
        if (!parser->addressed) {
            marks[count++] = (struct mark){CHANNEL_START, "", NOTHING};
            marks[count++] = (struct mark){markup->channels->header, "", MESSAGE_OPENS};
            marks[count++] = (struct mark){CHANNEL_TO "\1" CHANNEL_BODY, "", MESSAGE_OPENS};
        }
    } else if (fresh && !parser->reasoned && !parser->holding) {
        marks[count++] = (struct mark){thinking->open, "", REASONING_OPENS};
        marks[count++] = (struct mark){thinking->close, "", REASONING_CLOSES};
    }
    if (parser->callable) {
        marks[count++] = (struct mark){markup->open, markup->call, CALL};
        if (parser->listing || (markup->bare && fresh))
            marks[count++] = (struct mark){"", markup->call, CALL};
        if (parser->listing) {
            marks[count++] = (struct mark){markup->between, markup->call, CALL};
            marks[count++] = (struct mark){markup->close, "", CALLS_END};
        }
        if (parser->lenient && markup_inner_call(markup))
            marks[count++] = (struct mark){"", markup_inner_call(markup), CALL};
    }
    return count;
}

static bool is_inner_object(const struct markup *markup, const char *pattern)
{
    return pattern == markup_inner_call(markup) && *pattern == SLOT_OBJECT;
}

static struct span word_of(const struct markup *markup, struct mark mark)
{
    struct span word = first_word(mark.first);
    return word.size                              ? word
           : is_inner_object(markup, mark.second) ? span_of(INNER_OBJECT)
                                                  : first_word(mark.second);
}

/* What was held is reasoning after all. */
static void resume_reasoning(struct output_parser *parser)
{
    parser->at = smaller(parser->at, parser->unclosed);
    parser->holding = parser->listing = false;
    parser->state = IN_REASONING;
}

static void end_gap(struct output_parser *parser)
{
    if (parser->holding && parser->held_calls && parser->whole) {
        parser->holding = parser->listing = false;
        parser->reasoned = true;
        parser->at = 0;
    } else if (parser->holding) {
        resume_reasoning(parser);
    } else if (!parser->calls) {
        parser->state = IN_ANSWER;
    }
}

static bool read_gap(struct output_parser *parser)
{
    struct input input = unread(parser);
    parser->at = skip_blanks(input.text, parser->at);
    if (parser->at == input.text.size) {
        if (parser->ended)
            end_gap(parser);
        return true;
    }
    const struct markup *markup = parser->form.tool_format->markup;
    struct mark marks[9];
    bool unsure = false;
    for (size_t i = 0, count = list_marks(parser, marks); i < count; i++) {
        enum match match = input_peek(input, parser->at, word_of(markup, marks[i]));
        unsure |= match == MATCH_MAYBE;
        if (match == MATCH_YES) {
            scan_begin(&parser->scan, markup, marks[i].first, marks[i].second, parser->at);
            parser->scan.lenient = parser->lenient && !is_inner_object(markup, marks[i].second);
            /* JSON without a tag may be an answer, up to its end. */
            parser->next_part = is_inner_object(markup, marks[i].second) ? SIZE_MAX : 0;
            parser->event = marks[i].event;
            parser->state = IN_MARKUP;
            return true;
        }
    }
    if (unsure)
        return true;
    if (parser->calls && !parser->given[DELTA_ANSWER])
        drop(parser, parser->at);
    parser->state = IN_ANSWER;
    if (parser->holding)
        resume_reasoning(parser);
    return true;
}

static bool may_call(const struct output_parser *parser, const char *name)
{
    const struct reply_form *form = &parser->form;
    return name && (!form->tool || strcmp(name, form->tool) == 0) && !(form->single_call && parser->calls);
}

static struct span contents(const struct buffer *buffer)
{
    return (struct span){buffer->data, buffer->size};
}

/* Each part reads the call from its start, so parts grow with it. */
static bool stream_call(struct output_parser *parser)
{
    enum { PARTS_TO_DOUBLE = 256 };
    struct span text = unread(parser).text;
    if (!parser->form.streams_calls || parser->holding || text.size < parser->next_part)
        return true;
    parser->next_part = text.size + text.size / PARTS_TO_DOUBLE;
    const char *name = call_read_start(&parser->scan, text, parser->form.tools, &parser->arguments);
    struct span start = contents(&parser->arguments);
    if (!may_call(parser, name) || start.size <= parser->streamed.size ||
        !span_starts_with(start, contents(&parser->streamed)))
        return true;
    struct span part = span_between(start, parser->streamed.size, start.size);
    return buffer_append(&parser->streamed, part.data, part.size) && break_answer(parser) &&
           emit(parser, DELTA_CALL_PART, part, name);
}

/* Ends the parts that were streamed, which are dropped unless these arguments go on from them. */
static bool end_parts(struct output_parser *parser, struct span arguments)
{
    struct span streamed = contents(&parser->streamed);
    bool ok = !streamed.size || span_starts_with(arguments, streamed) ||
              emit(parser, DELTA_CALL_DROPPED, streamed, NULL);
    buffer_truncate(&parser->streamed, 0);
    return ok;
}

/* A call that cannot be taken is text, but the calls after it still count. */
static bool take_call(struct output_parser *parser)
{
    const struct reply_form *form = &parser->form;
    const char *name = call_read(&parser->scan, unread(parser).text, form->tools, &parser->arguments);
    if (parser->arguments.failed || parser->scan.parameters.failed)
        return failure("out of memory for a tool call");
    parser->listing = true;
    if (parser->holding) {
        parser->held_calls += name != NULL;
        if (!name)
            resume_reasoning(parser);
        return true;
    }
    if (!end_parts(parser, may_call(parser, name) ? contents(&parser->arguments) : span_of("")))
        return false;
    if (!may_call(parser, name)) {
        if (form->tool_format->markup->bare && !parser->calls)
            parser->state = IN_ANSWER; /* it was an answer in JSON */
        return give(parser, DELTA_ANSWER, parser->at);
    }
    parser->calls++;
    parser->list_called = true;
    drop(parser, parser->at);
    return break_answer(parser) && emit(parser, DELTA_CALL, contents(&parser->arguments), name);
}

/* A header that alone names a tool is the start of its call, in whatever order it has its parts. */
static void open_message(struct output_parser *parser)
{
    const struct markup *markup = parser->form.tool_format->markup;
    const struct channels *channels = markup->channels;
    struct input header = {span_between(unread(parser).text, 0, parser->at), true, false};
    const struct span mark = span_of(channels->tool_mark ? channels->tool_mark : ""),
                      ends[] = {span_of(" "), span_of("<")};
    struct text_range name = {0, 0};
    parser->addressed = true;
    if (input_seek(header, &name.start, &mark, 1) != MATCH_YES) {
        if (span_equals(trim_blanks(span_in(header.text, parser->scan.name)), span_of(channels->reasoning)))
            parser->state = IN_REASONING;
        drop(parser, parser->at);
        return;
    }
    name.end = name.start += mark.size;
    input_seek(header, &name.end, ends, COUNT_OF(ends));
    scan_begin(&parser->scan, markup, strchr(markup->call, SLOT_ARGUMENTS), "", parser->at);
    parser->scan.name = name;
    parser->scan.lenient = parser->lenient;
    parser->event = CALL;
    parser->state = parser->callable ? IN_MARKUP : IN_ANSWER;
}

static bool take_markup(struct output_parser *parser)
{
    const struct thinking *thinking = parser->form.tool_format->thinking;
    bool ok = true;
    parser->state = IN_GAP;
    switch (parser->event) {
    case CALL:
        return take_call(parser);
    case CALLS_END:
        if (parser->holding)
            return true;
        ok = parser->list_called || give(parser, DELTA_ANSWER, parser->at);
        parser->listing = parser->list_called = false;
        break;
    case REASONING_OPENS:
        parser->state = IN_REASONING;
        parser->margin = thinking->inside;
        break;
    case REASONING_CLOSES:
        parser->reasoned = true;
        parser->margin = thinking->after;
        break;
    case MESSAGE_OPENS:
        open_message(parser);
        return true;
    case MESSAGE_ENDS:
        parser->addressed = parser->listing = parser->list_called = false;
        memcpy(parser->parted, parser->given, sizeof parser->parted);
        ok = break_answer(parser);
        break;
    case NOTHING:
        break;
    }
    drop(parser, parser->at);
    return ok;
}

static bool read_markup(struct output_parser *parser)
{
    enum match match = scan_run(&parser->scan, unread(parser));
    parser->at = parser->scan.at;
    if (match == MATCH_YES)
        return take_markup(parser);
    if (match == MATCH_MAYBE)
        return parser->event != CALL || stream_call(parser);
    if (parser->holding) {
        resume_reasoning(parser);
        return true;
    }
    parser->state = IN_ANSWER;
    return end_parts(parser, span_of("")) && give(parser, DELTA_ANSWER, parser->at);
}

/* Gives text up to the next of the words, less the newlines that belong to that. */
static bool read_text(struct output_parser *parser, enum delta_kind kind, const struct span *words,
                      size_t count, size_t margin)
{
    struct input input = unread(parser);
    enum match match = input_seek(input, &parser->at, words, count);
    size_t size = parser->at;
    while (match && size && parser->at - size < margin && input.text.data[size - 1] == '\n')
        size--;
    if (match == MATCH_YES)
        parser->state = IN_GAP;
    return give(parser, kind, size);
}

static bool read_reasoning(struct output_parser *parser)
{
    const struct thinking *thinking = parser->form.tool_format->thinking;
    const struct markup *markup = parser->form.tool_format->markup;
    struct span words[] = {span_of(thinking->close), markup_opener(markup)};
    bool may_hold = parser->lenient && parser->callable;
    struct input input = unread(parser);
    enum match match = input_seek(input, &parser->at, words, 1 + may_hold);
    bool closes = input_peek(input, parser->at, words[0]) == MATCH_YES;
    parser->holding = match == MATCH_YES && !closes;
    bool ok = read_text(parser, DELTA_REASONING, words, 1 + may_hold,
                        closes || !may_hold ? thinking->inside : larger(thinking->inside, markup->lead));
    parser->held_calls = 0;
    parser->unclosed = parser->at;
    return ok;
}

/* An answer that has a schema is one JSON value, whatever its strings spell. */
static bool read_answer(struct output_parser *parser)
{
    const struct markup *markup =
        parser->form.tool_format && !parser->form.schema ? parser->form.tool_format->markup : NULL;
    struct span words[3];
    size_t count = 0;
    if (markup && markup->channels)
        words[count++] = span_of(markup->channels->end);
    if (markup && parser->callable)
        words[count++] = markup_opener(markup);
    if (markup && parser->callable && parser->lenient && markup_inner_call(markup))
        words[count++] = word_of(markup, (struct mark){"", markup_inner_call(markup), CALL});
    parser->listing = parser->list_called = false;
    parser->addressed = true;
    return read_text(parser, DELTA_ANSWER, words, count, markup && parser->callable ? markup->lead : 0);
}

/* An unfinished call must not hide the end of the reasoning that it is in. */
static void watch_reasoning_end(struct output_parser *parser)
{
    struct span close = span_of(parser->form.tool_format->thinking->close);
    if (input_seek(unread(parser), &parser->unclosed, &close, 1) != MATCH_YES)
        return;
    parser->at = parser->unclosed;
    resume_reasoning(parser);
}

/* Reads until a turn changes nothing. */
static bool read_on(struct output_parser *parser)
{
    static bool (*const readers[])(struct output_parser *) = {[IN_GAP] = read_gap,
                                                              [IN_MARKUP] = read_markup,
                                                              [IN_REASONING] = read_reasoning,
                                                              [IN_ANSWER] = read_answer};
    bool ok = true, moved = true;
    while (ok && moved && !parser->stops.found) {
        for (; parser->margin && parser->start < parser->text.size; parser->margin--)
            parser->start += parser->text.data[parser->start] == '\n';
        if (parser->holding)
            watch_reasoning_end(parser);
        enum parser_state state = parser->state;
        enum parser_event event = parser->event;
        bool holding = parser->holding;
        ok = readers[state](parser);
        moved = parser->state != state || parser->event != event || parser->holding != holding;
    }
    buffer_remove_front(&parser->text, parser->start);
    parser->start = 0;
    return ok;
}

/* Whether more bytes could make a character of these. */
static bool is_cut(struct span bytes)
{
    unsigned char lead = bytes.data[0];
    bool cut = bytes.size < (lead >= 0xf0 ? 4u : lead >= 0xe0 ? 3u : lead >= 0xc0 ? 2u : 1u);
    for (size_t i = 1; cut && i < bytes.size; i++)
        cut = (bytes.data[i] & 0xc0) == 0x80;
    return cut;
}

/* Adds whole characters to the text, and U+FFFD for each byte that belongs to none. */
static bool add_bytes(struct output_parser *parser, const char *bytes, size_t size)
{
    if (!buffer_append(&parser->cut, bytes, size))
        return false;
    struct span rest = {parser->cut.data, parser->cut.size};
    for (;;) {
        size_t valid = valid_size(rest);
        buffer_append(&parser->text, rest.data, valid);
        rest = span_between(rest, valid, rest.size);
        if (!rest.size || (!parser->ended && is_cut(rest)))
            break;
        buffer_append_text(&parser->text, "\xef\xbf\xbd");
        rest = span_between(rest, 1, rest.size);
    }
    buffer_remove_front(&parser->cut, parser->cut.size - rest.size);
    return !parser->text.failed;
}

bool output_parser_push(struct output_parser *parser, const char *text, size_t size)
{
    return parser->stops.found || (add_bytes(parser, text, size) && read_on(parser));
}

bool output_parser_finish(struct output_parser *parser, bool cut_off)
{
    parser->whole = !cut_off;
    parser->ended = true;
    return output_parser_push(parser, "", 0) && break_answer(parser);
}

/* Where `word` last starts in `text`, or SIZE_MAX. */
static size_t find_last(struct span text, struct span word)
{
    for (size_t at = text.size; word.size && at-- > 0;)
        if (text.data[at] == word.data[0] && span_starts_with(span_between(text, at, text.size), word))
            return at;
    return SIZE_MAX;
}

/* The part of the reply that the prompt has written. */
static struct span begun_reply(const struct tool_format *tool_format, struct span prompt)
{
    struct span trimmed = trim_blanks(prompt);
    struct span markers[] = {span_of(tool_format->thinking->open), span_of(tool_format->thinking->close)};
    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        size_t at = trimmed.size - smaller(markers[i].size, trimmed.size);
        if (span_equals(span_between(trimmed, at, trimmed.size), markers[i]))
            return span_between(prompt, trimmed.data + at - prompt.data, prompt.size);
    }
    size_t start = 0;
    for (size_t i = 0; i < COUNT_OF(tool_format->turns); i++) {
        size_t at = find_last(prompt, span_of(tool_format->turns[i]));
        start = at == SIZE_MAX ? start : larger(start, at + strlen(tool_format->turns[i]));
    }
    return span_between(prompt, start ? start : prompt.size, prompt.size);
}

/* Reads that part for the state that it leaves, and gives none of it. */
static bool read_prompt(struct output_parser *parser)
{
    const struct buffer *prompt = parser->form.prompt;
    if (!parser->form.tool_format || !prompt || !prompt->size)
        return true;
    struct span begun = begun_reply(parser->form.tool_format, (struct span){prompt->data, prompt->size});
    if (!output_parser_push(parser, begun.data, begun.size))
        return false;
    buffer_truncate(&parser->text, 0);
    buffer_truncate(&parser->cut, 0);
    parser->at = 0;
    if (parser->state == IN_MARKUP)
        parser->state = IN_ANSWER;
    return true;
}

struct output_parser *output_parser_create(const struct reply_form *form, delta_consumer *read, void *context)
{
    struct output_parser *parser = allocate(1, sizeof *parser);
    if (!parser)
        return NULL;
    parser->form = *form;
    parser->state = form->tool_format ? IN_GAP : IN_ANSWER;
    if (!read_prompt(parser) || !stops_set(&parser->stops, form->stops)) {
        output_parser_free(parser);
        return NULL;
    }
    parser->callable = json_array_size(form->tools) && form->choice != TOOLS_NONE;
    parser->lenient = reply_is_free(form);
    parser->read = read;
    parser->context = context;
    return parser;
}

void output_parser_free(struct output_parser *parser)
{
    if (!parser)
        return;
    buffer_free(&parser->cut);
    buffer_free(&parser->text);
    buffer_free(&parser->scan.parameters);
    buffer_free(&parser->arguments);
    buffer_free(&parser->streamed);
    stops_free(&parser->stops);
    deallocate(parser);
}

const json_t *output_parser_stop(const struct output_parser *parser)
{
    return parser->stops.found;
}

bool output_parser_reasoning(const struct output_parser *parser)
{
    return parser->state == IN_REASONING || parser->holding;
}

bool reply_start_of(const struct reply_form *form, enum reply_start *start)
{
    struct output_parser *parser = output_parser_create(form, NULL, NULL);
    if (!parser)
        return false;
    *start = parser->state == IN_REASONING                     ? START_REASONING
             : parser->state == IN_ANSWER || parser->addressed ? START_ANSWER
             : parser->reasoned                                ? START_REASONED
                                                               : START_FRESH;
    output_parser_free(parser);
    return true;
}
