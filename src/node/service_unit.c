#include "node/service_unit.h"

#include <string.h>

static bool check_words(const char *const *words)
{
    for (; *words; words++)
        for (const char *c = *words; *c; c++)
            if ((unsigned char)*c < ' ')
                return failure("a service cannot be given text with a control character");
    return true;
}

static bool check_unit(const struct service_unit *unit)
{
    return check_words(unit->command) && check_words(unit->variables) &&
           check_words((const char *[]){unit->log, unit->user, NULL});
}

/* A percent sign starts a specifier everywhere, and a dollar sign a variable in a command's arguments. */
static void append_quoted(struct buffer *text, const char *word, bool expands_variables)
{
    buffer_append_text(text, "\"");
    for (; *word; word++) {
        bool doubled = *word == '%' || (*word == '$' && expands_variables);
        buffer_print(text, "%.*s%s%c", doubled, word, strchr("\"\\", *word) ? "\\" : "", *word);
    }
    buffer_append_text(text, "\"");
}

/* A rank that runs out of memory must not take the node with it, and RDMA locks memory. */
bool unit_for_systemd(const struct service_unit *unit, struct buffer *text)
{
    buffer_append_text(text, "# " UNIT_MARK "\n[Unit]\nDescription=yoke node\nStartLimitIntervalSec=0\n");
    if (unit->system_wide)
        buffer_append_text(text, "After=network.target\n");
    buffer_append_text(text, "\n[Service]\nExecStart=");
    for (const char *const *word = unit->command; *word; word++) {
        buffer_append_text(text, word == unit->command ? "" : " ");
        append_quoted(text, *word, word != unit->command);
    }
    for (const char *const *assignment = unit->variables; *assignment; assignment++) {
        buffer_append_text(text, "\nEnvironment=");
        append_quoted(text, *assignment, false);
    }
    if (unit->user)
        buffer_print(text, "\nUser=%s", unit->user);
    buffer_print(text,
                 "\nRestart=always\nRestartSec=1\nKillMode=mixed\nOOMPolicy=continue\nLimitMEMLOCK=infinity\n"
                 "\n[Install]\nWantedBy=%s.target\n",
                 unit->system_wide ? "multi-user" : "default");
    return !text->failed && check_unit(unit);
}

static void append_element(struct buffer *text, const char *tag, const char *value, size_t length)
{
    buffer_print(text, "  <%s>", tag);
    for (const char *c = value; c < value + length; c++) {
        if (strchr("<>&", *c))
            buffer_print(text, "&#%d;", *c);
        else
            buffer_append(text, c, 1);
    }
    buffer_print(text, "</%s>\n", tag);
}

static void append_entry(struct buffer *text, const char *key, size_t length, const char *value)
{
    append_element(text, "key", key, length);
    append_element(text, "string", value, strlen(value));
}

/* launchd would give any other type of process less of the processor and the disk. */
bool unit_for_launchd(const struct service_unit *unit, struct buffer *text)
{
    buffer_append_text(text, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!-- " UNIT_MARK " -->\n"
                             "<plist version=\"1.0\">\n<dict>\n");
    const char *const entries[][2] = {{"Label", LAUNCHD_LABEL},
                                      {"ProcessType", "Interactive"},
                                      {"StandardErrorPath", unit->log},
                                      {"UserName", unit->user}};
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
        if (entries[i][1])
            append_entry(text, entries[i][0], strlen(entries[i][0]), entries[i][1]);
    buffer_append_text(
        text, "  <key>RunAtLoad</key><true/>\n  <key>KeepAlive</key><true/>\n"
              "  <key>ExitTimeOut</key><integer>90</integer>\n  <key>ProgramArguments</key><array>\n");
    for (const char *const *word = unit->command; *word; word++)
        append_element(text, "string", *word, strlen(*word));
    buffer_append_text(text, "  </array>\n  <key>EnvironmentVariables</key><dict>\n");
    for (const char *const *assignment = unit->variables; *assignment; assignment++)
        append_entry(text, *assignment, strcspn(*assignment, "="),
                     *assignment + strcspn(*assignment, "=") + 1);
    buffer_append_text(text, "  </dict>\n</dict>\n</plist>\n");
    return !text->failed && check_unit(unit);
}
