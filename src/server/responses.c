/* OpenAI's responses. A request is rewritten as a chat's, in place. Nothing is stored between requests. */
#include <string.h>

#include "server/message_builder.h"
#include "server/response.h"
#include "server/tools.h"

static const char TOOL_SEARCH[] = "tool_search";

static bool add_reasoning(json_t *messages, const json_t *item)
{
    const json_t *parts =
        json_member(item, json_array_size(json_member(item, "content")) ? "content" : "summary");
    struct buffer text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_member(json_array_get(parts, i), "text");
        buffer_append_text(&text, i ? "\n\n" : "");
        if (json_is_string(part))
            buffer_append(&text, json_string_value(part), json_string_length(part));
    }
    json_t *string = json_of_bytes(text.data, text.size);
    bool ok = !text.failed && builder_add_reasoning(messages, string);
    json_decref(string);
    buffer_free(&text);
    return ok;
}

/* What the model calls a function, which may be in a namespace. */
static json_t *full_name(const char *space, const json_t *function)
{
    return json_pack("s++", space ? space : "", space ? "__" : "", json_text(function, "name"));
}

/* Takes `arguments`. */
static bool add_call(json_t *messages, const json_t *item, json_t *arguments)
{
    bool searches = json_text_is(item, "type", "tool_search_call");
    json_t *name = searches ? json_of_text(TOOL_SEARCH) : full_name(json_text(item, "namespace"), item);
    bool ok = (searches || field_needed(item, "name", JSON_STRING)) &&
              builder_add_call(messages, json_member(item, "call_id"), name, arguments);
    json_decref(name);
    json_decref(arguments);
    return ok;
}

static bool add_tools(json_t *tools, const json_t *holder, const char *space);

static bool add_found_tools(json_t *messages, const json_t *item, const json_t *tools)
{
    json_t *found = json_new_array(), *lines = json_new_array();
    bool ok = add_tools(found, item, NULL);
    for (size_t i = 0; i < json_array_size(found); i++)
        if (tools_name(json_array_get(found, i)))
            list_add(lines, content_of_found_tool(tools, tools_name(json_array_get(found, i))));
    if (json_array_size(lines) == 0)
        list_add(lines, json_of_text("No tool was found."));
    ok = ok && builder_add_result(messages, json_member(item, "call_id"), lines, false, tools);
    json_decref(found);
    json_decref(lines);
    return ok;
}

/* Items of other types, such as the calls of hosted tools, are left out. */
static bool add_item(json_t *messages, const json_t *item, const json_t *tools)
{
    const char *type = type_of(item, "message");
    if (strcmp(type, "message") == 0)
        return field_needed(item, "role", JSON_STRING) &&
               builder_add_content(messages, json_text(item, "role"), json_member(item, "content"), tools);
    if (strcmp(type, "reasoning") == 0)
        return add_reasoning(messages, item);
    if (strcmp(type, "function_call") == 0 || strcmp(type, "tool_search_call") == 0)
        return add_call(messages, item, json_incref(json_member(item, "arguments")));
    if (strcmp(type, "custom_tool_call") == 0)
        return add_call(messages, item, json_pack("{s:O*}", CUSTOM_INPUT, json_member(item, "input")));
    if (strcmp(type, "function_call_output") == 0 || strcmp(type, "custom_tool_call_output") == 0)
        return builder_add_result(messages, json_member(item, "call_id"), json_member(item, "output"), false,
                                  tools);
    return strcmp(type, "tool_search_output") != 0 || add_found_tools(messages, item, tools);
}

static bool rewrite_input(json_t *body)
{
    json_t *input = json_member(body, "input"), *instructions = json_member(body, "instructions"),
           *messages = json_new_array();
    bool ok = field_is(body, "instructions", JSON_STRING) &&
              (!instructions || builder_add_text(messages, "system", instructions, false)) &&
              (json_is_string(input)
                   ? builder_add_text(messages, "user", input, false)
                   : json_array_size(input) || failure("input is required, as a string or items"));
    for (size_t i = 0; ok && i < json_array_size(input); i++)
        ok = add_item(messages, json_array_get(input, i), json_member(body, "tools")) ||
             failure_within("input[%zu]", i);
    field_set(body, "messages", messages);
    return ok;
}

static bool is_client_search(const json_t *tool)
{
    return json_text_is(tool, "type", TOOL_SEARCH) && json_text_is(tool, "execution", "client");
}

