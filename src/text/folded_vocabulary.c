#include "text/folded_vocabulary.h"

#include <string.h>
#include <utf8proc.h>

#include "text/tokenizer/unicode_normalize.h"

static bool is_mark(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
           category == UTF8PROC_CATEGORY_ME;
}

static bool is_white_space(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Appends `text`, which is in NFKD, in lower case and without marks. Runs of blanks and line ends become one
 * space, and white space at the ends goes, unless that space is all there is. */
static void fold(const struct buffer *text, struct buffer *key)
{
    size_t start = key->size, kept = start, seen = 0;
    bool in_run = false;
    for (size_t place = 0; place < text->size;) {
        int32_t code;
        uint8_t bytes[4];
        place += (size_t)utf8proc_iterate((const uint8_t *)text->data + place,
                                          (utf8proc_ssize_t)(text->size - place), &code);
        bool blank = code == ' ' || code == '\t' || code == '\r' || code == '\n';
        if (is_mark(code) || (blank && in_run))
            continue;
        in_run = blank;
        seen++;
        if (key->size > start || !is_white_space(code))
            buffer_append(key, bytes,
                          (size_t)utf8proc_encode_char(blank ? ' ' : utf8proc_tolower(code), bytes));
        kept = is_white_space(code) ? kept : key->size;
    }
    buffer_truncate(key, kept);
    if (seen == 1 && in_run)
        buffer_append_text(key, " ");
}

/* A token that is no whole text stays apart, and one that folds to nothing is its own text. The key is in
 * hex, since tokens may hold NUL. */
static bool key_of(const struct tokenizer *tokenizer, int32_t token, struct buffer *key)
{
    struct buffer text = {0}, decomposed = {0}, folded = {0};
    struct detokenizer detokenizer = {.tokenizer = tokenizer};
    bool ok = buffer_append(&text, "", 0) && detokenizer_push(&detokenizer, token, &text) &&
              detokenizer_finish(&detokenizer, &text) &&
              normal_form((struct span){text.data, text.size}, false, true, &decomposed) &&
              buffer_append(&folded, "", 0);
    buffer_truncate(key, 0);
    if (ok && strstr(text.data, "\xef\xbf\xbd")) {
        buffer_print(key, "token %d", token);
    } else if (ok) {
        fold(&decomposed, &folded);
        const struct buffer *bytes = folded.size ? &folded : &text;
        buffer_append_text(key, "text ");
        for (size_t i = 0; i < bytes->size; i++)
            buffer_print(key, "%02x", (uint8_t)bytes->data[i]);
    }
    ok = ok && !folded.failed && !key->failed;
    buffer_free(&text);
    buffer_free(&decomposed);
    buffer_free(&folded);
    return ok;
}

json_t *folded_vocabulary(const struct tokenizer *tokenizer)
{
    json_t *ids = json_new_object(), *list = json_new_array();
    struct buffer key = {0};
    bool ok = true;
    for (size_t token = 0;
         token < tokenizer_size(tokenizer) && (ok = key_of(tokenizer, (int32_t)token, &key)); token++) {
        if (!json_get(ids, key.data))
            json_object_set_new(ids, key.data, json_integer((json_int_t)json_object_size(ids)));
        json_array_append_new(list, json_integer(json_integer_value(json_get(ids, key.data))));
    }
    buffer_free(&key);
    json_decref(ids);
    if (!ok)
        json_decref(list);
    return ok ? list : NULL;
}
