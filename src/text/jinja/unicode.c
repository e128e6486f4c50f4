#include "text/jinja/unicode.h"

#include <utf8proc.h>

enum {
    SHARP_S = 0xdf,
    DOTTED_CAPITAL_I = 0x130,
    DOT_ABOVE = 0x307,
    IOTA_BELOW = 0x345,
    CAPITAL_SIGMA = 0x3a3,
    SMALL_IOTA = 0x3b9,
    FINAL_SIGMA = 0x3c2,
};

int32_t unicode_next(struct value string, size_t *at)
{
    int32_t code = (uint8_t)string.text[*at];
    ptrdiff_t size = 1;
    if (code >= 0x80)
        size = utf8proc_iterate((const uint8_t *)string.text + *at, (ptrdiff_t)(string.size - *at), &code);
    *at += size > 0 ? size : 1;
    return code; /* -1 for a byte that is not UTF-8 */
}

int32_t unicode_previous(struct value string, size_t *at)
{
    do
        --*at;
    while (*at > 0 && unicode_continues(string.text[*at]));
    size_t start = *at;
    return unicode_next(string, &start);
}

void unicode_append(struct render_state *run, struct value *string, int32_t code)
{
    uint8_t bytes[4];
    value_append(run, string, value_string((const char *)bytes, utf8proc_encode_char(code, bytes)));
}

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

static bool among(int32_t code, const char *characters)
{
    struct value string = value_text(characters);
    for (size_t at = 0; at < string.size;)
        if (unicode_next(string, &at) == code)
            return true;
    return false;
}

bool unicode_is_space(int32_t code)
{
    return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ') || code == 0x85 ||
           in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_printable(int32_t code)
{
    return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool unicode_is_letter(int32_t code)
{
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool unicode_is_digit(int32_t code)
{
    return utf8proc_category(code) == UTF8PROC_CATEGORY_ND || among(code, "⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉①②③④⑤⑥⑦⑧⑨");
}

bool unicode_is_alphanumeric(int32_t code)
{
    return unicode_is_letter(code) || in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

static bool is_lower(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LL || among(code, "ªº") ||
           (category != UTF8PROC_CATEGORY_LT && utf8proc_toupper(code) != code);
}

static bool is_upper(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LU ||
           (category != UTF8PROC_CATEGORY_LT && utf8proc_tolower(code) != code);
}

static bool is_cased(int32_t code)
{
    return is_lower(code) || is_upper(code) || utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
}

/* Whether the nearest character on one side of `at`, past marks and the like, has case. */
static bool touches_cased(struct value string, size_t at, bool forward)
{
    while (forward ? at < string.size : at > 0) {
        int32_t code = forward ? unicode_next(string, &at) : unicode_previous(string, &at);
        utf8proc_category_t category = utf8proc_category(code);
        if (category != UTF8PROC_CATEGORY_MN && category != UTF8PROC_CATEGORY_ME &&
            category != UTF8PROC_CATEGORY_CF && category != UTF8PROC_CATEGORY_LM &&
            category != UTF8PROC_CATEGORY_SK && !among(code, "'.:·‘’"))
            return is_cased(code);
    }
    return false;
}

/* utf8proc maps one character to one. Those whose capital is several, as ß and the ligatures, are
 * the ones that it folds to several. */
static void append_capital(struct render_state *run, struct value *result, int32_t code, bool title)
{
    int32_t folded[4], single = title ? utf8proc_totitle(code) : utf8proc_toupper(code);
    ptrdiff_t count = utf8proc_decompose_char(code, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, NULL);
    bool has_title = title && code != SHARP_S && utf8proc_category(single) == UTF8PROC_CATEGORY_LT;
    if (count < 2 || is_upper(code) || has_title) {
        unicode_append(run, result, single);
        return;
    }
    bool raise = true;
    for (ptrdiff_t i = 0; i < count; i++) {
        int32_t small = folded[i] == SMALL_IOTA ? IOTA_BELOW : folded[i];
        unicode_append(run, result, raise ? utf8proc_toupper(folded[i]) : small);
        raise = !title || (raise && !is_cased(folded[i]));
    }
}

struct value unicode_recase(struct render_state *run, struct value string, enum casing casing)
{
    struct value result = value_text("");
    run_spend(run, string.size);
    bool capital = casing != CASE_LOWER;
    for (size_t at = 0; at < string.size;) {
        size_t start = at;
        int32_t code = unicode_next(string, &at);
        if (capital) {
            append_capital(run, &result, code, casing == CASE_CAPITALIZE || casing == CASE_TITLE);
        } else if (code == CAPITAL_SIGMA && touches_cased(string, start, false) &&
                   !touches_cased(string, at, true)) {
            unicode_append(run, &result, FINAL_SIGMA);
        } else {
            unicode_append(run, &result, utf8proc_tolower(code));
            if (code == DOTTED_CAPITAL_I)
                unicode_append(run, &result, DOT_ABOVE);
        }
        capital = casing == CASE_UPPER || (casing == CASE_TITLE && !is_cased(code)) ||
                  (casing == CASE_WORDS && (unicode_is_space(code) || among(code, "-({[<")));
    }
    result.safe = string.safe && casing != CASE_WORDS;
    return result;
}

bool unicode_has_case(struct render_state *run, struct value string, enum casing casing)
{
    bool found = false;
    run_spend(run, string.size);
    for (size_t at = 0; at < string.size;) {
        int32_t code = unicode_next(string, &at);
        if (casing == CASE_LOWER ? is_lower(code) : is_upper(code))
            found = true;
        else if (is_cased(code))
            return false;
    }
    return found;
}
