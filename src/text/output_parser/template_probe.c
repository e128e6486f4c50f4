/* Learns a template's syntax and skills by having it render small conversations. */
#include <stdio.h>

#include "base/memory.h"
#include "text/output_parser/call.h"
#include "text/output_parser/tool_prompt.h"

/* A script has a letter for each message:
 *   s, u, a  system, user, assistant     r, k  assistant with reasoning, as a member and as a part
 *   e        empty assistant             t     a tool's result
 *   c, p, x  assistant with one call, with two, and with one after text
 *   y        assistant with one call after reasoning and text
 * Each message holds the mark of its place, by which the prompt shows whether it was kept. */
#define MARK "probemark%zu"
#define TOOL "probe_tool"
#define PURPOSE "Probes a template"

static const char *const ids[] = {"probeid00", "probeid01"};

struct template_probe {
    const struct chat_template *chat;
    json_t *tools;
    bool offered;    /* the tools are in the request */
    unsigned skills; /* found so far */
    struct buffer prompt;
};

static json_t *make_call(const struct template_probe *template_probe, size_t index, const char *mark)
{
    json_t *arguments = template_probe->skills & SKILL_STRING_ARGUMENTS
                            ? json_sprintf("{\"key\": \"%s\"}", mark)
                            : json_pack("{ss}", "key", mark);
    return json_pack("{ss ss s{ss so}}", "id", ids[index], "type", "function", "function", "name", TOOL,
                     "arguments", arguments);
}

static json_t *make_message(const struct template_probe *template_probe, const char *script, size_t place)
{
    char mark[32], letter = script[place];
    snprintf(mark, sizeof mark, MARK, place);
    switch (letter) {
    case 't':
        return json_pack("{ss ss ss ss}", "role", "tool", "content", mark, "name", TOOL, "tool_call_id",
                         ids[script[place - 1] == 't']);
    case 'c':
    case 'p':
    case 'x':
        return json_pack("{ss ss? s[o* o]}", "role", "assistant", "content",
                         letter == 'x'                                 ? mark
                         : template_probe->skills & SKILL_NULL_CONTENT ? NULL
                                                                       : "",
                         "tool_calls", letter == 'p' ? make_call(template_probe, 0, "other") : NULL,
                         make_call(template_probe, letter == 'p', letter == 'x' ? "other" : mark));
    case 'y':
        return json_pack("{ss ss ss s[o]}", "role", "assistant", "content", mark, "reasoning_content",
                         "other", "tool_calls", make_call(template_probe, 0, "other"));
    case 'r':
        return json_pack("{ss ss ss}", "role", "assistant", "content", "other", "reasoning_content", mark);
    case 'k':
        return json_pack("{ss s[{ss ss}]}", "role", "assistant", "content", "type", "thinking", "thinking",
                         mark);
    default:
        return json_pack("{ss ss}", "role",
                         letter == 's'   ? "system"
                         : letter == 'u' ? "user"
                                         : "assistant",
                         "content", letter == 'e' ? "" : mark);
    }
}

/* Gives what follows the last mark, or NULL unless the prompt has all of them in order. */
static const char *render(struct template_probe *template_probe, const char *script)
{
    json_t *messages = json_new_array();
    for (size_t i = 0; script[i]; i++)
        json_array_append_new(messages, make_message(template_probe, script, i));
    json_t *request = json_pack("{so sO* sb}", "messages", messages, "tools",
                                template_probe->offered ? template_probe->tools : NULL, CHAT_NULL_CONTENT,
                                (template_probe->skills & SKILL_NULL_CONTENT) != 0);
    buffer_truncate(&template_probe->prompt, 0);
    const char *at = chat_template_render(template_probe->chat, request, &template_probe->prompt)
                         ? template_probe->prompt.data
                         : NULL;
    json_decref(request);
    for (size_t i = 0; at && script[i]; i++) {
        char mark[32];
        int size = snprintf(mark, sizeof mark, MARK, i);
        if (script[i] != 'e' && (at = strstr(at, mark)))
            at += size;
    }
    return at;
}

/* Whether the prompt of "uct" has its call in this markup, shortly before the mark in its arguments. */
static bool has_call(const struct template_probe *template_probe, const struct markup *markup)
{
    struct input input = {{template_probe->prompt.data, template_probe->prompt.size}, true, false};
    size_t mark = strstr(input.text.data, "probemark1") - input.text.data;
    struct scan scan = {0};
    struct buffer arguments = {0};
    bool found = false;
    for (size_t at = mark - smaller(mark, 512); !found && at < mark; at++) {
        scan_begin(&scan, markup, markup->bare ? "" : markup->open, markup->call, at);
        found = scan_run(&scan, input) == MATCH_YES &&
                call_read(&scan, input.text, template_probe->tools, &arguments) &&
                strcmp(arguments.data, "{\"key\": \"probemark1\"}") == 0 &&
                (!markup->bare || memmem(input.text.data + at, scan.at - at, markup->arguments_key,
                                         strlen(markup->arguments_key)));
    }
    buffer_free(&scan.parameters);
    buffer_free(&arguments);
    return found;
}

