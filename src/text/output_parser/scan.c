#include "text/output_parser/scan.h"

#include <ctype.h>

#include "base/memory.h"

static bool is_among(char byte, const char *set)
{
    return byte && strchr(set, byte);
}

size_t skip_blanks(struct span text, size_t at)
{
    while (at < text.size && is_among(text.data[at], " \t\n\r"))
        at++;
    return at;
}

struct span trim_blanks(struct span text)
{
    while (text.size && is_among(text.data[text.size - 1], " \t\n\r"))
        text.size--;
    return span_between(text, skip_blanks(text, 0), text.size);
}

void trim_unclosed(struct span text, struct text_range *value)
{
    value->end -= value->end > value->start && text.data[value->end - 1] == '\n';
    const char *newline = memchr(text.data + value->start, '\n', value->end - value->start);
    value->end -= newline && newline == text.data + value->end - 1;
}

static enum match wait_for_more(struct input input)
{
    return input.ended ? MATCH_NO : MATCH_MAYBE;
}

enum match input_peek(struct input input, size_t at, struct span word)
{
    size_t size = smaller(word.size, input.text.size - at);
    if (!word.size || memcmp(input.text.data + at, word.data, size) != 0)
        return MATCH_NO;
    return size == word.size ? MATCH_YES : wait_for_more(input);
}

enum match input_seek(struct input input, size_t *at, const struct span *words, size_t count)
{
    for (; *at < input.text.size; ++*at) {
        enum match best = MATCH_NO;
        for (size_t i = 0; i < count; i++)
            if (words[i].size && words[i].data[0] == input.text.data[*at])
                best = larger(best, input_peek(input, *at, words[i]));
        if (best)
            return best;
    }
    return wait_for_more(input);
}

void scan_begin(struct scan *scan, const struct markup *markup, const char *first, const char *second,
                size_t at)
{
    buffer_truncate(&scan->parameters, 0);
    *scan = (struct scan){
        .markup = markup, .step = first, .then = second, .at = at, .parameters = scan->parameters};
}

static enum match end_slot(struct scan *scan, struct text_range *range)
{
    *range = (struct text_range){scan->start, scan->at};
    scan->phase = BEFORE_SLOT;
    scan->step++;
    return MATCH_YES;
}

/* What follows a tag is looked through again as the text grows, which must not take long. */
static size_t skip_few_blanks(struct span text, size_t at)
{
    return skip_blanks(span_between(text, 0, smaller(text.size, at + 16)), at);
}

/* Steps over those words of a pattern that are there. */
static enum match skip_words(struct input input, size_t *at, const char *pattern)
{
    for (struct span word;; pattern = word.data + word.size) {
        size_t next = skip_few_blanks(input.text, *at);
        if (!(word = first_word(pattern)).size)
            return MATCH_YES;
        enum match match = input_peek(input, next, word);
        if (match == MATCH_MAYBE)
            return match;
        *at = match == MATCH_YES ? next + word.size : *at;
    }
}

/* Whether the call plainly ends here, although words of `tail` may be missing: after the others comes the
 * reply's end, or another call. Unless its arguments are `delimited`, another call counts only after some
 * closing tag. */
static enum match peek_call_end(const struct scan *scan, struct input input, const char *tail, bool delimited,
                                size_t *end)
{
    const struct markup *markup = scan->markup;
    *end = scan->at;
    if (!scan->lenient)
        return MATCH_NO;
    if (skip_words(input, end, tail) == MATCH_MAYBE)
        return MATCH_MAYBE;
    size_t at = *end;
    if (skip_words(input, &at, markup->close) == MATCH_MAYBE)
        return MATCH_MAYBE;
    bool closed = delimited || at > scan->at;
    if ((at = skip_few_blanks(input.text, at)) == input.text.size)
        return input.whole && (closed || scan->parameters.size) ? MATCH_YES : wait_for_more(input);
    return closed ? larger(input_peek(input, at, markup_opener(markup)),
                           input_peek(input, at, first_word(markup->call)))
                  : MATCH_NO;
}

static enum match end_call(struct scan *scan, size_t end)
{
    scan->at = end;
    scan->step = scan->then = "";
    return MATCH_YES;
}

static enum match read_word(struct scan *scan, struct input input)
{
    struct span word = first_word(scan->step);
    enum match match = input_peek(input, scan->at, word);
    if (match == MATCH_YES) {
        scan->at += word.size;
        scan->step += word.size;
    }
    if (match != MATCH_NO || !scan->has_arguments)
        return match;
    size_t end;
    match = peek_call_end(scan, input, scan->step, true, &end);
    return match == MATCH_YES ? end_call(scan, end) : match;
}