/* Hosted tools stay as they are, to be left out like a chat's. */
static bool add_tools(json_t *tools, const json_t *holder, const char *space)
{
    const json_t *given = json_member(holder, "tools");
    bool ok = field_is(holder, "tools", JSON_ARRAY);
    for (size_t i = 0; ok && i < json_array_size(given); i++) {
        json_t *tool = json_array_get(given, i);
        if (json_text_is(tool, "type", "namespace") && !space) {
            ok = field_needed(tool, "name", JSON_STRING) && add_tools(tools, tool, json_text(tool, "name"));
        } else if (json_text_is(tool, "type", "function")) {
            json_t *function = tools_function(tool, "parameters");
            field_set(json_member(function, "function"), "name", full_name(space, tool));
            ok = list_add(tools, function);
        } else if (json_text_is(tool, "type", "custom")) {
            json_t *custom = json_copy(tool);
            field_set(custom, "name", full_name(space, tool));
            ok = list_add(tools, json_pack("{s:s, s:o}", "type", "custom", "custom", custom));
        } else if (is_client_search(tool)) {
            json_t *function = tools_function(tool, "parameters");
            field_set(json_member(function, "function"), "name", json_of_text(TOOL_SEARCH));
            ok = list_add(tools, function);
        } else {
            ok = list_add(tools, json_incref(tool));
        }
    }
    return ok;
}

/* Tools that an item of the input brings can be called from then on. A search's result describes its own. */
static bool add_later_tools(json_t *tools, const json_t *item)
{
    bool found = json_text_is(item, "type", "tool_search_output");
    json_t *more = json_new_array();
    bool ok = (!found && !json_text_is(item, "type", "additional_tools")) || add_tools(more, item, NULL);
    for (size_t i = 0; ok && i < json_array_size(more); i++) {
        json_t *tool = json_array_get(more, i);
        const char *name = tools_name(tool);
        size_t known = 0;
        while (name && known < json_array_size(tools) &&
               !(tools_name(json_array_get(tools, known)) &&
                 strcmp(tools_name(json_array_get(tools, known)), name) == 0))
            known++;
        field_set(json_member(tool, "custom") ? json_member(tool, "custom") : tool, "defer_loading",
                  json_boolean(found));
        ok = !name || known < json_array_size(tools) || list_add(tools, json_incref(tool));
    }
    json_decref(more);
    return ok;
}

static bool rewrite_tools(json_t *body)
{
    const json_t *input = json_member(body, "input");
    json_t *tools = json_new_array();
    bool ok = add_tools(tools, body, NULL);
    for (size_t i = 0; ok && i < json_array_size(input) && json_array_size(tools) <= YOKE_MAX_TOOLS; i++)
        ok = add_later_tools(tools, json_array_get(input, i));
    field_set(body, "tools", tools);
    return ok;
}

static bool rewrite_options(json_t *body)
{
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt", "background",
                                           NULL};
    if (!fields_unsupported(body, stateful))
        return failure("%s, since responses are not stored; send the whole conversation as input",
                       error_message());
    size_t most = 0;
    const json_t *included = json_member(body, "include");
    for (size_t i = 0; i < json_array_size(included); i++) {
        const char *name = json_string_value(json_array_get(included, i));
        if (name && strcmp(name, "message.output_text.logprobs") == 0)
            field_set(body, "logprobs", json_true());
    }
    field_set(body, "max_completion_tokens", json_incref(json_member(body, "max_output_tokens")));
    field_set(body, "response_format", json_incref(json_member(json_member(body, "text"), "format")));
    field_set(body, "n", NULL);
    return field_is(body, "reasoning", JSON_OBJECT) && field_is(body, "text", JSON_OBJECT) &&
           field_count(body, "max_output_tokens", -1, INT32_MAX, &most);
}

/* A response repeats the settings that it was asked for. */
static json_t *copy_settings(const json_t *body, const struct server_settings *usual)
{
    json_t *settings = json_pack("{s:n, s:n, s:{}, s:b, s:n, s:f, s:f, s:{s:{s:s}}, s:s, s:[], s:n}",
                                 "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", true,
                                 "reasoning", "temperature", usual->temperature, "top_p", usual->top_p,
                                 "text", "format", "type", "text", "tool_choice", "auto", "tools", "user");
    for (json_entry *entry = json_first(settings); entry; entry = json_next(entry))
        if (json_member(body, json_key(entry)))
            json_object_set_new(settings, json_key(entry),
                                json_deep_copy(json_member(body, json_key(entry))));
    return settings;
}

static bool rewrite(struct response *response, json_t *body)
{
    response->settings = copy_settings(body, response->server->settings);
    return rewrite_options(body) && rewrite_tools(body) && tools_normalize(body, response->custom_tools) &&
           rewrite_input(body);
}

/* The words for each kind of block. */
enum { WORDING_CUSTOM_CALL = YOKE_EVENT_TOOL_CALL + 1, WORDING_SEARCH };

