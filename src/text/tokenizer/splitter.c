#include "text/tokenizer/splitter.h"

#include <stdio.h>

#include "base/memory.h"
#include "text/tokenizer/scripts.h"

static const char gpt2_regex[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static const char punctuation_regex[] = "[\\p{P}$+<=>^`|~]";
/* The library runs this one with Rust's regex, whose \w has the joiners. */
static const char words_regex[] = "[\\w\\x{200c}\\x{200d}]+|[^\\w\\x{200c}\\x{200d}\\s]+";

enum { LONGEST_FIXED_WORD = 65535 };

static bool add_split(struct splitter *splitter, struct pattern *pattern, enum behavior behavior, bool invert)
{
    splitter->steps[splitter->count++] =
        (struct splitter_step){SPLIT_AT_PATTERN, pattern, .behavior = behavior, .invert = invert};
    return pattern;
}

static void add_marking(struct splitter *splitter, struct span mark, enum prepend prepend)
{
    splitter->steps[splitter->count++] =
        (struct splitter_step){SPLIT_MARK_SPACES, .mark = mark, .prepend = prepend};
}

static bool read_behavior(const json_t *part, enum behavior *behavior)
{
    static const char *const names[] = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                        "Contiguous"};
    for (*behavior = ISOLATED; *behavior < COUNT_OF(names); ++*behavior)
        if (json_text_is(part, "behavior", names[*behavior]))
            return true;
    struct span name;
    return part_text(part, "behavior", &name) &&
           failure("the %s behavior %s is not supported", json_text(part, "type"), name.data);
}

static bool read_fixed_length(struct splitter *splitter, const json_t *part)
{
    json_int_t length = json_member(part, "length") ? json_integer_value(json_member(part, "length")) : 5;
    char regex[32];
    snprintf(regex, sizeof regex, "(?m:.){1,%d}", (int)length);
    if (length < 1 || length > LONGEST_FIXED_WORD)
        return failure("FixedLength's length must be from 1 to %d", LONGEST_FIXED_WORD);
    return add_split(splitter, pattern_from_regex(regex), ISOLATED, false);
}

static bool read_byte_level(struct splitter *splitter, const json_t *part)
{
    for (size_t i = 0; i < splitter->count; i++)
        if (splitter->steps[i].kind == SPLIT_SPELL_BYTES)
            return failure("a second ByteLevel is not supported");
    if (part_flag(part, "add_prefix_space", true))
        add_marking(splitter, (struct span){" ", 1}, PREPEND_ALWAYS);
    if (part_flag(part, "use_regex", true) &&
        !add_split(splitter, pattern_from_regex(gpt2_regex), ISOLATED, false))
        return false;
    splitter->steps[splitter->count++].kind = SPLIT_SPELL_BYTES;
    return true;
}

static bool read_metaspace(struct splitter *splitter, const json_t *part)
{
    struct span mark;
    enum prepend prepend;
    if (!part_metaspace(part, &mark, &prepend))
        return false;
    add_marking(splitter, mark, prepend);
    return !part_flag(part, "split", true) ||
           add_split(splitter, pattern_from_text(mark), MERGED_WITH_NEXT, false);
}

static bool read_part(struct splitter *splitter, const json_t *part)
{
    enum behavior behavior = ISOLATED;
    struct span delimiter;
    if (part_is(part, "Split"))
        return read_behavior(part, &behavior) &&
               add_split(splitter, pattern_read(part), behavior, part_flag(part, "invert", false));
    if (part_is(part, "Punctuation"))
        return (!json_member(part, "behavior") || read_behavior(part, &behavior)) &&
               add_split(splitter, pattern_from_regex(punctuation_regex), behavior, false);
    if (part_is(part, "Whitespace"))
        return add_split(splitter, pattern_from_regex(words_regex), REMOVED, true);
    if (part_is(part, "WhitespaceSplit"))
        return add_split(splitter, pattern_from_regex("\\s+"), REMOVED, false);
    if (part_is(part, "BertPreTokenizer"))
        return add_split(splitter, pattern_from_regex("\\s+"), REMOVED, false) &&
               add_split(splitter, pattern_from_regex(punctuation_regex), ISOLATED, false);
    if (part_is(part, "CharDelimiterSplit"))
        return part_text(part, "delimiter", &delimiter) &&
               add_split(splitter, pattern_from_text(delimiter), REMOVED, false);
    if (part_is(part, "FixedLength"))
        return read_fixed_length(splitter, part);
    if (part_is(part, "UnicodeScripts"))
        return add_split(splitter, pattern_of_scripts(), REMOVED, true);
    if (part_is(part, "ByteLevel"))
        return read_byte_level(splitter, part);
    if (part_is(part, "Metaspace"))
        return read_metaspace(splitter, part);
    if (part_is(part, "Digits"))
        return add_split(splitter, pattern_from_regex("\\p{N}"),
                         part_flag(part, "individual_digits", false) ? ISOLATED : CONTIGUOUS, false);
    return part_refuse(part);
}

