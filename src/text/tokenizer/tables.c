#include "text/tokenizer/tables.h"

#include <string.h>

/* A place in JSON text that a NUL follows, sooner or later. */
struct scanner {
    const char *at;
    struct buffer string; /* the strings read since it was last emptied, joined */
};

static char peek(struct scanner *scanner)
{
    while (*scanner->at == ' ' || *scanner->at == '\n' || *scanner->at == '\r' || *scanner->at == '\t')
        scanner->at++;
    return *scanner->at;
}

static bool take(struct scanner *scanner, char wanted)
{
    bool found = peek(scanner) == wanted;
    scanner->at += found;
    return found;
}

static bool expect(struct scanner *scanner, char wanted)
{
    return take(scanner, wanted) || failure("expected %c", wanted);
}

static bool skip_string(struct scanner *scanner)
{
    if (!expect(scanner, '"'))
        return false;
    while (*scanner->at && *scanner->at != '"')
        scanner->at += *scanner->at == '\\' && scanner->at[1] ? 2 : 1;
    return expect(scanner, '"');
}

static bool read_string(struct scanner *scanner)
{
    peek(scanner);
    const char *start = scanner->at;
    if (!skip_string(scanner))
        return false;
    struct span inside = {start + 1, scanner->at - start - 2};
    if (!memchr(inside.data, '\\', inside.size) && valid_size(inside) == inside.size)
        return buffer_append(&scanner->string, inside.data, inside.size);
    json_t *value = json_parse("a string", start, inside.size + 2);
    bool ok = value && buffer_append(&scanner->string, json_string_value(value), json_string_length(value));
    json_decref(value);
    return ok;
}

static struct span string_of(const struct scanner *scanner)
{
    return (struct span){scanner->string.data, scanner->string.size};
}

static bool read_key(struct scanner *scanner)
{
    buffer_truncate(&scanner->string, 0);
    return read_string(scanner) && expect(scanner, ':');
}

/* Goes to the comma or bracket after a value. Whoever reads the value checks it. */
static bool skip_value(struct scanner *scanner)
{
    for (size_t depth = 0;;) {
        char next = peek(scanner);
        bool closes = next == '}' || next == ']';
        if (depth == 0 && (closes || next == ','))
            return true;
        if (next == '\0' || (next == '"' && !skip_string(scanner)))
            return false;
        depth += next == '{' || next == '[';
        depth -= closes;
        scanner->at += next != '"';
    }
}

/* Walks the outer object, or the "model" in it. */
static bool find_in_object(struct scanner *scanner, struct tables *tables, bool in_model)
{
    if (!take(scanner, '{'))
        return false;
    while (read_key(scanner)) {
        const char *key = scanner->string.data, *start = scanner->at;
        if (!in_model && strcmp(key, "model") == 0 && peek(scanner) == '{') {
            if (!find_in_object(scanner, tables, true))
                return false;
        } else if (!skip_value(scanner)) {
            return false;
        } else if (in_model && strcmp(key, "vocab") == 0) {
            tables->vocabulary = (struct span){start, scanner->at - start};
        } else if (in_model && strcmp(key, "merges") == 0) {
            tables->merges = (struct span){start, scanner->at - start};
        }
        if (!take(scanner, ','))
            break;
    }
    return take(scanner, '}');
}

static json_t *parse_rest(const struct tables *tables, const char *path, struct span file)
{
    bool swapped =
        tables->merges.size && tables->vocabulary.size && tables->merges.data < tables->vocabulary.data;
    struct span holes[] = {swapped ? tables->merges : tables->vocabulary,
                           swapped ? tables->vocabulary : tables->merges};
    struct buffer rest = {0};
    const char *copied = file.data;
    for (size_t i = 0; i < 2; i++) {
        if (holes[i].size) {
            buffer_append(&rest, copied, holes[i].data - copied);
            buffer_append_text(&rest, "null");
            copied = holes[i].data + holes[i].size;
        }
    }
    bool ok = buffer_append(&rest, copied, file.data + file.size - copied);
    json_t *value = ok ? json_parse(path, rest.data, rest.size) : NULL;
    buffer_free(&rest);
    return value;
}

