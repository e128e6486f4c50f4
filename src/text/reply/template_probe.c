/* Learns a template's syntax and skills by having it render small conversations. */
#include <stdio.h>

#include "base/memory.h"
#include "text/reply/call.h"

/* A script has a letter for each message:
 *   s, u, a  system, user, assistant     r, k  assistant with reasoning, as a member and as a part
 *   e        empty assistant             t     a tool's result
 *   c, p, x  assistant with one call, with two, and with one after text
 * Each message holds the mark of its place, by which the prompt shows whether it was kept. */
#define MARK "probemark%zu"
#define TOOL "probe_tool"
#define PURPOSE "Probes a template"

static const char *const ids[] = {"probeid00", "probeid01"};

struct study {
    const struct chat_template *chat;
    json_t *tools;
    bool offered;    /* the tools are in the request */
    unsigned skills; /* found so far */
    struct buffer prompt;
};

static json_t *make_call(const struct study *study, size_t index, const char *mark)
{
    json_t *arguments = study->skills & SKILL_STRING_ARGUMENTS ? json_sprintf("{\"key\": \"%s\"}", mark)
                                                               : json_pack("{ss}", "key", mark);
    return json_pack("{ss ss s{ss so}}", "id", ids[index], "type", "function", "function", "name", TOOL,
                     "arguments", arguments);
}

static json_t *make_message(const struct study *study, const char *script, size_t place)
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
                         letter == 'x'                        ? mark
                         : study->skills & SKILL_NULL_CONTENT ? NULL
                                                              : "",
                         "tool_calls", letter == 'p' ? make_call(study, 0, "other") : NULL,
                         make_call(study, letter == 'p', letter == 'x' ? "other" : mark));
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
static const char *render(struct study *study, const char *script)
{
    json_t *messages = json_new_array();
    for (size_t i = 0; script[i]; i++)
        json_array_append_new(messages, make_message(study, script, i));
    json_t *request =
        json_pack("{so sO* sb}", "messages", messages, "tools", study->offered ? study->tools : NULL,
                  CHAT_NULL_CONTENT, (study->skills & SKILL_NULL_CONTENT) != 0);
    buffer_truncate(&study->prompt, 0);
    const char *at = chat_template_render(study->chat, request, &study->prompt) ? study->prompt.data : NULL;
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
static bool has_call(const struct study *study, const struct markup *markup)
{
    struct input input = {{study->prompt.data, study->prompt.size}, true, false};
    size_t mark = strstr(input.text.data, "probemark1") - input.text.data;
    struct scan scan = {0};
    struct buffer arguments = {0};
    bool found = false;
    for (size_t at = mark - smaller(mark, 512); !found && at < mark; at++) {
        scan_begin(&scan, markup, markup->bare ? "" : markup->open, markup->call, at);
        found = scan_run(&scan, input) == MATCH_YES &&
                call_read(&scan, input.text, study->tools, &arguments) &&
                strcmp(arguments.data, "{\"key\": \"probemark1\"}") == 0 &&
                (!markup->bare || memmem(input.text.data + at, scan.at - at, markup->arguments_key,
                                         strlen(markup->arguments_key)));
    }
    buffer_free(&scan.parameters);
    buffer_free(&arguments);
    return found;
}

static const struct markup *find_markup(struct study *study)
{
    for (size_t way = 0; way < 4; way++) {
        study->skills =
            SKILL_CALLS | (way & 1 ? SKILL_STRING_ARGUMENTS : 0) | (way & 2 ? SKILL_NULL_CONTENT : 0);
        bool rendered = render(study, "uct");
        for (const struct markup *markup = MARKUPS; rendered && markup->name; markup++)
            if (has_call(study, markup))
                return markup;
    }
    study->skills = 0;
    return NULL;
}

static void find_skills(struct study *study)
{
    static const struct {
        const char *script;
        enum skill skill;
    } trials[] = {{"su", SKILL_SYSTEM},           {"ssuasu", SKILL_MORE_SYSTEMS},
                  {"uuaau", SKILL_REPEATS},       {"au", SKILL_ASSISTANT_FIRST},
                  {"ueu", SKILL_EMPTY},           {"uptt", SKILL_PARALLEL},
                  {"uxt", SKILL_TEXT_WITH_CALLS}, {"uctu", SKILL_USER_AFTER_RESULT}};
    for (size_t i = 0; i < COUNT_OF(trials); i++)
        study->skills |= render(study, trials[i].script) ? trials[i].skill : 0;
    if (study->skills & SKILL_CALLS && !render(study, "suct"))
        study->skills &= ~(SKILL_SYSTEM | SKILL_MORE_SYSTEMS);
    if (study->skills & SKILL_CALLS && !render(study, "ct"))
        study->skills &= ~SKILL_ASSISTANT_FIRST;
    if (study->skills & SKILL_NULL_CONTENT)
        study->skills &= ~SKILL_TEXT_WITH_CALLS;
    if (render(study, "uc") && strstr(study->prompt.data, ids[0]))
        study->skills |= SKILL_IDS;
    if (render(study, "u") && strstr(study->prompt.data, PURPOSE))
        study->skills |= SKILL_TOOLS;
    const char *rest = render(study, "ur") ? NULL : render(study, "uk");
    if (rest && span_starts_with(span_of(rest), span_of(BRACKETED_THINKING.close)))
        study->skills |= SKILL_THINKING_PARTS;
}

/* Keeps what the template writes from the end of a message to the start of the reply. */
static void keep_turn(struct syntax *syntax, size_t index, const char *rest)
{
    const char *markers[] = {syntax->thinking->open, syntax->thinking->close};
    struct span turn = span_of(rest ? rest : "");
    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        const char *marker = strstr(turn.data, markers[i]);
        turn.size = marker ? smaller(turn.size, marker - turn.data) : turn.size;
    }
    turn = trim_blanks(turn);
    size_t size = smaller(turn.size, sizeof syntax->turns[index] - 1);
    memcpy(syntax->turns[index], turn.data + turn.size - size, size);
}

void syntax_study(struct syntax *syntax, const struct chat_template *chat)
{
    struct study study = {.chat = chat, .offered = true};
    study.tools = json_pack("[{ss s{ss ss s{ss s{s{ss ss}} s[s]}}}]", "type", "function", "function", "name",
                            TOOL, "description", PURPOSE, "parameters", "type", "object", "properties", "key",
                            "type", "string", "description", "Any text", "required", "key");
    const struct markup *markup = find_markup(&study);
    bool bracketed = chat_template_mentions(chat, BRACKETED_THINKING.open);
    *syntax = (struct syntax){.markup = markup ? markup : MARKUPS};
    syntax->thinking = bracketed ? &BRACKETED_THINKING : syntax->markup->thinking;
    syntax->reasons = bracketed || chat_template_mentions(chat, syntax->thinking->close);
    if (markup) {
        find_skills(&study);
        syntax->skills[1] = study.skills;
        keep_turn(syntax, 1, render(&study, "uct"));
    }
    study.offered = false;
    if (find_markup(&study) != markup)
        study.skills = 0;
    find_skills(&study);
    syntax->skills[0] = study.skills;
    keep_turn(syntax, 0, render(&study, "u"));
    json_decref(study.tools);
    buffer_free(&study.prompt);
}
