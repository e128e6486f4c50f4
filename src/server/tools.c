#include "server/tools.h"

#include <string.h>

#include "base/json_fields.h"
#include "base/memory.h"
#include "base/memory_tracker.h"
#include "yoke/engine.h"

json_t *tools_function(const json_t *tool, const char *parameters)
{
    return json_pack("{s:s, s:{s:O*, s:O*, s:O*, s:O*}, s:O*}", "type", "function", "function", "name",
                     json_member(tool, "name"), "description", json_member(tool, "description"), "parameters",
                     json_member(tool, parameters), "strict", json_member(tool, "strict"), "defer_loading",
                     json_member(tool, "defer_loading"));
}

/* The model is told of a grammar for the input, but not held to it. */
static json_t *function_for_custom(const json_t *tool)
{
    const json_t *custom = json_member(tool, "custom"), *format = json_member(custom, "format"),
                 *grammar = json_member(format, "grammar") ? json_member(format, "grammar") : format;
    const char *definition = json_text(grammar, "definition"), *syntax = json_text(grammar, "syntax");
    json_t *input =
        json_pack("{s:s, s:o}", "type", "string", "description",
                  definition && syntax ? json_sprintf("Text in this %s grammar:\n%s", syntax, definition)
                                       : json_of_text("Any text"));
    json_t *function = tools_function(custom, "");
    field_set(json_member(function, "function"), "parameters",
              json_pack("{s:s, s:{s:o}, s:[s]}", "type", "object", "properties", CUSTOM_INPUT, input,
                        "required", CUSTOM_INPUT));
    return function;
}

static void choose_as_function(json_t *choice)
{
    if (!json_text_is(choice, "type", "custom"))
        return;
    field_set(choice, "function", json_incref(json_member(choice, "custom")));
    field_set(choice, "type", json_of_text("function"));
}

static void normalize_choice(json_t *choice)
{
    const json_t *allowed = json_member(choice, "allowed_tools");
    const json_t *tools = json_member(allowed ? allowed : choice, "tools");
    choose_as_function(choice);
    for (size_t i = 0; i < json_array_size(tools); i++)
        choose_as_function(json_array_get(tools, i));
}

bool tools_normalize(json_t *body, json_t *custom_tools)
{
    json_t *tools = json_member(body, "tools");
    if (json_array_size(tools) > YOKE_MAX_TOOLS)
        return failure("there are %zu tools, but the limit is %d", json_array_size(tools), YOKE_MAX_TOOLS);
    bool search_is_hosted = false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        search_is_hosted |= strncmp(type_of(tool, ""), "tool_search", strlen("tool_search")) == 0;
        if (!json_text_is(tool, "type", "custom"))
            continue;
        const char *name = json_text(json_member(tool, "custom"), "name");
        if (!name)
            return failure("tools[%zu]: a custom tool needs a name", i);
        field_set(custom_tools, name, json_true());
        json_array_set_new(tools, i, function_for_custom(tool));
    }
    for (size_t i = 0; search_is_hosted && i < json_array_size(tools); i++)
        field_set(json_array_get(tools, i), "defer_loading", NULL);
    normalize_choice(json_member(body, "tool_choice"));
    return true;
}

const json_t *tools_definition(const json_t *tool)
{
    return json_is_object(json_member(tool, "function")) ? json_member(tool, "function") : tool;
}

const char *tools_name(const json_t *tool)
{
    return json_text(json_member(tool, "custom") ? json_member(tool, "custom") : tools_definition(tool),
                     "name");
}

json_t *tools_custom_input(const struct buffer *arguments)
{
    struct memory_tracker *tracker = memory_tracker_enter(NULL); /* which would never get the memory back */
    char *closed = format_text("%s\"}", arguments->size ? arguments->data : "");
    json_t *whole = json_parse("a call", arguments->data, arguments->size);
    json_t *start = !whole && closed ? json_parse("a call", closed, strlen(closed)) : NULL;
    json_t *input = json_member(whole ? whole : start, CUSTOM_INPUT);
    size_t size = json_string_length(input);
    if (start && size >= 3 && strcmp(json_string_value(input) + size - 3, "\xef\xbf\xbd") == 0)
        input = NULL;
    input = json_is_string(input) ? json_incref(input)
            : whole               ? json_of_bytes(arguments->data, arguments->size)
                                  : NULL;
    json_decref(whole);
    json_decref(start);
    deallocate(closed);
    memory_tracker_enter(tracker);
    return input;
}
