#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/parts.h"

/* What one search may spend, so that a regex that backtracks without end fails instead. */
enum { STEPS = 10000000, STEPS_PER_BYTE = 64, HEAP_KIB = 256 << 10 };

struct pattern {
    pcre2_code *code;
};

struct searcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
};

#define SPACES "\\t-\\r\\x{85}\\p{Z}" /* PCRE2's \s also takes U+180E */
#define WORD "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}"
#define WORD_CLASS "[" WORD "\\xb2\\xb3\\xb9\\xbc-\\xbe]"
#define NO_LETTER_OR_HAN "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}\\p{sc=Han}"

/* Where the two syntaxes differ: PCRE2's spelling outside a class and inside one, or NULL to refuse. */
static const struct rewrite {
    const char *from, *outside, *inside;
} rewrites[] = {
    {"\\s", "[" SPACES "]", SPACES},
    {"\\S", "[^" SPACES "]", "\\P{White_Space}"},
    {"\\w", WORD_CLASS, WORD},
    {"\\W", "[^" WORD "\\xb2\\xb3\\xb9\\xbc-\\xbe]", NULL},
    {"\\v", "\\x0b", "\\x0b"},
    {"\\b", "(?(?<=" WORD_CLASS ")(?!" WORD_CLASS ")|(?=" WORD_CLASS "))", "\\b"},
    {"\\B", "(?(?<=" WORD_CLASS ")(?=" WORD_CLASS ")|(?!" WORD_CLASS "))", NULL},
    {"\\h", "[0-9A-Fa-f]", "0-9A-Fa-f"},
    {"\\H", "[^0-9A-Fa-f]", NULL},
    {"\\Q", NULL, NULL},
    {"(?m", "(?s", "(?m"},
    /* Kimi's two intersections. As complements they stay classes, which repeat without using stack. */
    {"[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]", "[^\\p{Ll}" NO_LETTER_OR_HAN "]", NULL},
    {"[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]", "[^\\p{Lu}\\p{Lt}" NO_LETTER_OR_HAN "]", NULL},
    {"&&", "&&", NULL},
    {"[", "[", NULL},
};

static pcre2_code *compile(struct span source, uint32_t options, int *status)
{
    PCRE2_SIZE offset;
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (context)
        pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)source.data, source.size, options | PCRE2_UTF, status, &offset, context);
    pcre2_compile_context_free(context);
    return code;
}

static bool pcre_failure(int status)
{
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(status, message, sizeof message);
    return failure("%s", (const char *)message);
}

/* Copies \p{Name}. To PCRE2 a bare script also takes in what it shares with others, such as punctuation. */
static void translate_property(struct span property, struct buffer *out)
{
    size_t start = out->size;
    int status;
    int name = property.data[3] == '^' ? 4 : 3;
    buffer_print(out, "%.*ssc=%.*s", name, property.data, (int)property.size - name, property.data + name);
    pcre2_code *script =
        out->failed ? NULL : compile((struct span){out->data + start, out->size - start}, 0, &status);
    if (!script) {
        buffer_truncate(out, start);
        buffer_append(out, property.data, property.size);
    }
    pcre2_code_free(script);
}

static const struct rewrite *find_rewrite(const char *at)
{
    for (size_t i = 0; i < COUNT_OF(rewrites); i++)
        if (text_starts_with(at, rewrites[i].from))
            return &rewrites[i];
    return NULL;
}

/* {,n} */
static bool is_open_repeat(const char *at)
{
    size_t digits = strncmp(at, "{,", 2) == 0 ? strspn(at + 2, "0123456789") : 0;
    return digits && at[2 + digits] == '}';
}

