/* JSON strings and free text. */
#include <string.h>

#include "text/grammar/automaton.h"
#include "text/grammar/schema.h"

#define LEAP "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" LEAP "|" LEAP "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define HOURS "T(\\d{1,9}H(\\d{1,9}M)?(\\d{1,9}S)?|\\d{1,9}M(\\d{1,9}S)?|\\d{1,9}S)"
#define DAYS "(\\d{1,9}Y(\\d{1,9}M)?(\\d{1,9}D)?|\\d{1,9}M(\\d{1,9}D)?|\\d{1,9}D)"
#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define SHORTENED(before, after) "|(" GROUP ":){" #before "}(:" GROUP "){1," #after "}"
#define IPV6                                                                                                 \
    "(" GROUP ":){7}" GROUP "|(" GROUP ":){1,7}:|::|:(:" GROUP "){1,7}" SHORTENED(1, 6) SHORTENED(2, 5)      \
        SHORTENED(3, 4) SHORTENED(4, 3) SHORTENED(5, 2) SHORTENED(6, 1)
#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define HOST LABEL "(\\." LABEL ")*"
#define EMAIL "[\\w%+'-]+(\\.[\\w%+'-]+)*@" LABEL "(\\." LABEL ")+"
#define PLAIN "([\\w.~!$&'()*+,;=:@-]|%" HEX "{2})"
#define PATH "(/" PLAIN "*)*"
#define QUERY "(\\?(" PLAIN "|[/?])*)?(#(" PLAIN "|[/?])*)?"
#define URI "[a-z][a-z0-9+.-]*:(//([\\w.-]+(:\\d{1,5})?)?" PATH "|" PLAIN "+" PATH ")" QUERY
#define WHOLE(regex) "^(" regex ")$"