/* Up to the pattern's next word, within one line. */
static enum match read_label(struct scan *scan, struct input input, struct text_range *label)
{
    struct span ends[3] = {[2] = span_of("\n")};
    label_ends(scan->markup, scan->step, ends);
    enum match match = input_seek(input, &scan->at, ends, COUNT_OF(ends));
    scan->phase = scan->at > scan->start ? IN_TEXT : BEFORE_SLOT;
    return match == MATCH_YES ? end_slot(scan, label) : match;
}

/* A closing tag may repeat its parameter's key. */
static enum match read_key(struct scan *scan, struct input input)
{
    struct text_range again;
    if (scan->step < strchr(scan->markup->parameter, SLOT_VALUE) || !scan->markup->nested)
        return read_label(scan, input, &scan->parameter.key);
    enum match match = read_label(scan, input, &again);
    return match != MATCH_YES ||
                   span_equals(span_in(input.text, again), span_in(input.text, scan->parameter.key))
               ? match
               : MATCH_NO;
}

/* Steps over a string in Gemma's quotes, or the part of it that has come. */
static enum match skip_gemma_string(struct scan *scan, struct input input)
{
    const struct span quote = span_of(GEMMA_QUOTE);
    for (enum match match;;) {
        match = scan->quote ? input_seek(input, &scan->at, &quote, 1) : input_peek(input, scan->at, quote);
        if (match != MATCH_YES)
            return match;
        scan->at += quote.size;
        if (!(scan->quote = scan->quote ? '\0' : GEMMA_QUOTE[0]))
            return MATCH_YES;
    }
}

static bool may_stand_in_json(const struct markup *markup, char byte)
{
    return markup->gemma ? (unsigned char)byte > ' '
                         : isalnum((unsigned char)byte) || is_among(byte, "{}[],:+-.");
}

/* Finds the end of JSON that starts with one of `openers`, or the first byte that no JSON could have there.
 * Whether it is valid is for its reader to say. */
static enum match skip_json(struct scan *scan, struct input input, const char *openers, const char *quotes)
{
    scan->phase = IN_JSON;
    while (scan->at < input.text.size) {
        char byte = input.text.data[scan->at];
        bool blank = is_among(byte, " \t\n\r");
        if (scan->markup->gemma && scan->depth && (scan->quote ? scan->quote : byte) == GEMMA_QUOTE[0]) {
            enum match match = skip_gemma_string(scan, input);
            if (match != MATCH_YES)
                return match;
            continue;
        }
        if (scan->quote   ? (unsigned char)byte < ' '
            : scan->depth ? !blank && !may_stand_in_json(scan->markup, byte) && !is_among(byte, quotes)
                          : !blank && !is_among(byte, openers))
            return MATCH_NO;
        scan->at++;
        if (!scan->quote) {
            scan->depth = scan->depth + is_among(byte, "{[") - is_among(byte, "}]");
            scan->quote = (char)(is_among(byte, quotes) ? byte : 0);
        } else if (byte == scan->quote && !scan->escaped) {
            scan->quote = 0;
        }
        scan->escaped = byte == '\\' && !scan->escaped;
        if (!blank && !scan->quote && !scan->depth)
            return MATCH_YES;
    }
    return wait_for_more(input);
}

static enum match read_object(struct scan *scan, struct input input)
{
    enum match match = skip_json(scan, input, "{", scan->lenient ? "\"'" : "\"");
    scan->has_arguments = match == MATCH_YES;
    return match == MATCH_YES ? end_slot(scan, &scan->json) : match;
}

/* Moves to the value's closing tag, or to where the call plainly ends without one. */
static enum match seek_value_end(struct scan *scan, struct input input, bool *closed)
{
    const char *tail = markup_call_tail(scan->markup);
    const struct span tags[] = {first_word(scan->step + 1), first_word(tail)};
    for (;; scan->at++) {
        enum match match = input_seek(input, &scan->at, tags, COUNT_OF(tags));
        if (match != MATCH_YES || (*closed = input_peek(input, scan->at, tags[0]) == MATCH_YES))
            return match;
        if ((match = peek_call_end(scan, input, tail, false, &(size_t){0})) != MATCH_NO)
            return match;
    }
}

enum match seek_nested_end(const struct markup *markup, struct input input, size_t *at, size_t *depth)
{
    const struct span opener = first_word(markup->parameter),
                      closer = first_word(strchr(markup->parameter, SLOT_VALUE) + 1);
    for (;; *at += opener.size) {
        enum match match = input_seek(input, at, &opener, 1);
        if (match != MATCH_YES)
            return match;
        if ((match = input_peek(input, *at, closer)) == MATCH_MAYBE || (match == MATCH_YES && !*depth))
            return match;
        *depth = match == MATCH_YES ? *depth - 1 : *depth + 1;
    }
}

