#include "text/tokenizer/unicode_normalize.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"

enum { LONGEST_DECOMPOSITION = 18, COMBINING_CLASSES = 256 };

/* Decomposed characters that may still combine with what follows. */
struct combining_sequence {
    int32_t *codes;
    size_t count, capacity;
};

/* The tokenizers library normalises by Unicode 9, so that the models learnt later characters as written.
 * These ranges hold every later one that decomposes or combines. U+11A7 is here because older versions of
 * utf8proc mistake it for a final consonant, and drop it. */
static const int32_t untouched[][2] = {
    {0x7fd, 0x7fd},     {0x897, 0x89f},     {0x8ca, 0x8d3},     {0x9fe, 0x9fe},     {0xc3c, 0xc3c},
    {0xd3b, 0xd3c},     {0xeba, 0xeba},     {0x11a7, 0x11a7},   {0x1715, 0x1715},   {0x1abf, 0x1aff},
    {0x1df6, 0x1dfa},   {0x32ff, 0x32ff},   {0xa7f1, 0xa7f4},   {0xa82c, 0xa82c},   {0xab69, 0xab69},
    {0x105c0, 0x105ff}, {0x10780, 0x107bf}, {0x10d00, 0x10d8f}, {0x10e80, 0x10fff}, {0x11070, 0x11070},
    {0x1133b, 0x1133b}, {0x11380, 0x113ff}, {0x1145e, 0x1145e}, {0x11800, 0x1184f}, {0x11900, 0x11aaf},
    {0x11d00, 0x11f5f}, {0x16100, 0x1613f}, {0x16d40, 0x16d7f}, {0x16ff0, 0x16ff1}, {0x1cc00, 0x1cebf},
    {0x1e030, 0x1e7ff}, {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9},
};

static bool is_untouched(int32_t code)
{
    for (size_t i = 0; i < COUNT_OF(untouched) && code >= untouched[i][0]; i++)
        if (code <= untouched[i][1])
            return true;
    return false;
}

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

/* A counting sort, where utf8proc's own would take quadratic time over a long run of marks. */
static bool sort_marks(int32_t *marks, size_t count)
{
    int32_t *sorted = allocate(count, sizeof *sorted);
    if (!sorted)
        return false;
    size_t starts[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COMBINING_CLASSES; i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        sorted[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *sorted);
    deallocate(sorted);
    return true;
}

static bool flush(struct combining_sequence *cluster, bool compose, struct buffer *out)
{
    int32_t *codes = cluster->codes;
    size_t count = cluster->count;
    cluster->count = 0;
    for (size_t start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && combining_class(codes[end]);)
            end++;
        if (end - start > 1 && !sort_marks(codes + start, end - start))
            return false;
    }
    if (compose && count > 1)
        count = utf8proc_normalize_utf32(codes, (ptrdiff_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < count; i++)
        character_append(out, codes[i]);
    return !out->failed;
}

bool normal_form(struct span text, bool compose, bool compatible, struct buffer *out)
{
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    struct combining_sequence cluster = {0};
    bool ok = true;
    for (size_t at = 0; ok && at < text.size;) {
        int32_t code = character_next(text, &at);
        if (is_untouched(code)) {
            ok = flush(&cluster, compose, out) && character_append(out, code);
            continue;
        }
        /* Nothing combines with an ASCII character that follows it. */
        ok = (code >= 0x80 || flush(&cluster, compose, out)) &&
             reserve(&cluster.codes, &cluster.capacity, cluster.count + LONGEST_DECOMPOSITION, sizeof code);
        if (ok)
            cluster.count += utf8proc_decompose_char(code, cluster.codes + cluster.count,
                                                     LONGEST_DECOMPOSITION, options, NULL);
    }
    ok = ok && flush(&cluster, compose, out);
    deallocate(cluster.codes);
    return ok;
}