/* Any other format is an annotation. */
static const struct string_format {
    const char *name, *regex;
    size_t most; /* characters */
} formats[] = {
    {"date", WHOLE(DATE), UNLIMITED},
    {"time", WHOLE(TIME), UNLIMITED},
    {"date-time", WHOLE(DATE "T" TIME), UNLIMITED},
    {"duration", WHOLE("P(" DAYS "(" HOURS ")?|" HOURS "|\\d{1,9}W)"), UNLIMITED},
    {"uuid", WHOLE(HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"), UNLIMITED},
    {"ipv4", WHOLE(OCTET "(\\." OCTET "){3}"), UNLIMITED},
    {"ipv6", WHOLE(IPV6), UNLIMITED},
    {"hostname", WHOLE(HOST), 253},
    {"idn-hostname", WHOLE(HOST), 253},
    {"email", WHOLE(EMAIL), 254},
    {"idn-email", WHOLE(EMAIL), 254},
    {"uri", WHOLE(URI), UNLIMITED},
    {"iri", WHOLE(URI), UNLIMITED},
    {"uri-reference", WHOLE(URI "|([\\w.~-]+|/" PLAIN "+)?(/" PLAIN "+)*/?" QUERY), UNLIMITED},
    {"json-pointer", WHOLE("(/([^/~]|~[01])*)*"), UNLIMITED},
};

static struct span span_of(const char *text)
{
    return (struct span){text, strlen(text)};
}

static const struct string_format *format_of(const json_t *schema)
{
    const char *name = json_text(schema, "format");
    for (size_t i = 0; name && i < COUNT_OF(formats); i++)
        if (strcmp(name, formats[i].name) == 0)
            return &formats[i];
    return NULL;
}

static void forbid_markers(struct automaton *automaton, const char *const *markers, size_t count)
{
    struct condition found = automaton_condition(automaton, true);
    automaton_loop(automaton, found.start);
    automaton_loop(automaton, found.end);
    for (size_t i = 0; i < count; i++) {
        struct span marker = span_of(markers[i]);
        if (rules_check(automaton->grammar, (marker.size && valid_size(marker) == marker.size) ||
                                                failure("a marker must be UTF-8, and not empty")))
            automaton_link(automaton, automaton_text(automaton, found.start, marker), found.end);
    }
}

grammar_rule grammar_text_without(struct grammar *grammar, const char *const *markers, size_t count)
{
    struct automaton automaton = {.grammar = grammar};
    forbid_markers(&automaton, markers, count);
    return automaton_finish(&automaton, SPELL_BARE, UNLIMITED);
}

static void forbid_keys(struct automaton *automaton, const json_t *object)
{
    struct condition taken = automaton_condition(automaton, true);
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value)
    {
        automaton_link(automaton, automaton_text(automaton, taken.start, span_of(key)), taken.end);
    }
}

static void require_length(struct automaton *automaton, size_t least)
{
    struct condition long_enough = automaton_condition(automaton, false);
    uint32_t at = long_enough.start;
    for (size_t i = 0; i < least && !automaton->grammar->failed; i++)
        at = automaton_range(automaton, at, 0, LAST_CHARACTER);
    automaton_link(automaton, at, automaton_loop(automaton, long_enough.end));
}

static enum spelling_kind spelling_of(const struct compiler *compiler)
{
    return compiler->gemma || compiler->job->form == STRING_BARE ? SPELL_BARE : SPELL_QUOTED;
}

static bool is_bare_key(const struct compiler *compiler)
{
    return compiler->gemma && compiler->job->form == STRING_KEY;
}

static grammar_rule make_content(struct compiler *compiler, const json_t *constant, size_t least, size_t most)
{
    struct automaton automaton = {.grammar = compiler->grammar};
    for (size_t i = 0; i < compiler->count; i++) {
        const struct schema_part *part = compiler->parts[i];
        const json_t *pattern = json_member(part->schema, "pattern");
        const struct string_format *format = format_of(part->schema);
        if (pattern && !automaton_regex(&automaton, schema_span(pattern), false))
            schema_refuse(compiler, part, "pattern", "%s", error_message());
        const json_t *unwanted = json_member(part->schema, NOT_PATTERN);
        if (unwanted && !automaton_regex(&automaton, schema_span(unwanted), true))
            schema_refuse(compiler, part, "pattern", "%s", error_message());
        if (json_member(part->schema, NOT_STRINGS))
            forbid_keys(&automaton, json_member(part->schema, NOT_STRINGS));
        if (format) {
            rules_check(compiler->grammar, automaton_regex(&automaton, span_of(format->regex), false));
            most = smaller(most, format->most);
        }
    }
    if (constant) {
        struct condition equal = automaton_condition(&automaton, false);
        automaton_link(&automaton, automaton_text(&automaton, equal.start, schema_span(constant)), equal.end);
    }
    if (compiler->marker)
        forbid_markers(&automaton, &compiler->marker, 1);
    if (is_bare_key(compiler)) {
        static const char key[] = "^[^\\s:,{}[\\]<\"']+( [^\\s:,{}[\\]<\"']+)*$";
        rules_check(compiler->grammar, automaton_regex(&automaton, span_of(key), false));
    }
    forbid_keys(&automaton, compiler->job->taken);
    require_length(&automaton, least);
    return automaton_finish(&automaton, spelling_of(compiler), most);
}

grammar_rule schema_string(struct compiler *compiler, const json_t *constant)
{
    struct grammar *grammar = compiler->grammar;
    enum spelling_kind spelling = spelling_of(compiler);
    size_t least = schema_least(compiler, "minLength"), most = schema_most(compiler, "maxLength");
    struct buffer description = {0};
    buffer_print(&description, "string %d %zu %zu", spelling, least, most);
    size_t unpatterned = description.size;
    bool excludes = compiler->job->taken || is_bare_key(compiler) || schema_any_has(compiler, NOT_PATTERN) ||
                    schema_any_has(compiler, NOT_STRINGS);
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *pattern = json_member(compiler->parts[i]->schema, "pattern");
        const struct string_format *format = format_of(compiler->parts[i]->schema);
        if (pattern && strlen(json_string_value(pattern)) < json_string_length(pattern))
            schema_refuse(compiler, compiler->parts[i], "pattern", "must write U+0000 as \\x00");
        if (pattern)
            buffer_print(&description, " pattern %zu %s", json_string_length(pattern),
                         json_string_value(pattern));
        if (format)
            buffer_print(&description, " format %s", format->name);
    }
    bool free_form = description.size == unpatterned && least == 0 && most == UNLIMITED && !excludes;
    if (compiler->marker)
        buffer_print(&description, " without %s", compiler->marker);

    grammar_rule content;
    if (constant && free_form && !(compiler->marker && strstr(json_string_value(constant), compiler->marker)))
        content = spell_text(grammar, schema_span(constant), spelling);
    else if (constant || excludes)
        content = make_content(compiler, constant, least, most);
    else if (!(content = rules_recall(grammar, &description)))
        content = rules_keep(grammar, &description, make_content(compiler, NULL, least, most));
    buffer_free(&description);
    grammar_rule quote = compiler->job->form != STRING_QUOTED ? RULE_EMPTY
                         : compiler->gemma                    ? grammar_literal(grammar, GEMMA_QUOTE)
                                                              : spell_range(grammar, '"', '"', SPELL_BARE);
    return rule_pair(grammar, quote, rule_pair(grammar, content, quote));
}