bool splitter_read(struct splitter *splitter, const json_t *section)
{
    struct parts parts = {0};
    bool ok = parts_collect(&parts, section, "pretokenizers");
    for (size_t i = 0; ok && i < parts.count; i++)
        ok = read_part(splitter, parts.items[i]);
    return ok || failure_within("pre_tokenizer");
}

void splitter_free(struct splitter *splitter)
{
    for (size_t i = 0; i < splitter->count; i++)
        pattern_free(splitter->steps[i].pattern);
}

static bool run_from(struct splitting *splitting, size_t step, struct text_piece piece);

/* A pattern divides a piece into runs, matched or not. The behaviour says which neighbours make one word. */
struct cutting {
    struct splitting *splitting;
    size_t step;
    struct text_piece piece;
    size_t start, end; /* of the word so far */
    bool matched;      /* its last run */
};

static bool joins(enum behavior behavior, bool previous, bool next)
{
    return (behavior == CONTIGUOUS && previous == next) ||
           (behavior == MERGED_WITH_PREVIOUS && !previous && next) ||
           (behavior == MERGED_WITH_NEXT && previous && !next);
}

static bool end_word(struct cutting *cutting)
{
    struct text_piece word = piece_between(cutting->piece, cutting->start, cutting->end);
    cutting->start = cutting->end;
    return run_from(cutting->splitting, cutting->step + 1, word);
}

static bool add_run(struct cutting *cutting, size_t end, bool matched)
{
    const struct splitter_step *step = &cutting->splitting->splitter->steps[cutting->step];
    matched = matched != step->invert;
    bool ok = joins(step->behavior, cutting->matched, matched) || end_word(cutting);
    cutting->end = end;
    cutting->matched = matched;
    if (matched && step->behavior == REMOVED)
        cutting->start = end;
    return ok;
}

static bool cut(struct splitting *splitting, size_t step, struct text_piece piece)
{
    struct cutting cutting = {.splitting = splitting, .step = step, .piece = piece};
    struct pattern_search search = {splitting->splitter->steps[step].pattern, splitting->searcher,
                                    .text = piece.text};
    bool ok = true;
    while (ok && search_next(&search))
        ok = (search.start == cutting.end || add_run(&cutting, search.start, false)) &&
             add_run(&cutting, search.end, true);
    return ok && !search.failed &&
           (cutting.end == piece.text.size || add_run(&cutting, piece.text.size, false)) &&
           end_word(&cutting);
}

static bool mark_spaces(const struct splitter_step *step, struct text_piece piece, struct buffer *out)
{
    struct span text = piece.text, mark = step->mark;
    bool prepends = step->prepend == PREPEND_ALWAYS || (step->prepend == PREPEND_FIRST && piece.first);
    if (prepends && text.data[0] != ' ' && !span_starts_with(text, mark))
        buffer_append(out, mark.data, mark.size);
    size_t copied = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] == ' ') {
            buffer_append(out, text.data + copied, i - copied);
            buffer_append(out, mark.data, mark.size);
            copied = i + 1;
        }
    }
    return buffer_append(out, text.data + copied, text.size - copied);
}

static bool run_from(struct splitting *splitting, size_t step, struct text_piece piece)
{
    if (piece.text.size == 0)
        return true;
    if (step == splitting->splitter->count)
        return splitting->take(splitting->context, piece.text);
    const struct splitter_step *now = &splitting->splitter->steps[step];
    if (now->kind == SPLIT_AT_PATTERN)
        return cut(splitting, step, piece);
    struct buffer *out = &splitting->rewritten[step];
    buffer_truncate(out, 0);
    bool ok = now->kind == SPLIT_SPELL_BYTES ? alphabet_spell(piece.text, out) : mark_spaces(now, piece, out);
    return ok && run_from(splitting, step + 1, (struct text_piece){{out->data, out->size}, piece.first});
}

bool splitting_run(struct splitting *splitting, struct text_piece piece)
{
    return run_from(splitting, 0, piece);
}

void splitting_free(struct splitting *splitting)
{
    for (size_t i = 0; i < splitting->splitter->count; i++)
        buffer_free(&splitting->rewritten[i]);
}
