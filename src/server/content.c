#include "server/content.h"

#include <sodium.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"
#include "server/tools.h"

static void append_string(struct buffer *text, const json_t *string)
{
    if (json_string_length(string)) {
        buffer_append_text(text, text->size ? "\n\n" : "");
        buffer_append(text, json_string_value(string), json_string_length(string));
    }
}

/* Of base64, perhaps in a data URL, if that holds text. */
static json_t *decode_file(const char *data)
{
    const char *start = data && strncmp(data, "data:", 5) == 0 ? strstr(data, ";base64,") : NULL;
    start = start ? start + strlen(";base64,") : data;
    struct buffer bytes = {0};
    size_t size = 0;
    bool ok = start && buffer_extend(&bytes, strlen(start)) &&
              sodium_base642bin((uint8_t *)bytes.data, bytes.size, start, strlen(start), "\r\n", &size, NULL,
                                sodium_base64_VARIANT_ORIGINAL) == 0;
    buffer_truncate(&bytes, size);
    ok = ok && strncmp(bytes.data, "%PDF", 4) != 0 && text_decode("a file", &bytes) &&
         text_valid_size(bytes.data, bytes.size) == strlen(bytes.data) && strlen(bytes.data) == bytes.size;
    json_t *text = ok ? json_of_bytes(bytes.data, bytes.size) : NULL;
    buffer_free(&bytes);
    return text;
}

/* Anthropic's documents and search results, and OpenAI's files. NULL unless it has text. */
static json_t *document_text(const json_t *part)
{
    static const char *const headings[] = {"title", "filename", "source", "context"};
    const json_t *source = json_member(part, "source"),
                 *file = json_member(part, "file") ? json_member(part, "file") : part;
    json_t *content = json_text_is(source, "type", "text") ? json_incref(json_member(source, "data"))
                      : json_text(source, "data")          ? decode_file(json_text(source, "data"))
                      : json_text(file, "file_data")
                          ? decode_file(json_text(file, "file_data"))
                          : json_incref(json_member(json_is_object(source) ? source : part, "content"));
    if (!content)
        return NULL;
    struct buffer text = {0};
    for (size_t i = 0; i < COUNT_OF(headings); i++)
        append_string(&text, json_member(file, headings[i]));
    append_string(&text, content);
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *inner = content_text(json_array_get(content, i), false, NULL);
        append_string(&text, inner);
        json_decref(inner);
    }
    json_t *string = text.failed ? NULL : json_of_bytes(text.data, text.size);
    json_decref(content);
    buffer_free(&text);
    return string;
}

/* A deferred tool is described here, and not with the others, so that the prompt's start stays cached. */
json_t *content_of_found_tool(const json_t *tools, const char *name)
{
    struct buffer text = {0};
    buffer_print(&text, "The tool %s can be called.", name);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (json_text_is(tools_definition(tool), "name", name) &&
            json_is_true(json_member(tool, "defer_loading")) && buffer_append_text(&text, "\n"))
            json_append(&text, tools_definition(tool));
    }
    json_t *string = text.failed ? NULL : json_of_bytes(text.data, text.size);
    buffer_free(&text);
    return string;
}

json_t *content_text(const json_t *part, bool is_assistants, const json_t *tools)
{
    static const char *const documents[] = {"document", "search_result", "file", "input_file"};
    const char *type = type_of(part, "unknown");
    json_t *text = json_is_string(part) ? (json_t *)part
                                        : json_member(part, json_text(part, "refusal") ? "refusal" : "text");
    if (json_is_string(text))
        return json_incref(text);
    if (strcmp(type, "tool_reference") == 0 && json_text(part, "tool_name"))
        return content_of_found_tool(tools, json_text(part, "tool_name"));
    for (size_t i = 0; i < COUNT_OF(documents); i++)
        if (strcmp(type, documents[i]) == 0 && (text = document_text(part)))
            return text;
    if (is_assistants || json_is_null(part) || strstr(type, "text"))
        return NULL;
    return json_sprintf("[Left out: content of the type %.40s, which this model cannot read]",
                        strstr(type, "image") ? "image" : type);
}

const char *content_medium(const json_t *part)
{
    static const char *const media[] = {"image", "audio", "video"};
    for (size_t i = 0; !json_text(part, "text") && i < COUNT_OF(media); i++)
        if (strstr(type_of(part, ""), media[i]))
            return media[i];
    return NULL;
}

json_t *content_part(const json_t *part, bool is_assistants, const json_t *tools)
{
    return content_medium(part) && !is_assistants ? json_pack("{s:O}", "medium", part)
                                                  : content_text(part, is_assistants, tools);
}
