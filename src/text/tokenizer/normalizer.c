#include "text/tokenizer/normalizer.h"

#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "text/tokenizer/unicode_normalize.h"

/* Steps can multiply a text's size, each in turn. NFKD alone may reach 11 times. */
enum { MOST_GROWTH = 64, GROWTH_ALLOWANCE = 4096 };

static bool read_step(struct normalizer_step *step, const json_t *part)
{
    step->compose = part_is(part, "NFC") || part_is(part, "NFKC");
    step->compatible = part_is(part, "NFKC") || part_is(part, "NFKD");
    if (step->compose || step->compatible || part_is(part, "NFD")) {
        step->kind = NORMALIZE_FORM;
    } else if (part_is(part, "Lowercase")) {
        step->kind = NORMALIZE_LOWERCASE;
    } else if (part_is(part, "Prepend")) {
        step->kind = NORMALIZE_PREPEND;
        return part_text(part, "prepend", &step->text);
    } else if (part_is(part, "Replace")) {
        step->kind = NORMALIZE_REPLACE;
        return part_text(part, "content", &step->text) && (step->pattern = pattern_read(part));
    } else if (part_is(part, "Strip")) {
        step->kind = NORMALIZE_STRIP;
        step->left = part_flag(part, "strip_left", false);
        step->right = part_flag(part, "strip_right", false);
    } else {
        return part_refuse(part);
    }
    return true;
}

static void read_bert(struct normalizer *normalizer, const json_t *part)
{
    struct normalizer_step *steps = normalizer->steps;
    bool lowers = part_flag(part, "lowercase", true);
    if (part_flag(part, "clean_text", true))
        steps[normalizer->count++].kind = NORMALIZE_CLEAN;
    if (part_flag(part, "handle_chinese_chars", true))
        steps[normalizer->count++].kind = NORMALIZE_SPACE_IDEOGRAPHS;
    if (part_flag(part, "strip_accents", lowers)) {
        steps[normalizer->count++].kind = NORMALIZE_FORM;
        steps[normalizer->count++].kind = NORMALIZE_DROP_MARKS;
    }
    if (lowers)
        steps[normalizer->count++].kind = NORMALIZE_LOWERCASE;
}

bool normalizer_read(struct normalizer *normalizer, const json_t *section)
{
    struct parts parts = {0};
    bool ok = parts_collect(&parts, section, "normalizers");
    for (size_t i = 0; ok && i < parts.count; i++)
        if (part_is(parts.items[i], "BertNormalizer"))
            read_bert(normalizer, parts.items[i]);
        else
            ok = read_step(&normalizer->steps[normalizer->count++], parts.items[i]);
    return ok || failure_within("normalizer");
}

void normalizer_free(struct normalizer *normalizer)
{
    for (size_t i = 0; i < normalizer->count; i++)
        pattern_free(normalizer->steps[i].pattern);
}

static bool map_characters(struct span text, void (*append)(int32_t code, struct buffer *out),
                           struct buffer *out)
{
    for (size_t at = 0; at < text.size;)
        append(character_next(text, &at), out);
    return !out->failed;
}

static void lowercase(int32_t code, struct buffer *out)
{
    character_append(out, utf8proc_tolower(code));
    if (code == 0x130) /* İ keeps its dot, as a mark */
        character_append(out, 0x307);
}

/* Drops control characters, and makes all white space a space. */
static void clean(int32_t code, struct buffer *out)
{
    utf8proc_category_t category = utf8proc_category(code);
    bool is_other = category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
                    category == UTF8PROC_CATEGORY_CO || code == 0xfffd;
    if (!is_other || code == '\t' || code == '\n' || code == '\r')
        character_append(out, character_is_space(code) ? ' ' : code);
}

static void space_ideograph(int32_t code, struct buffer *out)
{
    static const int32_t ranges[][2] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},
                                        {0x20000, 0x2a6df}, {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf},
                                        {0x2f800, 0x2fa1f}};
    bool is_ideograph = false;
    for (size_t i = 0; i < COUNT_OF(ranges) && code >= ranges[i][0]; i++)
        is_ideograph = code <= ranges[i][1];
    if (is_ideograph)
        character_append(out, ' ');
    character_append(out, code);
    if (is_ideograph)
        character_append(out, ' ');
}

static void drop_mark(int32_t code, struct buffer *out)
{
    if (utf8proc_category(code) != UTF8PROC_CATEGORY_MN)
        character_append(out, code);
}

/* Stops early once `out` is longer than `limit`. */
static bool replace(const struct normalizer_step *step, struct searcher *searcher, struct text_piece *piece,
                    size_t limit, struct buffer *out)
{
    struct pattern_search search = {.pattern = step->pattern, .searcher = searcher, .text = piece->text};
    size_t copied = 0, second = 0;
    character_next(piece->text, &second);
    for (; out->size <= limit && search_next(&search); copied = search.end) {
        /* What is put in stands where the last character of the match did. */
        if (search.start == 0 && search.end > (step->text.size ? second : 0))
            piece->first = false;
        buffer_append(out, piece->text.data + copied, search.start - copied);
        buffer_append(out, step->text.data, step->text.size);
    }
    return !search.failed && buffer_append(out, piece->text.data + copied, piece->text.size - copied);
}

static bool run_step(const struct normalizer_step *step, struct searcher *searcher, struct text_piece *piece,
                     size_t limit, struct buffer *out)
{
    struct span text = piece->text;
    switch (step->kind) {
    case NORMALIZE_FORM:
        return normal_form(text, step->compose, step->compatible, out);
    case NORMALIZE_LOWERCASE:
        return map_characters(text, lowercase, out);
    case NORMALIZE_CLEAN:
        return map_characters(text, clean, out);
    case NORMALIZE_SPACE_IDEOGRAPHS:
        return map_characters(text, space_ideograph, out);
    case NORMALIZE_DROP_MARKS:
        return map_characters(text, drop_mark, out);
    case NORMALIZE_PREPEND:
        return buffer_append(out, step->text.data, step->text.size) &&
               buffer_append(out, text.data, text.size);
    case NORMALIZE_REPLACE:
        return replace(step, searcher, piece, limit, out);
    case NORMALIZE_STRIP:
        break;
    }
    size_t start = step->left ? skip_spaces(text, 0) : 0;
    *piece = piece_between(*piece, start, step->right ? skip_spaces_back(text, text.size, start) : text.size);
    return buffer_append(out, piece->text.data, piece->text.size);
}

bool normalize(const struct normalizer *normalizer, struct searcher *searcher, struct text_piece *piece,
               struct buffer *storage)
{
    size_t limit = MOST_GROWTH * piece->text.size + GROWTH_ALLOWANCE;
    bool ok = true;
    for (size_t i = 0; ok && piece->text.size && i < normalizer->count; i++) {
        struct buffer out = {0};
        ok =
            run_step(&normalizer->steps[i], searcher, piece, limit, &out) &&
            (out.size <= limit || failure("the normalizer makes the text over %d times longer", MOST_GROWTH));
        buffer_free(storage);
        *storage = out;
        piece->text = (struct span){out.data, out.size};
    }
    return ok;
}