static const struct wording {
    const char *id, *item, *part, *events;
} WORDINGS[] = {
    [YOKE_EVENT_REASONING] = {"rs_", "reasoning", "reasoning_text", "response.reasoning_text"},
    [YOKE_EVENT_TEXT] = {"msg_", "message", "output_text", "response.output_text"},
    [YOKE_EVENT_TOOL_CALL] = {"fc_", "function_call", NULL, "response.function_call_arguments"},
    [WORDING_CUSTOM_CALL] = {"ctc_", "custom_tool_call", NULL, "response.custom_tool_call_input"},
    [WORDING_SEARCH] = {"tsc_", "tool_search_call", NULL, NULL},
};

static const struct wording *wording_of(const struct response *response, const struct content_block *block)
{
    const json_t *tools = json_member(response->settings, "tools");
    bool named_search =
        block->kind == YOKE_EVENT_TOOL_CALL && strcmp(json_string_value(block->name), TOOL_SEARCH) == 0;
    for (size_t i = 0; named_search && i < json_array_size(tools); i++)
        if (is_client_search(json_array_get(tools, i)))
            return &WORDINGS[WORDING_SEARCH];
    return &WORDINGS[block->is_custom ? WORDING_CUSTOM_CALL : block->kind];
}

static json_t *scores_of(struct response *response, const struct content_block *block)
{
    return output_placeholder(&response->output, &response->choices->logprobs, LOGPROBS_ENTRIES,
                              block->first_score, block->end_score);
}

static json_t *json_of_part(struct response *response, const struct content_block *block)
{
    json_t *part = json_pack("{s:s, s:o}", "type", WORDINGS[block->kind].part, "text", block_text(block));
    if (block->kind == YOKE_EVENT_TEXT)
        json_object_update_new(
            part, json_pack("{s:[], s:o}", "annotations", "logprobs", scores_of(response, block)));
    return part;
}

/* Undoes full_name. */
static json_t *names_of(const struct response *response, const struct content_block *call)
{
    const json_t *tools = json_member(response->settings, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *space = json_array_get(tools, i), *members = json_member(space, "tools");
        for (size_t k = 0; k < json_array_size(members); k++) {
            json_t *member = json_array_get(members, k), *name = full_name(json_text(space, "name"), member);
            bool found = json_equal(name, call->name);
            json_decref(name);
            if (found)
                return json_pack("{s:O, s:O}", "name", json_member(member, "name"), "namespace",
                                 json_member(space, "name"));
        }
    }
    return json_pack("{s:O}", "name", call->name);
}

static json_t *json_of_item(struct response *response, const struct content_block *block, bool done)
{
    const struct choice_output *choice = response->choices;
    const struct wording *wording = wording_of(response, block);
    bool cut_off = block->kind == YOKE_EVENT_TOOL_CALL
                       ? block->unfinished
                       : choice->finish_info.cut_off && block == last_block(choice);
    json_t *item =
        json_pack("{s:s+, s:s, s:s}", "id", wording->id, block->key, "type", wording->item, "status",
                  !done     ? "in_progress"
                  : cut_off ? "incomplete"
                            : "completed");
    if (block->kind == YOKE_EVENT_TOOL_CALL) {
        field_set(item, "call_id", json_pack("s+", "call_", block->key));
        if (wording == &WORDINGS[WORDING_SEARCH])
            json_object_update_new(item, json_pack("{s:s, s:o}", "execution", "client", "arguments",
                                                   done ? block_arguments(block) : json_new_object()));
        else
            json_object_update_new(item, names_of(response, block));
        if (wording->events)
            field_set(item, block->is_custom ? "input" : "arguments", block_text(block));
        return item;
    }
    field_set(item, "content", done ? json_pack("[o]", json_of_part(response, block)) : json_new_array());
    if (block->kind == YOKE_EVENT_TEXT)
        field_set(item, "role", json_of_text("assistant"));
    else
        field_set(item, "summary", json_new_array());
    return item;
}

static json_t *json_of_usage(const struct response *response)
{
    struct usage_counts usage = response_usage(response);
    return json_pack("{s:I, s:{s:I, s:i}, s:I, s:{s:I}, s:I}", "input_tokens", usage.prompt,
                     "input_tokens_details", "cached_tokens", usage.cached, "cache_write_tokens", 0,
                     "output_tokens", usage.generated, "output_tokens_details", "reasoning_tokens",
                     usage.reasoning, "total_tokens", usage.prompt + usage.generated);
}

static const char *status_of(const struct response *response)
{
    return response->status != 200                  ? "failed"
           : !response->ended                       ? "in_progress"
           : response->choices->finish_info.cut_off ? "incomplete"
                                                    : "completed";
}

