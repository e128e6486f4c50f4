/* tool_tokenizer FOLDER reads a JSON list of requests from stdin and prints what each gives:
 *   {"encode": TEXT, "special": BOOL}  its ids
 *   {"encode": TEXT, "measure": true}  how many bytes its ids decode to
 *   {"decode": IDS}                    the text of each push, and then that of the finish
 *   {"find": TOKEN}                    its id
 *   {}                                 the tokenizer's size, its end token, and this process's peak memory
 */
#include <stdio.h>

#include "base/json.h"
#include "base/system.h"
#include "printing.h"
#include "text/tokenizer.h"

static json_t *measure(struct detokenizer *detokenizer, const json_t *text)
{
    struct tokens tokens = {0};
    struct buffer decoded = {0};
    bool ok = tokenizer_encode(detokenizer->tokenizer, json_string_value(text), json_string_length(text),
                               false, &tokens);
    for (size_t i = 0; ok && i < tokens.count; i++)
        ok = detokenizer_push(detokenizer, tokens.ids[i], &decoded);
    json_t *size =
        ok && detokenizer_finish(detokenizer, &decoded) ? json_integer((json_int_t)decoded.size) : NULL;
    tokens_free(&tokens);
    buffer_free(&decoded);
    return size;
}

static json_t *encode(const struct tokenizer *tokenizer, const json_t *text, bool special)
{
    struct tokens tokens = {0};
    bool ok =
        tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text), special, &tokens);
    json_t *ids = ok ? json_new_array() : NULL;
    for (size_t i = 0; i < tokens.count; i++)
        json_array_append_new(ids, json_integer(tokens.ids[i]));
    tokens_free(&tokens);
    return ids;
}

static json_t *decode(struct detokenizer *detokenizer, const json_t *ids)
{
    json_t *pieces = json_new_array();
    bool ok = true;
    for (size_t i = 0; ok && i <= json_array_size(ids); i++) {
        struct buffer text = {0};
        const json_t *id = json_array_get(ids, i);
        ok = id ? detokenizer_push(detokenizer, json_integer_value(id), &text)
                : detokenizer_finish(detokenizer, &text);
        if (ok && json_array_append_new(pieces, json_of_bytes(text.data, text.size)) != 0)
            ok = failure("piece %zu is not whole, valid UTF-8", i);
        buffer_free(&text);
    }
    if (!ok)
        json_decref(pieces);
    return ok ? pieces : NULL;
}

static json_t *answer(struct detokenizer *detokenizer, const json_t *request)
{
    const struct tokenizer *tokenizer = detokenizer->tokenizer;
    if (json_member(request, "measure"))
        return measure(detokenizer, json_member(request, "encode"));
    if (json_text(request, "encode"))
        return encode(tokenizer, json_member(request, "encode"),
                      json_is_true(json_member(request, "special")));
    if (json_member(request, "decode"))
        return decode(detokenizer, json_member(request, "decode"));
    if (json_text(request, "find"))
        return json_integer(tokenizer_find(tokenizer, json_text(request, "find")));
    return json_pack("{sIsisI}", "size", (json_int_t)tokenizer_size(tokenizer), "end",
                     tokenizer_end(tokenizer), "peak", (json_int_t)system_peak_memory());
}

int main(int count, char **arguments)
{
    if (count != 2)
        return 2;
    struct tokenizer *tokenizer = tokenizer_load(arguments[1]);
    struct detokenizer detokenizer = {.tokenizer = tokenizer};
    json_t *requests = tokenizer ? json_read("-") : NULL, *answers = json_new_array();
    bool ok = requests;
    for (size_t i = 0; ok && i < json_array_size(requests); i++)
        ok = json_array_append_new(answers, answer(&detokenizer, json_array_get(requests, i))) == 0;
    if (ok)
        print_value(answers);
    else
        fprintf(stderr, "%s\n", error_message());
    json_decref(requests);
    json_decref(answers);
    tokenizer_free(tokenizer);
    return !ok;
}
