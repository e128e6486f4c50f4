#include "text/jinja/lexer.h"

#include <ctype.h>

#include "text/jinja/number.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

/* The source ends in a NUL, so that looking ahead needs no checks. */
static bool starts(const struct lexer *lexer, size_t at, const char *text)
{
    return strncmp(lexer->source.text + at, text, strlen(text)) == 0;
}

static size_t after_space(const struct lexer *lexer, size_t at)
{
    return lexer->source.size - string_trim(string_part(lexer->source, at, lexer->source.size), LEFT).size;
}

static void count_lines(struct lexer *lexer)
{
    for (; lexer->counted < lexer->at; lexer->counted++)
        lexer->line += lexer->source.text[lexer->counted] == '\n';
    lexer->run->line = lexer->line;
}

static bool emit(struct lexer *lexer, enum lexeme kind, struct value value)
{
    lexer->kind = kind;
    lexer->value = value;
    lexer->value.spare = NULL; /* threads share the template, so none may grow it */
    return true;
}

/* If `closer` is at `at`, where the text after it starts. Otherwise 0. */
static size_t after_closer(const struct lexer *lexer, size_t at, const char *closer)
{
    const char *text = lexer->source.text;
    bool block = closer[0] != '}';
    if (text[at] == '-' && starts(lexer, at + 1, closer))
        return after_space(lexer, at + 3);
    if (block && text[at] == '+' && starts(lexer, at + 1, closer))
        return at + 3;
    return starts(lexer, at, closer) ? at + 2 + (block && text[at + 2] == '\n') : 0;
}

static size_t after_opener(const struct lexer *lexer, size_t tag)
{
    char sign = lexer->source.text[tag + 2];
    return tag + 2 + (sign == '-' || sign == '+');
}

/* If the tag at `tag` is a block of just `word`, where the text after it starts. Otherwise 0. */
static size_t after_block(const struct lexer *lexer, size_t tag, const char *word)
{
    size_t at = starts(lexer, tag, "{%") ? after_space(lexer, after_opener(lexer, tag)) : 0;
    return at && starts(lexer, at, word) ? after_closer(lexer, after_space(lexer, at + strlen(word)), "%}")
                                         : 0;
}

/* The text up to `tag`, without the white space that the tag takes. */
static struct value text_before(const struct lexer *lexer, size_t tag)
{
    const char *source = lexer->source.text;
    struct value text = string_part(lexer->source, lexer->at, tag), trimmed = string_trim(text, RIGHT);
    if (tag == lexer->source.size || source[tag + 2] == '+')
        return text;
    if (source[tag + 2] == '-')
        return trimmed;
    size_t line = tag;
    while (line > lexer->at + trimmed.size && source[line - 1] != '\n')
        line--;
    bool indented_block = source[tag + 1] != '{' && (line == 0 || source[line - 1] == '\n');
    return indented_block ? string_part(lexer->source, lexer->at, line) : text;
}

static bool read_raw(struct lexer *lexer, size_t start)
{
    const char *text = lexer->source.text;
    bool lost_newline = text[start - 1] == '\n' && text[start - 2] == '}' && text[start - 4] != '-';
    lexer->at = start - lost_newline; /* trim_blocks spares this one tag */
    for (size_t tag = lexer->at; tag < lexer->source.size; tag++) {
        size_t end = after_block(lexer, tag, "endraw");
        if (end) {
            struct value raw = text_before(lexer, tag);
            lexer->at = end;
            return emit(lexer, LEXEME_TEXT, raw);
        }
    }
    run_fail(lexer->run, "'raw' has no 'endraw'");
}

/* Returns false if it only passed what makes no token. */
static bool read_outside_tag(struct lexer *lexer)
{
    const char *text = lexer->source.text;
    size_t tag = lexer->at, end;
    if (tag == lexer->source.size)
        return emit(lexer, LEXEME_END, value_text(""));
    while (tag < lexer->source.size && !(text[tag] == '{' && text[tag + 1] && strchr("{%#", text[tag + 1])))
        tag++;
    if (tag > lexer->at) {
        struct value before = text_before(lexer, tag);
        lexer->at = tag;
        return before.size && emit(lexer, LEXEME_TEXT, before);
    }
    if ((end = after_block(lexer, tag, "raw")))
        return read_raw(lexer, end);
    lexer->at = after_opener(lexer, tag);
    if (text[tag + 1] != '#') {
        lexer->closer = text[tag + 1] == '{' ? "}}" : "%}";
        return emit(lexer, LEXEME_SIGN, value_string(text + tag, 2));
    }
    while (!(end = after_closer(lexer, lexer->at, "#}")))
        if (lexer->at++ == lexer->source.size)
            run_fail(lexer->run, "a comment has no end");
    lexer->at = end;
    return false;
}