/* With so many of its items. */
static json_t *json_of_response(struct response *response, size_t items)
{
    const struct choice_output *choice = response->choices;
    json_t *output = json_new_array(), *error = NULL;
    if (response->status != 200)
        error = json_pack("{s:s, s:o}", "code", "server_error", "message", json_of_text(error_message()));
    for (size_t i = 0; i < items; i++)
        list_add(output, json_of_item(response, &choice->blocks[i], true));
    json_t *object = json_pack(
        "{s:s+, s:s, s:I, s:o, s:s, s:o?, s:o?, s:o, s:o?, s:b, s:n}", "id", "resp_", response->key, "object",
        "response", "created_at", (json_int_t)response->created, "model", json_of_text(response->model),
        "status", status_of(response), "error", error, "incomplete_details",
        choice->finish_info.cut_off ? json_pack("{s:s}", "reason", "max_output_tokens") : NULL, "output",
        output, "usage", response->ended ? json_of_usage(response) : NULL, "store", false,
        "previous_response_id");
    json_object_update(object, response->settings);
    return object;
}

static json_t *whole(struct response *response)
{
    return json_of_response(response, response->choices->block_count);
}

/* The event's type is `subject`.`verb`. Takes `members`. */
static void send_event(struct response *response, const char *subject, const char *verb, json_t *members)
{
    json_t *event = json_pack("{s:s++, s:I}", "type", subject, ".", verb, "sequence_number",
                              (json_int_t)response->event_count);
    json_object_update_new(event, members);
    response_send(response, event);
}

static void send_response(struct response *response, const char *verb)
{
    send_event(response, "response", verb, json_pack("{s:o}", "response", whole(response)));
}

static void send_item(struct response *response, const struct choice_output *choice, bool done)
{
    send_event(response, "response.output_item", done ? "done" : "added",
               json_pack("{s:I, s:o}", "output_index", (json_int_t)choice->block_count - 1, "item",
                         json_of_item(response, last_block(choice), done)));
}

/* About something within the last item. */
static void send_within(struct response *response, const char *subject, const char *verb, json_t *members)
{
    const struct choice_output *choice = response->choices;
    const struct content_block *block = last_block(choice);
    json_object_update_new(members, json_pack("{s:s+, s:I, s:o*}", "item_id", wording_of(response, block)->id,
                                              block->key, "output_index", (json_int_t)choice->block_count - 1,
                                              "content_index",
                                              block->kind == YOKE_EVENT_TOOL_CALL ? NULL : json_integer(0)));
    send_event(response, subject, verb, members);
}

static void emit_block(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    const struct content_block *block = last_block(choice);
    const char *events = wording_of(response, block)->events;
    bool answer = block->kind == YOKE_EVENT_TEXT, call = block->kind == YOKE_EVENT_TOOL_CALL;
    if (event_kind == STREAM_EVENT_BLOCK_GROWS && !events)
        return;
    if (event_kind == STREAM_EVENT_BLOCK_GROWS) {
        json_t *scores = answer ? new_logprobs(response, choice, LOGPROBS_ENTRIES) : NULL;
        choice->scores_sent = choice->logprobs.count;
        send_within(response, events, "delta",
                    json_pack("{s:o, s:o*}", "delta", take_new_text(choice), "logprobs", scores));
        return;
    }
    bool done = event_kind == STREAM_EVENT_BLOCK_CLOSES;
    if (done && events)
        send_within(response, events, "done",
                    json_pack("{s:o, s:O*, s:o*}",
                              block->is_custom ? "input"
                              : call           ? "arguments"
                                               : "text",
                              block_text(block), "name", call && !block->is_custom ? block->name : NULL,
                              "logprobs", answer ? scores_of(response, block) : NULL));
    if (!done)
        send_item(response, choice, false);
    if (!call)
        send_within(response, "response.content_part", done ? "done" : "added",
                    json_pack("{s:o}", "part", json_of_part(response, block)));
    if (done)
        send_item(response, choice, true);
}

static void emit(struct response *response, enum stream_event event_kind, struct choice_output *choice)
{
    if (event_kind == STREAM_EVENT_BEGIN)
        send_response(response, "created");
    if (event_kind == STREAM_EVENT_BEGIN || event_kind == STREAM_EVENT_END ||
        event_kind == STREAM_EVENT_FAILURE)
        send_response(response, status_of(response));
    else if (event_kind == STREAM_EVENT_SILENCE)
        send_event(response, "response", "in_progress",
                   json_pack("{s:o}", "response", json_of_response(response, 0)));
    else if (choice && event_kind != STREAM_EVENT_CHOICE_ENDS)
        emit_block(response, event_kind, choice);
}

const struct api_adapter RESPONSES_ADAPTER = {FRAMING_NAMED_SSE,    YOKE_CHAT, rewrite, whole, emit,
                                              .error = openai_error};
