/* The part of a request that is about its tools. */
#include "base/json_fields.h"
#include "engine/request_params.h"
#include "text/output_parser/schema.h"

static const char *tool_name(const json_t *tool)
{
    return json_text(tool_function(tool), "name");
}

static bool check_function(const json_t *tool)
{
    const json_t *function = json_member(tool, "function");
    return field_needed(tool, "function", JSON_OBJECT) && field_needed(function, "name", JSON_STRING) &&
           field_is(function, "parameters", JSON_OBJECT);
}

/* A tool of another type is one that a provider would run itself. */
bool params_read_tools(struct request_params *params)
{
    const json_t *tools = json_member(params->body, "tools");
    if (json_array_size(tools) > YOKE_MAX_TOOLS)
        return failure("there are %zu tools, but the limit is %d", json_array_size(tools), YOKE_MAX_TOOLS);
    json_t *functions = json_new_array();
    bool ok = field_is(params->body, "tools", JSON_ARRAY);
    for (size_t i = 0; ok && i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        if (strcmp(type_of(tool, "function"), "function") != 0)
            continue;
        if (!json_is_true(json_member(tool, "defer_loading")))
            field_set(tool, "defer_loading", NULL);
        ok = (check_function(tool) || failure_within("tools[%zu]", i)) &&
             list_add(functions, json_incref(tool));
    }
    field_set(params->body, "tools", json_array_size(functions) ? json_incref(functions) : NULL);
    json_decref(functions);
    return ok;
}

/* The prompt keeps all tools, which is what the field is for. */
static void allow_only(struct request_params *params, const json_t *allowed)
{
    const json_t *tools = json_member(params->body, "tools");
    json_t *names = json_new_object(), *kept = json_new_array();
    for (size_t i = 0; i < json_array_size(allowed); i++)
        json_object_set_new(names, tool_name(json_array_get(allowed, i)), json_true());
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_member(names, tool_name(json_array_get(tools, i))))
            json_array_append(kept, json_array_get(tools, i));
    json_decref(names);
    field_set(params->body, "tools", kept);
}

bool params_read_tool_choice(struct request_params *params)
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
    } else if (!mode && (form->tool = tool_name(choice))) {
        mode = "required";
    } else if (!mode && json_text(choice, "type") && !json_text_is(choice, "type", "function")) {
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