json_t *tables_find(struct tables *tables, const char *path, struct span file)
{
    struct scanner scanner = {.at = file.data};
    *tables = (struct tables){0};
    json_t *rest = find_in_object(&scanner, tables, false) ? parse_rest(tables, path, file) : NULL;
    buffer_free(&scanner.string);
    if (rest)
        return rest;
    json_t *whole = json_parse(path, file.data, file.size); /* for an error with the right line */
    if (whole) /* only memory can have stopped the reading of a valid object */
        error_set(json_object_size(whole) ? "out of memory for %s" : "%s must hold a JSON object", path);
    json_decref(whole);
    return NULL;
}

static bool read_token(struct scanner *scanner, struct bpe *bpe)
{
    if (!read_key(scanner))
        return false;
    peek(scanner);
    size_t digits = strspn(scanner->at, "0123456789");
    if (digits == 0 || digits > 18)
        return failure("expected a token id");
    int64_t id = 0;
    while (digits--)
        id = 10 * id + (*scanner->at++ - '0');
    return vocabulary_add(&bpe->vocabulary, string_of(scanner), id);
}

/* Reads ["a", "b"] or "a b" as ab, and gives the size of a. */
static bool read_pair(struct scanner *scanner, size_t *left_size)
{
    struct buffer *string = &scanner->string;
    bool listed = take(scanner, '[');
    buffer_truncate(string, 0);
    if (!read_string(scanner))
        return false;
    *left_size = string->size;
    if (listed)
        return expect(scanner, ',') && read_string(scanner) && expect(scanner, ']');
    char *space = memchr(string->data, ' ', string->size);
    if (!space)
        return failure("\"%s\" is not two tokens", string->data);
    *left_size = space - string->data;
    memmove(space, space + 1, string->size - *left_size - 1);
    buffer_truncate(string, string->size - 1);
    return true;
}

static bool find_token(const struct bpe *bpe, struct span token, int32_t *id)
{
    *id = vocabulary_find(&bpe->vocabulary, token);
    return *id >= 0 || failure("\"%.*s\" is not in the vocabulary", (int)token.size, token.data);
}

static bool read_merge(struct scanner *scanner, struct bpe *bpe)
{
    size_t left_size;
    if (!read_pair(scanner, &left_size))
        return false;
    struct span joined = string_of(scanner);
    struct merge merge = {.rank = bpe->merge_count};
    return find_token(bpe, span_between(joined, 0, left_size), &merge.left) &&
           find_token(bpe, span_between(joined, left_size, joined.size), &merge.right) &&
           find_token(bpe, joined, &merge.result) && bpe_add_merge(bpe, merge);
}

static bool read_table(struct span table, const char *name, const char brackets[2],
                       bool (*read_entry)(struct scanner *, struct bpe *), struct bpe *bpe)
{
    if (table.size == 0)
        return failure("the model has no \"%s\"", name);
    struct scanner scanner = {.at = table.data};
    size_t count = 0;
    bool ok = expect(&scanner, brackets[0]);
    while (ok && !take(&scanner, brackets[1]))
        ok = (count++ == 0 || expect(&scanner, ',')) && read_entry(&scanner, bpe);
    buffer_free(&scanner.string);
    if (!ok)
        return failure_within("%s, entry %zu", name, count);
    peek(&scanner);
    return scanner.at == table.data + table.size || failure("expected , after \"%s\"", name);
}

bool tables_read(const struct tables *tables, bool has_merges, struct bpe *bpe)
{
    return read_table(tables->vocabulary, "vocab", "{}", read_token, bpe) &&
           (!has_merges || read_table(tables->merges, "merges", "[]", read_merge, bpe));
}
