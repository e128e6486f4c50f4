#include "text/samples.h"

#include <string.h>

#include "base/json.h"

static bool settle_form(json_t *row)
{
    json_t *prompt = json_member(row, "prompt"), *completion = json_member(row, "completion");
    if (prompt && completion &&
        json_object_set_new(row, "messages",
                            json_pack("[{s:s, s:O}, {s:s, s:O}]", "role", "user", "content", prompt, "role",
                                      "assistant", "content", completion)) != 0)
        return failure("out of memory");
    if (!json_member(row, "messages"))
        return json_text(row, "text") ||
               failure("a row needs \"text\", \"messages\", or \"prompt\" and \"completion\"");
    json_object_del(row, "text");
    return json_object_set_new(row, "add_generation_prompt", json_false()) == 0 || failure("out of memory");
}

bool samples_visit(const char *name, const struct buffer *text, sample_visitor *visit, void *context)
{
    bool enough = false;
    for (size_t start = 0, size, number = 1; start < text->size && !enough; start += size + 1, number++) {
        const char *line = text->data + start, *next = memchr(line, '\n', text->size - start);
        size = next ? (size_t)(next - line) : text->size - start;
        if (strspn(line, " \t\r") >= size)
            continue;
        json_t *row = json_parse("the row", line, size);
        bool ok = row && settle_form(row) && visit(context, row, &enough);
        json_decref(row);
        if (!ok)
            return failure_within("%s, line %zu", name, number);
    }
    return true;
}