static bool translate(const char *regex, struct buffer *out)
{
    bool in_class = false;
    buffer_append(out, "", 0);
    for (size_t size; *regex; regex += size) {
        const struct rewrite *rewrite = find_rewrite(regex);
        bool property = strncmp(regex, "\\p{", 3) == 0 || strncmp(regex, "\\P{", 3) == 0;
        if (rewrite) {
            const char *to = in_class ? rewrite->inside : rewrite->outside;
            if (!to)
                return failure("%s%s is not supported", rewrite->from, in_class ? " inside a class" : "");
            buffer_append_text(out, to);
            size = strlen(rewrite->from);
            in_class |= strcmp(to, "[") == 0;
        } else if (property && strchr(regex, '}')) {
            size = strcspn(regex, "}") + 1;
            translate_property((struct span){regex, size}, out);
        } else if (*regex == '{' && !in_class &&
                   strncmp(regex + strspn(regex, "{0123456789,"), "}+", 2) == 0) {
            return failure("{n,m}+ is not supported"); /* possessive to one, a second repeat to the other */
        } else if (!in_class && is_open_repeat(regex)) {
            buffer_append_text(out, "{0");
            size = 1;
        } else {
            size = *regex == '\\' && regex[1] ? 2 : 1;
            size += size == 2 && regex[1] == 'x' && regex[2] == '{';
            in_class &= *regex != ']';
            buffer_append(out, regex, size);
        }
    }
    return !out->failed;
}

static struct pattern *create(struct span source, uint32_t options)
{
    struct pattern *pattern = allocate(1, sizeof *pattern);
    int status;
    if (!pattern)
        return NULL;
    if (!(pattern->code = compile(source, options, &status))) {
        pcre_failure(status);
        deallocate(pattern);
        return NULL;
    }
    pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE); /* where that fails, PCRE2 interprets */
    return pattern;
}

struct pattern *pattern_from_regex(const char *regex)
{
    const uint32_t options = PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    struct buffer source = {0};
    struct pattern *pattern =
        translate(regex, &source) ? create((struct span){source.data, source.size}, options) : NULL;
    buffer_free(&source);
    if (!pattern)
        error_add_context("the regex %.500s", regex);
    return pattern;
}

struct pattern *pattern_from_text(struct span text)
{
    return create(text, PCRE2_LITERAL);
}

struct pattern *pattern_read(const json_t *part)
{
    const json_t *pattern = json_member(part, "pattern");
    struct span text;
    if (part_text(pattern, "String", &text))
        return pattern_from_text(text);
    if (part_text(pattern, "Regex", &text) && strlen(text.data) == text.size)
        return pattern_from_regex(text.data);
    error_set("%s needs a pattern: a String, or a Regex without NUL", json_text(part, "type"));
    return NULL;
}

void pattern_free(struct pattern *pattern)
{
    if (pattern)
        pcre2_code_free(pattern->code);
    deallocate(pattern);
}

struct searcher *searcher_create(void)
{
    struct searcher *searcher = allocate(1, sizeof *searcher);
    if (!searcher)
        return NULL;
    *searcher = (struct searcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
    if (!searcher->data || !searcher->context) {
        searcher_free(searcher);
        pcre_failure(PCRE2_ERROR_NOMEMORY);
        return NULL;
    }
    pcre2_set_heap_limit(searcher->context, HEAP_KIB);
    return searcher;
}

void searcher_free(struct searcher *searcher)
{
    if (!searcher)
        return;
    pcre2_match_data_free(searcher->data);
    pcre2_match_context_free(searcher->context);
    deallocate(searcher);
}

/* The text is valid already. Were PCRE2 to check it on each call, a walk would take quadratic time. */
static int match(const struct pattern_search *search, size_t from, uint32_t options)
{
    return pcre2_match(search->pattern->code, (PCRE2_SPTR)search->text.data, search->text.size, from,
                       options | PCRE2_NO_UTF_CHECK, search->searcher->data, search->searcher->context);
}

static bool search_from(struct pattern_search *search, size_t from)
{
    pcre2_set_match_limit(search->searcher->context,
                          smaller(STEPS + STEPS_PER_BYTE * search->text.size, UINT32_MAX));
    int status = match(search, from, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT)
        status = match(search, from, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH)
        return false;
    if (status < 0) {
        search->failed = true;
        pcre_failure(status);
        return failure_within("the tokenizer's regex cannot search this text");
    }
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(search->searcher->data);
    search->start = bounds[0];
    search->end = bounds[1];
    return true;
}

bool search_next(struct pattern_search *search)
{
    size_t from = search->end;
    bool begun = search->begun;
    search->begun = true;
    if ((begun && from == search->text.size) || !search_from(search, from))
        return false;
    if (!begun || search->end > from)
        return true;
    character_next(search->text, &from); /* an empty match right after another does not count */
    return search_from(search, from);
}
