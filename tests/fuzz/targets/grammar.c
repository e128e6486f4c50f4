/* Sections: a JSON Schema; a text to match; a marker, with which strings are bare. */
#include <string.h>

#include "fuzz/walk.h"

static void check_document(const struct buffer *text)
{
    json_t *value = json_parse("the document", text->data, text->size);
    require(value || strstr(error_message(), "a key with U+0000"));
    json_decref(value);
}

bool fuzz_grammar(const struct input *input)
{
    json_t *schema = section_json(input->sections[0]);
    if (!schema)
        return false;
    struct span marker = input->sections[2];
    bool bare = marker.data[0] && valid_size(marker) == marker.size;
    struct grammar *grammar = grammar_create();
    bool compiled =
        attempt(grammar_finish(grammar, bare ? grammar_bare_json(grammar, schema, schema, marker.data)
                                             : grammar_json(grammar, schema, schema)));
    json_decref(schema);
    struct buffer text = {0};
    if (compiled)
        follow_text(grammar, input->sections[1]);
    if (compiled && walk(grammar, input->seed, &text)) {
        require(is_utf8(&text));
        if (!bare)
            check_document(&text);
    }
    buffer_free(&text);
    grammar_free(grammar);
    return compiled;
}
