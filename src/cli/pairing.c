/* yoke invite and yoke join. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output.h"
#include "node/home.h"
#include "node/invitation.h"
#include "node/pairing.h"

enum { LARGEST_INPUT = 64 << 10 };

int command_invite(int argc, char **argv)
{
    int64_t seconds = 900;
    bool json = false;
    const struct flag own[] = {
        {"--expires", "SECONDS", "How long it works (default 900)", .integer = &seconds, .least = 1,
         .most = 7 * 86400},
        {"--json", NULL, "Print one object with the invitation", .on = &json},
        {0},
    };
    const struct usage usage = {
        "invite", "[flags]",
        "Prints an invitation, with which one machine can join this one's cluster. Whoever has it\n"
        "can then run models on all of them, so pass it on privately.\n",
        (const struct flag *const[]){own, NULL}, NULL};
    int status = parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    struct roster roster = {.lock = -1};
    char *text =
        home_await_node() && roster_read(&roster) ? invitation_issue(&roster, (double)seconds) : NULL;
    bool ok =
        text &&
        (json ? print_json(json_pack("{s:s, s:I}", "invitation", text, "expires_in", (json_int_t)seconds))
              : puts(text) >= 0);
    if (ok && !json && fflush(stdout) == 0)
        fprintf(stderr, "Give this to `yoke join` on one other machine, within %lld s.\n",
                (long long)seconds);
    free(text);
    roster_free(&roster);
    return ok ? EXIT_SUCCESS : report_failure();
}

/* Mail and terminals break long words. At a terminal, the first line is all. */
static bool read_invitation(const char *word, struct buffer *text)
{
    char line[LONGEST_INVITATION + 2] = "";
    if (strcmp(word, "-") == 0 && isatty(STDIN_FILENO))
        word = fgets(line, sizeof line, stdin) ? line : "";
    if (!(strcmp(word, "-") == 0 ? file_read_text(word, LARGEST_INPUT, text)
                                 : buffer_append_text(text, word)))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++)
        if (!isspace((unsigned char)text->data[i]))
            text->data[kept++] = text->data[i];
    buffer_truncate(text, kept);
    return true;
}

static bool report_membership(const char *version)
{
    struct roster roster;
    const char *keys[MOST_RECORDS];
    bool ok = roster_read(&roster);
    size_t count = ok ? roster_others(&roster, keys) : 0;
    if (ok)
        printf("This machine, %s, is paired with ", roster_name(&roster, roster.own));
    for (size_t i = 0; i < count; i++)
        printf("%s%s", roster_name(&roster, keys[i]),
               i + 1 == count   ? ".\n"
               : i + 2 == count ? " and "
                                : ", ");
    if (ok && strcmp(version, YOKE_VERSION) != 0)
        fprintf(stderr,
                "yoke: warning: the inviting machine has yoke %s, and this one " YOKE_VERSION
                "; install one version everywhere before you run a model\n",
                version);
    roster_free(&roster);
    return ok;
}

int command_join(int argc, char **argv)
{
    char **words = argv + 1;
    const struct usage usage = {
        "join", "INVITATION",
        "Pairs this machine with the one that printed the invitation, and with all that it is\n"
        "paired with. - reads the invitation from stdin, which keeps it out of the shell's history.\n",
        (const struct flag *const[]){NULL}, &words};
    int status = argc == 2 && strcmp(argv[1], "-") == 0 ? KEEP_GOING : parse_flags(&usage, argc, argv);
    if (status != KEEP_GOING)
        return status;
    if (!words[0] || words[1])
        return usage_error("join",
                           "give one invitation, which `yoke invite` prints on a machine of the cluster");
    struct buffer text = {0};
    char *version = NULL;
    bool ok = read_invitation(words[0], &text) && home_await_node() && pairing_join(text.data, &version) &&
              report_membership(version);
    buffer_free(&text);
    free(version);
    return ok ? EXIT_SUCCESS : report_failure();
}