/* Whether its blanks are the markup's as well. */
static bool has_exact_call(const struct template_probe *template_probe, const struct markup *markup)
{
    json_t *calls = json_pack("[{ss s{ss}}]", "name", TOOL, "arguments", "key", "probemark1");
    struct buffer text = {0};
    tool_prompt_write_calls(&text, markup, calls);
    bool found = calls && !text.failed && strstr(template_probe->prompt.data, text.data);
    buffer_free(&text);
    json_decref(calls);
    return found;
}

static const struct markup *find_markup(struct template_probe *template_probe)
{
    for (size_t way = 0; way < 4; way++) {
        template_probe->skills =
            SKILL_CALLS | (way & 1 ? SKILL_STRING_ARGUMENTS : 0) | (way & 2 ? SKILL_NULL_CONTENT : 0);
        bool rendered = render(template_probe, "uct");
        const struct markup *found = NULL;
        for (const struct markup *markup = MARKUPS; rendered && markup->name; markup++)
            if (has_call(template_probe, markup) && (!found || has_exact_call(template_probe, markup)))
                found = markup;
        if (found)
            return found;
    }
    template_probe->skills = 0;
    return NULL;
}

static void find_skills(struct template_probe *template_probe)
{
    static const struct {
        const char *script;
        enum skill skill;
    } trials[] = {{"su", SKILL_SYSTEM},           {"ssuasu", SKILL_MORE_SYSTEMS},
                  {"uuaau", SKILL_REPEATS},       {"au", SKILL_ASSISTANT_FIRST},
                  {"ueu", SKILL_EMPTY},           {"uptt", SKILL_PARALLEL},
                  {"uxt", SKILL_TEXT_WITH_CALLS}, {"uctu", SKILL_USER_AFTER_RESULT},
                  {"uyt", SKILL_ALL_WITH_CALLS}};
    for (size_t i = 0; i < COUNT_OF(trials); i++)
        template_probe->skills |= render(template_probe, trials[i].script) ? trials[i].skill : 0;
    if (template_probe->skills & SKILL_CALLS && !render(template_probe, "suct"))
        template_probe->skills &= ~(SKILL_SYSTEM | SKILL_MORE_SYSTEMS);
    if (template_probe->skills & SKILL_CALLS && !render(template_probe, "ct"))
        template_probe->skills &= ~SKILL_ASSISTANT_FIRST;
    if (template_probe->skills & SKILL_NULL_CONTENT)
        template_probe->skills &= ~SKILL_TEXT_WITH_CALLS;
    if (render(template_probe, "uc") && strstr(template_probe->prompt.data, ids[0]))
        template_probe->skills |= SKILL_IDS;
    if (render(template_probe, "u") && strstr(template_probe->prompt.data, PURPOSE))
        template_probe->skills |= SKILL_TOOLS;
    const char *rest = render(template_probe, "ur") ? NULL : render(template_probe, "uk");
    if (rest && span_starts_with(span_of(rest), span_of(BRACKETED_THINKING.close)))
        template_probe->skills |= SKILL_THINKING_PARTS;
}

/* Keeps what the template writes from the end of a message to the start of the reply. */
static void keep_turn(struct tool_format *tool_format, size_t index, const char *rest)
{
    const char *markers[] = {tool_format->thinking->open, tool_format->thinking->close};
    struct span turn = span_of(rest ? rest : "");
    for (size_t i = 0; i < (tool_format->markup->channels ? 1 : 2); i++) { /* there all messages end alike */
        const char *marker = strstr(turn.data, markers[i]);
        turn.size = marker ? smaller(turn.size, marker - turn.data) : turn.size;
    }
    turn = trim_blanks(turn);
    size_t size = smaller(turn.size, sizeof tool_format->turns[index] - 1);
    memcpy(tool_format->turns[index], turn.data + turn.size - size, size);
}

void syntax_study(struct tool_format *tool_format, const struct chat_template *chat)
{
    struct template_probe template_probe = {.chat = chat, .offered = true};
    template_probe.tools =
        json_pack("[{ss s{ss ss s{ss s{s{ss ss}} s[s]}}}]", "type", "function", "function", "name", TOOL,
                  "description", PURPOSE, "parameters", "type", "object", "properties", "key", "type",
                  "string", "description", "Any text", "required", "key");
    const struct markup *markup = find_markup(&template_probe);
    bool bracketed = chat_template_mentions(chat, BRACKETED_THINKING.open);
    *tool_format = (struct tool_format){.markup = markup ? markup : MARKUPS};
    tool_format->thinking = bracketed ? &BRACKETED_THINKING : tool_format->markup->thinking;
    tool_format->reasons = bracketed || chat_template_mentions(chat, tool_format->thinking->close);
    if (markup) {
        find_skills(&template_probe);
        tool_format->skills[1] = template_probe.skills;
        keep_turn(tool_format, 1, render(&template_probe, "uct"));
    }
    template_probe.offered = false;
    if (find_markup(&template_probe) != markup)
        template_probe.skills = 0;
    find_skills(&template_probe);
    tool_format->skills[0] = template_probe.skills;
    keep_turn(tool_format, 0, render(&template_probe, "u"));
    json_decref(template_probe.tools);
    buffer_free(&template_probe.prompt);
}