static int32_t read_code(struct lexer *lexer, const char *digits, size_t least, size_t most, int base)
{
    const char *text = lexer->source.text + lexer->at;
    size_t count = 0;
    while (count < most && text[count] && strchr(digits, text[count]))
        count++;
    int64_t code =
        count < least ? -1 : number_read_integer(lexer->run, value_string(text, count), base).integer;
    if (code < 0 || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
        run_fail(lexer->run, "the escape '\\%.*s' is not a character", (int)count + 1, text - 1);
    lexer->at += count;
    return (int32_t)code;
}

/* Reads what follows a backslash. */
static void read_escape(struct lexer *lexer, struct value *string)
{
    static const char letters[] = "\\'\"abfnrtv", codes[] = "\\'\"\a\b\f\n\r\t\v";
    struct render_state *run = lexer->run;
    int32_t code = unicode_next(lexer->source, &lexer->at);
    size_t width = code == 'x' ? 2 : code == 'u' ? 4 : code == 'U' ? 8 : 0;
    const char *letter = code > 0 && code < 0x80 ? strchr(letters, code) : NULL;
    if (letter) {
        unicode_append(run, string, codes[letter - letters]);
    } else if (width) {
        unicode_append(run, string, read_code(lexer, "0123456789abcdefABCDEF", width, width, 16));
    } else if (code >= '0' && code <= '7') {
        lexer->at--;
        unicode_append(run, string, read_code(lexer, "01234567", 1, 3, 8));
    } else if (code == 'N') {
        run_fail(run, "the escape '\\N' is not supported");
    } else if (code >= 0x80) { /* Jinja escapes it first, and the two backslashes then pair up */
        value_print_escape(run, string, code);
    } else if (code != '\n') {
        string_append(run, string, "\\");
        unicode_append(run, string, code);
    }
}

static bool read_string(struct lexer *lexer)
{
    struct value string = value_text("");
    char quote = lexer->source.text[lexer->at++];
    while (lexer->at < lexer->source.size) {
        int32_t code = unicode_next(lexer->source, &lexer->at);
        if (code == quote)
            return emit(lexer, LEXEME_LITERAL, string);
        if (code == '\\' && lexer->at < lexer->source.size)
            read_escape(lexer, &string);
        else
            unicode_append(lexer->run, &string, code);
    }
    run_fail(lexer->run, "a string has no end");
}

static bool read_number(struct lexer *lexer)
{
    static const char digits[] = "0123456789_";
    const char *start = lexer->source.text + lexer->at, *whole = start + strspn(start, digits), *end = whole;
    if (start[0] == '0' && start[1] && strchr("xXoObB", start[1])) {
        end = whole = start + 2 + strspn(start + 2, "0123456789abcdefABCDEF_");
    } else if (start[-1] != '.') { /* a.0.1 is two subscripts */
        if (end[0] == '.' && isdigit((unsigned char)end[1]))
            end += 1 + strspn(end + 1, digits);
        const char *power = *end == 'e' || *end == 'E' ? end + 1 + (end[1] == '-' || end[1] == '+') : "";
        if (isdigit((unsigned char)*power))
            end = power + strspn(power, digits);
    }
    struct value text = value_string(start, end - start);
    struct value number =
        end == whole ? number_read_integer(lexer->run, text, 0) : number_read_float(lexer->run, text);
    if (number.kind == KIND_UNDEFINED)
        run_fail(lexer->run, "'%.*s' is not a number", SPELLED(text));
    lexer->at += text.size;
    return emit(lexer, LEXEME_LITERAL, number);
}

static bool read_name_or_sign(struct lexer *lexer)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    size_t start = lexer->at;
    for (size_t next = start; next < lexer->source.size; lexer->at = next) {
        int32_t code = unicode_next(lexer->source, &next);
        if (code != '_' && !unicode_is_alphanumeric(code))
            break;
    }
    if (lexer->at > start)
        return emit(lexer, LEXEME_NAME, string_part(lexer->source, start, lexer->at));
    int32_t sign = unicode_next(lexer->source, &lexer->at); /* the parser refuses those it does not know */
    lexer->open_brackets +=
        (sign == '(' || sign == '[' || sign == '{') - (sign == ')' || sign == ']' || sign == '}');
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        lexer->at += starts(lexer, start, pairs[i]);
    return emit(lexer, LEXEME_SIGN, string_part(lexer->source, start, lexer->at));
}

static bool read_inside_tag(struct lexer *lexer)
{
    lexer->at = after_space(lexer, lexer->at);
    count_lines(lexer);
    if (lexer->at == lexer->source.size)
        return emit(lexer, LEXEME_END, value_text(""));
    size_t end = lexer->open_brackets ? 0 : after_closer(lexer, lexer->at, lexer->closer);
    if (end) {
        struct value closer = value_text(lexer->closer);
        lexer->at = end;
        lexer->closer = NULL;
        return emit(lexer, LEXEME_SIGN, closer);
    }
    char first = lexer->source.text[lexer->at];
    if (first == '\'' || first == '"')
        return read_string(lexer);
    return isdigit((unsigned char)first) ? read_number(lexer) : read_name_or_sign(lexer);
}

void lexer_advance(struct lexer *lexer)
{
    do
        count_lines(lexer);
    while (!(lexer->closer ? read_inside_tag(lexer) : read_outside_tag(lexer)));
}

struct lexer lexer_start(struct render_state *run, struct value source)
{
    char *text = run_allocate(run, source.size + 1, 1);
    size_t size = 0;
    run->line = 1;
    for (size_t at = 0; at < source.size;) {
        size_t start = at;
        int32_t code = unicode_next(source, &at);
        if (code < 0)
            run_fail(run, "the template is not UTF-8");
        if (code == '\r' && at < source.size && source.text[at] == '\n')
            continue;
        memcpy(text + size, code == '\r' ? "\n" : source.text + start, at - start);
        run->line += text[size] == '\n';
        size += at - start;
    }
    if (size && text[size - 1] == '\n') /* Jinja drops one final newline */
        text[--size] = '\0';
    struct lexer lexer = {.run = run, .source = value_string(text, size), .line = 1};
    lexer_advance(&lexer);
    return lexer;
}
