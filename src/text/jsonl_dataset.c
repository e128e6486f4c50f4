#include "text/jsonl_dataset.h"

#include <string.h>

#include "base/json.h"

/* A data set's column may hold numbers, which a template prints. */
static json_t *message_of(const char *role, json_t *content)
{
    struct buffer digits = {0};
    bool number = json_is_number(content) && json_append(&digits, content);
    json_t *text = number ? json_of_bytes(digits.data, digits.size) : json_incref(content);
    buffer_free(&digits);
    return json_pack("{s:s, s:o}", "role", role, "content", text);
}

static bool settle_form(json_t *row, const struct sample_columns *columns)
{
    json_t *prompt = json_member(row, columns->prompt), *completion = json_member(row, columns->completion);
    json_t *messages = prompt && completion ? json_pack("[o, o]", message_of("user", prompt),
                                                        message_of("assistant", completion))
                                            : json_incref(json_member(row, columns->messages));
    if (!messages && !json_text(row, columns->text))
        return failure("a row needs \"%s\", \"%s\", or \"%s\" and \"%s\"", columns->text, columns->messages,
                       columns->prompt, columns->completion);
    if (!messages)
        return json_object_set(row, "text", json_member(row, columns->text)) == 0 || failure("out of memory");
    if (json_object_set_new(row, "messages", messages) != 0)
        return failure("out of memory");
    json_object_del(row, "text");
    return json_object_set_new(row, "add_generation_prompt", json_false()) == 0 || failure("out of memory");
}

bool samples_visit(const char *name, const struct buffer *text, const struct sample_columns *columns,
                   sample_visitor *visit, void *context)
{
    const struct sample_columns named = {columns->prompt ? columns->prompt : "prompt",
                                         columns->completion ? columns->completion : "completion",
                                         columns->messages ? columns->messages : "messages",
                                         columns->text ? columns->text : "text"};
    bool enough = false;
    for (size_t start = 0, size, number = 1; start < text->size && !enough; start += size + 1, number++) {
        const char *line = text->data + start, *next = memchr(line, '\n', text->size - start);
        size = next ? (size_t)(next - line) : text->size - start;
        if (strspn(line, " \t\r") >= size)
            continue;
        json_t *row = json_parse("the row", line, size);
        bool ok = row && settle_form(row, &named) && visit(context, row, &enough);
        json_decref(row);
        if (!ok)
            return failure_within("%s, line %zu", name, number);
    }
    return true;
}
