/* The part of a request that is about a conversation. */
#include "base/json_fields.h"
#include "engine/engine.h"
#include "engine/image_prompt.h"

static bool settle_variables(struct request_params *params, const struct engine *engine)
{
    json_t *body = params->body;
    if (!field_is(body, "chat_template_kwargs", JSON_OBJECT) ||
        !field_is(body, "role_mapping", JSON_OBJECT) || !field_is(body, "reasoning_effort", JSON_STRING))
        return false;
    json_t *variables = json_deep_copy(engine->settings.template_variables);
    if (json_member(body, "reasoning_effort"))
        field_set(variables, "reasoning_effort", NULL);
    if (json_member(body, "role_mapping"))
        json_object_set(variables, "role_mapping", json_member(body, "role_mapping"));
    if (params->form.schema && !params->form.bare) /* Muse's template tells the model of it */
        field_set(
            variables, "response_format",
            json_pack("{s:s, s:{s:O}}", "type", "json_schema", "json_schema", "schema", params->form.schema));
    json_object_update(variables, json_member(body, "chat_template_kwargs"));
    if (!json_member(variables, "thinking")) /* DeepSeek's name for it */
        field_set(variables, "thinking", json_incref(json_member(variables, "enable_thinking")));
    const json_t *thinks = json_member(variables, "enable_thinking");
    if (json_is_boolean(thinks) && !json_member(variables, "thinking_mode") && /* and MiniMax M3's */
        chat_template_mentions(engine->text_processor->chat, "<mm:think>"))
        field_set(variables, "thinking_mode", json_of_text(json_is_true(thinks) ? "enabled" : "disabled"));
    field_set(body, "chat_template_kwargs", variables);
    return true;
}

/* Each template knows only some efforts, and clients send whichever they like. One that is refused gives way
 * to the nearest that is not, the higher of two. */
static bool render(struct request_params *params, const struct chat_template *chat,
                   struct chat_images *images)
{
    static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    if (conversation_render(chat, params->body, images, &params->text))
        return true;
    char refusal[ERROR_CAPACITY];
    error_copy(refusal);
    size_t wanted = 0;
    while (wanted < COUNT_OF(efforts) && !json_text_is(params->body, "reasoning_effort", efforts[wanted]))
        wanted++;
    for (size_t turn = 2; wanted < COUNT_OF(efforts) && turn < 2 * COUNT_OF(efforts); turn++) {
        size_t other = turn % 2 ? wanted - turn / 2 : wanted + turn / 2;
        if (other == 0 || other >= COUNT_OF(efforts))
            continue;
        field_set(params->body, "reasoning_effort", json_of_text(efforts[other]));
        if (conversation_render(chat, params->body, images, &params->text))
            return true;
    }
    return failure("%s", refusal);
}

/* Deferred tools are left out of the prompt. Gives NULL if there are no others. */
static json_t *tools_for_prompt(const json_t *tools)
{
    json_t *listed = NULL;
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_member(json_array_get(tools, i), "defer_loading"))
            json_array_append(listed = listed ? listed : json_new_array(), json_array_get(tools, i));
    return listed;
}

static bool add_images(struct request_params *params, const struct engine *engine, const json_t *images)
{
    struct image_prompt prompt = {engine->model, engine->text_processor->tokenizer,
                                  engine->settings.image_access, .context = params->context};
    bool ok = image_prompt_expand(&prompt, images, params->prompts, &params->images);
    params->cut_short = prompt.cut_short;
    return ok;
}

bool params_read_conversation(struct request_params *params, const struct engine *engine)
{
    json_t *body = params->body;
    if (!params_read_tools(params) || !field_needed(body, "messages", JSON_ARRAY) ||
        !params_read_format(params) || !settle_variables(params, engine))
        return false;
    json_t *tools = json_incref(json_member(body, "tools"));
    field_set(body, "tools", tools_for_prompt(tools));
    struct chat_images images = {0};
    bool ok = chat_images_take(&images, json_member(body, "messages")) &&
              (!json_array_size(images.taken) || model_check_tower(engine->model)) &&
              render(params, engine->text_processor->chat, &images);
    field_set(body, "tools", tools);
    ok = ok && params_make_prompts(params, 1) &&
         params_encode_prompt(params, engine->text_processor, params->text.data, params->text.size,
                              TEXT_RENDERED, params->prompts) &&
         (params->cut_short || add_images(params, engine, images.rendered));
    chat_images_free(&images);
    return ok;
}

static bool read_budget(struct request_params *params, const struct text_processor *text_processor)
{
    const char *end = tool_format_reasoning_end(params->form.tool_format);
    return !json_member(params->body, "thinking_token_budget") ||
           (field_count(params->body, "thinking_token_budget", -1, INT32_MAX, &params->reasoning_budget) &&
            text_processor_encode(text_processor, end, strlen(end), TEXT_FRAGMENT, &params->conclusion));
}

bool params_read_chat(struct request_params *params, struct engine *engine)
{
    params->form.tool_format = engine->tool_format;
    return params_read_settings(params, engine) && field_truth(params->body, "logprobs", &params->scored) &&
           params_read_conversation(params, engine) && params_read_tool_choice(params) &&
           read_budget(params, engine->text_processor) && params_finish(params, engine);
}
