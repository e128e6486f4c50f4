#include "text/output_parser/tool_prompt.h"

#include "base/json.h"
#include "text/jinja/jinja.h"
#include "text/output_parser/schema.h"

/* json-c would write 0.1 with 17 digits. */
void tool_prompt_write_json(struct buffer *text, const json_t *value)
{
    static const char source[] = "{{ value | tojson }}";
    struct jinja_template *template = jinja_parse(source, strlen(source));
    json_t *variables = json_pack("{sO}", "value", value);
    text->failed |= !template || !variables || !jinja_render(template, variables, text);
    json_decref(variables);
    jinja_free(template);
}

static void write_gemma_json(struct buffer *text, const json_t *value)
{
    if (json_is_string(value)) {
        buffer_print(text, GEMMA_QUOTE "%s" GEMMA_QUOTE, json_string_value(value));
    } else if (json_is_object(value)) {
        buffer_append_text(text, "{");
        for (json_entry *entry = json_first(value); entry; entry = json_next(entry)) {
            buffer_print(text, "%s%s:", entry == json_first(value) ? "" : ",", json_key(entry));
            write_gemma_json(text, json_value(entry));
        }
        buffer_append_text(text, "}");
    } else if (json_array_size(value)) {
        for (size_t i = 0; i < json_array_size(value); i++) {
            buffer_append_text(text, i ? "," : "[");
            write_gemma_json(text, json_array_get(value, i));
        }
        buffer_append_text(text, "]");
    } else {
        tool_prompt_write_json(text, value);
    }
}

struct prompt_writer {
    struct buffer *text;
    const struct markup *markup;
    size_t index;
    const json_t *name, *arguments;
    const char *key;
    const json_t *value;
};

static void write_pattern(struct prompt_writer writer, const char *pattern)
{
    struct buffer *text = writer.text;
    for (; *pattern; pattern++) {
        switch (*pattern) {
        case SLOT_NAME:
            buffer_append_text(text, json_string_value(writer.name));
            if (writer.markup->ids == IDS_NUMBERED)
                buffer_print(text, "%s%zu", writer.markup->id_mark, writer.index);
            break;
        case SLOT_ARGUMENTS:
            (writer.markup->gemma ? write_gemma_json : tool_prompt_write_json)(text, writer.arguments);
            break;
        case SLOT_OBJECT:
            buffer_append_text(text, "{\"name\": ");
            tool_prompt_write_json(text, writer.name);
            buffer_print(text, ", \"%s\": ", writer.markup->arguments_key);
            tool_prompt_write_json(text, writer.arguments);
            buffer_append_text(text, "}");
            break;
        case SLOT_PARAMETERS:
            for (json_entry *entry = json_first(writer.arguments); entry; entry = json_next(entry)) {
                writer.key = json_key(entry);
                writer.value = json_value(entry);
                write_pattern(writer, writer.markup->parameter);
            }
            break;
        case SLOT_KEY:
            buffer_append_text(text, writer.key);
            break;
        case SLOT_IS_STRING:
            buffer_append_text(text, json_is_string(writer.value) ? "true" : "false");
            break;
        case SLOT_VALUE:
            if (json_is_string(writer.value))
                buffer_append(text, json_string_value(writer.value), json_string_length(writer.value));
            else
                tool_prompt_write_json(text, writer.value);
            break;
        case SLOT_BREAK:
            break;
        default:
            buffer_append(text, *pattern == SLOT_SPACE ? " " : pattern, 1);
        }
    }
}

static void write_list(struct buffer *text, const struct markup *markup, const json_t *calls)
{
    struct prompt_writer writer = {.text = text, .markup = markup};
    write_pattern(writer, markup->bare ? "" : markup->open);
    for (; writer.index < json_array_size(calls); writer.index++) {
        const json_t *function = tool_function(json_array_get(calls, writer.index));
        writer.name = json_member(function, "name");
        writer.arguments = json_member(function, "arguments");
        write_pattern(writer, writer.index ? markup->between : "");
        write_pattern(writer, markup->call);
    }
    write_pattern(writer, markup->close);
}

void tool_prompt_write_calls(struct buffer *text, const struct markup *markup, const json_t *calls)
{
    buffer_append_text(text, newlines(text->size ? markup->lead : 0));
    write_list(text, markup, calls);
}

void tool_prompt_write_tools(struct buffer *text, const struct markup *markup, const json_t *tools)
{
    buffer_append_text(text,
                       "These tools are at your disposal. Each line describes one, with a JSON Schema of its "
                       "arguments.\n\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        tool_prompt_write_json(text, tool_function(json_array_get(tools, i)));
        buffer_append_text(text, "\n");
    }
    buffer_append_text(text, "\nWhen a tool would help, call it in exactly this form:\n\n");
    json_t *example = json_pack("[{ss s{ss}}]", "name", "TOOL_NAME", "arguments", "ARGUMENT_NAME", "VALUE");
    text->failed |= !example;
    write_list(text, markup, example);
    json_decref(example);
    buffer_append_text(
        text, "\n\nThen end your turn, and the result will be sent to you. Otherwise answer as usual.");
}

void tool_prompt_write_result(struct buffer *text, struct span result)
{
    buffer_append_text(text, text->size ? "\n<tool_response>\n" : "<tool_response>\n");
    buffer_append(text, result.data, result.size);
    buffer_append_text(text, "\n</tool_response>");
}
