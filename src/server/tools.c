#include "server/tools.h"

#include <string.h>

#include "base/memory_tracker.h"
#include "server/fields.h"
#include "text/output_parser/schema.h"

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

static bool add_tool(struct params *params, json_t *functions, json_t *tool)
{
    if (json_text_is(tool, "type", "custom")) {
        const char *name = json_text(json_member(tool, "custom"), "name");
        if (!name)
            return failure("a custom tool needs a name");
        field_set(params->custom_tools, name, json_true());
        return list_add(functions, function_for_custom(tool));
    }
    if (strcmp(type_of(tool, "function"), "function") != 0)
        return true;
    const json_t *function = json_member(tool, "function");
    return field_needed(tool, "function", JSON_OBJECT) && field_needed(function, "name", JSON_STRING) &&
           field_is(function, "parameters", JSON_OBJECT) && list_add(functions, json_incref(tool));
}

bool tools_normalize(struct params *params)
{
    const json_t *tools = json_member(params->body, "tools");
    if (json_array_size(tools) > MOST_TOOLS)
        return failure("there are %zu tools, but the limit is %d", json_array_size(tools), MOST_TOOLS);
    params->custom_tools = params->custom_tools ? params->custom_tools : json_new_object();
    json_t *functions = json_new_array();
    bool ok = field_is(params->body, "tools", JSON_ARRAY), search_is_hosted = false;
    for (size_t i = 0; ok && i < json_array_size(tools); i++) {
        search_is_hosted |=
            strncmp(type_of(json_array_get(tools, i), ""), "tool_search", strlen("tool_search")) == 0;
        ok = add_tool(params, functions, json_array_get(tools, i)) || failure_within("tools[%zu]", i);
    }
    for (size_t i = 0; i < json_array_size(functions); i++)
        if (search_is_hosted || !json_is_true(json_member(json_array_get(functions, i), "defer_loading")))
            field_set(json_array_get(functions, i), "defer_loading", NULL);
    field_set(params->body, "tools", json_array_size(functions) ? json_incref(functions) : NULL);
    json_decref(functions);
    return ok;
}

json_t *tools_for_prompt(const json_t *tools)
{
    json_t *listed = NULL;
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_member(json_array_get(tools, i), "defer_loading"))
            json_array_append(listed = listed ? listed : json_new_array(), json_array_get(tools, i));
    return listed;
}

const char *tools_name(const json_t *tool)
{
    return json_text(json_member(tool, "custom") ? json_member(tool, "custom") : tool_function(tool), "name");
}

/* The prompt keeps all tools, which is what the field is for. */
static void allow_only(struct params *params, const json_t *allowed)
{
    const json_t *tools = json_member(params->body, "tools");
    json_t *names = json_new_object(), *kept = json_new_array();
    for (size_t i = 0; i < json_array_size(allowed); i++)
        json_object_set_new(names, tools_name(json_array_get(allowed, i)), json_true());
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_member(names, tools_name(json_array_get(tools, i))))
            json_array_append(kept, json_array_get(tools, i));
    json_decref(names);
    field_set(params->body, "tools", kept);
}

bool tools_read_choice(struct params *params)
{
    struct reply_form *form = &params->form;
    const json_t *choice = json_member(params->body, "tool_choice");
    const char *mode = choice ? json_string_value(choice) : "auto";
    bool parallel = true;
    if (!field_truth(params->body, "parallel_tool_calls", &parallel))
        return false;
    if (json_text_is(choice, "type", "allowed_tools")) {
        const json_t *allowed =
            json_member(choice, "allowed_tools") ? json_member(choice, "allowed_tools") : choice;
        allow_only(params, json_member(allowed, "tools"));
        mode = json_text(allowed, "mode") ? json_text(allowed, "mode") : "auto";
    } else if (!mode && (form->tool = tools_name(choice))) {
        mode = "required";
    } else if (!mode && json_text(choice, "type") && !json_text_is(choice, "type", "function") &&
               !json_text_is(choice, "type", "custom")) {
        mode = "auto"; /* of a hosted tool */
    }
    form->tools = json_member(params->body, "tools");
    form->single_call = !parallel;
    if (mode && strcmp(mode, "required") == 0)
        form->choice = TOOLS_REQUIRED;
    else if (mode && strcmp(mode, "none") == 0)
        form->choice = TOOLS_NONE;
    else if (!mode || strcmp(mode, "auto") != 0)
        return failure("tool_choice must be auto, none or required, or name a function");
    return form->choice != TOOLS_REQUIRED || json_array_size(form->tools) ||
           failure("tool_choice asks for a call, but there are no tools");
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