static enum match read_nested_value(struct scan *scan, struct input input)
{
    scan->phase = IN_TEXT;
    enum match match = seek_nested_end(scan->markup, input, &scan->at, &scan->depth);
    if (match == MATCH_YES) {
        end_slot(scan, &scan->parameter.value);
        buffer_append(&scan->parameters, &scan->parameter, sizeof scan->parameter);
    }
    return match;
}

static enum match read_value(struct scan *scan, struct input input)
{
    /* A value that is JSON may have the closing tag in its strings. */
    enum match match = scan->phase == IN_TEXT ? MATCH_YES : skip_json(scan, input, "{[\"", "\"");
    if (match == MATCH_MAYBE)
        return match;
    if (match == MATCH_NO) {
        scan->at = scan->start;
        scan->depth = 0;
        scan->quote = 0;
        scan->escaped = false;
    }
    scan->phase = IN_TEXT;
    bool closed;
    if ((match = seek_value_end(scan, input, &closed)) != MATCH_YES)
        return match;
    bool padded = scan->step[1] == '\n';
    struct text_range *value = &scan->parameter.value;
    end_slot(scan, value);
    value->start += padded && input.text.data[value->start] == '\n';
    if (closed)
        value->end -= padded && value->end > value->start && input.text.data[value->end - 1] == '\n';
    else
        trim_unclosed(input.text, value);
    buffer_append(&scan->parameters, &scan->parameter, sizeof scan->parameter);
    scan->value_start = scan->start;
    scan->step = closed ? scan->step : "";
    return MATCH_YES;
}

/* After a closing tag comes another parameter or the call's end. Any other tag of a call's end shows that the
 * call is broken, unless it plainly ends. Anything else shows that the value only quoted its closing tag. */
static enum match read_parameters(struct scan *scan, struct input input)
{
    const struct markup *markup = scan->markup;
    enum match another = input_peek(input, scan->at, first_word(markup->parameter)),
               done = input_peek(input, scan->at, first_word(scan->step + 1)),
               broken = larger(input_peek(input, scan->at, first_word(strrchr(markup->call, '<'))),
                               input_peek(input, scan->at, first_word(markup->close)));
    if (markup->nested && (done || input_peek(input, scan->at, first_word(markup->close))))
        another = MATCH_NO; /* its opening tag starts as they do */
    size_t end;
    enum match ends = another || done ? MATCH_NO : peek_call_end(scan, input, scan->step + 1, false, &end);
    if (ends != MATCH_NO)
        return ends == MATCH_YES ? end_call(scan, end) : ends;
    if (done == MATCH_YES) {
        scan->has_arguments = true;
        scan->step++;
    } else if (another == MATCH_YES) {
        scan->then = scan->step;
        scan->step = markup->parameter;
    } else if (another || done || broken == MATCH_MAYBE) {
        return MATCH_MAYBE;
    } else if (broken || !scan->parameters.size || markup->nested) {
        return MATCH_NO;
    } else {
        buffer_truncate(&scan->parameters, scan->parameters.size - sizeof scan->parameter);
        scan->then = scan->step;
        scan->step = strchr(markup->parameter, SLOT_VALUE);
        scan->start = scan->value_start;
        scan->phase = IN_TEXT;
    }
    return MATCH_YES;
}

static enum match read_step(struct scan *scan, struct input input)
{
    if (scan->phase == BEFORE_SLOT)
        scan->start = scan->at = *scan->step == SLOT_VALUE ? scan->at : skip_blanks(input.text, scan->at);
    switch (*scan->step) {
    case SLOT_NAME:
        return read_label(scan, input, &scan->name);
    case SLOT_ARGUMENTS:
    case SLOT_OBJECT:
        return read_object(scan, input);
    case SLOT_PARAMETERS:
        return read_parameters(scan, input);
    case SLOT_KEY:
        return read_key(scan, input);
    case SLOT_IS_STRING:
        return read_label(scan, input, &scan->parameter.is_string);
    case SLOT_VALUE:
        return scan->markup->nested ? read_nested_value(scan, input) : read_value(scan, input);
    default:
        return read_word(scan, input);
    }
}

enum match scan_run(struct scan *scan, struct input input)
{
    enum match match = MATCH_YES;
    while (match == MATCH_YES) {
        scan->step += strspn(scan->step, BLANKS);
        if (*scan->step) {
            match = read_step(scan, input);
        } else if (*scan->then) {
            scan->step = scan->then;
            scan->then = "";
        } else {
            break;
        }
    }
    return match;
}
