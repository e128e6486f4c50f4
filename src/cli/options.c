#include "cli/options.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "cli/confinement.h"
#include "cli/help.h"
#include "cli/mlx_flags.h"
#include "comm/job_env.h"

int usage_error(const char *command, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "yoke %s: ", command);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\nSee `yoke %s --help`.\n", command);
    va_end(arguments);
    return EXIT_USAGE;
}

/* Whether the first `length` characters of `word` are an item of `list`. */
static bool listed(const char *list, const char *separators, const char *word, size_t length)
{
    while (*list) {
        size_t item = strcspn(list, separators);
        if (item == length && strncmp(list, word, length) == 0)
            return true;
        list += item + strspn(list + item, separators);
    }
    return false;
}

/* The length of rank 0's host, if this is rank 0 of a job that is not on this machine alone. Other ranks'
 * errors reach it with their hosts. */
static int leader_host_length(const char *hosts)
{
    const char *rank = getenv(RANK_VARIABLE);
    if (!hosts || !rank || strcmp(rank, "0") != 0)
        return 0;
    for (const char *host = hosts; *host; host += strcspn(host, ","), host += *host == ',')
        if (!listed("localhost,127.0.0.1", ",", host, strcspn(host, ",")))
            return (int)strcspn(hosts, ",");
    return 0;
}

int report_failure(void)
{
    const char *hosts = getenv(HOSTS_VARIABLE);
    if (leader_host_length(hosts) && !strstr(error_message(), "rank "))
        error_add_context("rank 0 on %.*s", leader_host_length(hosts), hosts);
    fprintf(stderr, "yoke: %s\n", error_message());
    return EXIT_FAILURE;
}

static const struct flag *find_flag(const struct usage *usage, const char *word, size_t length)
{
    for (const struct flag *const *table = usage->tables; *table; table++)
        for (const struct flag *flag = *table; flag->names; flag++)
            if (listed(flag->names, ", ", word, length))
                return flag;
    return NULL;
}

bool parse_bytes(const char *text, int64_t *bytes)
{
    static const char prefixes[] = "KMGTkmgt";
    char *unit;
    double value = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, *unit) : NULL;
    if (prefix) {
        bool binary = unit[1] == 'i';
        value *= pow(binary ? 1024 : 1000, (double)((prefix - prefixes) % 4 + 1));
        unit += 1 + binary;
    }
    if (!(value >= 1 && value < 0x1p62) || (*unit && strcasecmp(unit, "b") != 0))
        return failure("a size such as 512MB or 24GiB");
    *bytes = (int64_t)value;
    return true;
}

static bool parse_number(const struct flag *flag, const char *text)
{
    char *end;
    errno = 0;
    int64_t whole = flag->integer ? strtoll(text, &end, 10) : 0;
    double value = flag->integer ? (double)whole : strtod(text, &end);
    if (end == text || *end || errno || !(value >= flag->least && value <= flag->most))
        return failure("a %snumber from %.19g to %.19g", flag->integer ? "whole " : "", flag->least,
                       flag->most);
    if (flag->integer)
        *flag->integer = whole;
    else
        *flag->real = value;
    return true;
}

bool words_append(struct words *words, char *word)
{
    if (!word || !reserve(&words->items, &words->capacity, words->count + 2, sizeof word))
        return false;
    words->items[words->count++] = word;
    words->items[words->count] = NULL;
    return true;
}

/* On failure, the error message says what the flag takes. */
static bool store(const struct flag *flag, char *text)
{
    if (flag->truth) {
        *flag->truth = strcasecmp(text, "true") == 0 || strcasecmp(text, "t") == 0;
        return *flag->truth || strcasecmp(text, "false") == 0 || strcasecmp(text, "f") == 0 ||
               failure("True or False");
    }
    if (strchr(flag->value, '|') && !listed(flag->value, "|", text, strlen(text)))
        return failure("one of %s", flag->value);
    if (flag->text) {
        *flag->text = text;
        return true;
    }
    if (flag->list)
        return words_append(flag->list, text);
    return flag->bytes ? parse_bytes(text, flag->bytes) : parse_number(flag, text);
}

static const struct mlx_flag *find_mlx_flag(const char *command, const char *word, size_t length)
{
    for (const struct mlx_flag *flag = MLX_FLAGS; flag->names; flag++)
        if (listed(flag->names, ", ", word, length) &&
            (!flag->commands || listed(flag->commands, ", ", command, strcspn(command, " "))))
            return flag;
    return NULL;
}

/* Both of these parse the flag at `*place`, and move that to its last word. */
static int parse_mlx_flag(const char *command, const struct mlx_flag *flag, char **argv, int *place)
{
    const char *word = argv[*place];
    int length = (int)strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : flag->takes_value ? argv[++*place] : "";
    bool harmless = value && flag->harmless_value && strcmp(value, flag->harmless_value) == 0;
    if (flag->refusal && !harmless)
        return usage_error(command, "%.*s is not supported: %s", length, word, flag->refusal);
    return value ? KEEP_GOING : usage_error(command, "%s needs a value", word);
}

/* A value may be joined to its flag: --temp=1, -m=5 or -m5. */
static int name_length(const char *word)
{
    return word[1] == '-' ? (int)strcspn(word, "=") : 2;
}

static int refuse_flag(const struct usage *usage, const char *word, int length)
{
    const char *closest = NULL;
    size_t distance = SIZE_MAX;
    for (const struct flag *const *table = usage->tables; *table; table++)
        for (const struct flag *flag = *table; flag->names; flag++)
            for (const char *name = flag->names; *name; name = next_item(name))
                if (help_is_closer(word, strcspn(word, "="), name, item_length(name), &distance))
                    closest = name;
    if (!closest)
        return usage_error(usage->command, "unknown flag %.*s", length, word);
    return usage_error(usage->command, "unknown flag %.*s; did you mean %.*s?", (int)strcspn(word, "="), word,
                       (int)item_length(closest), closest);
}

static int parse_flag(const struct usage *usage, char **argv, int *place, const struct flag **found)
{
    char *word = argv[*place];
    const struct mlx_flag *foreign = find_mlx_flag(usage->command, word, strcspn(word, "="));
    if (foreign)
        return parse_mlx_flag(usage->command, foreign, argv, place);
    int length = name_length(word);
    const struct flag *flag = *found = find_flag(usage, word, length);
    if (!flag)
        return refuse_flag(usage, word, length);
    if (flag->on && word[length])
        return usage_error(usage->command, "%.*s takes no value", length, word);
    if (flag->on) {
        *flag->on = true;
        return KEEP_GOING;
    }
    char *value = word[length] ? word + length + (word[length] == '=') : argv[++*place];
    if (!value)
        return usage_error(usage->command, "%s needs a value", word);
    for (;; value = argv[++*place]) {
        char *allowed = confine_value(usage->command, flag, value);
        if (!allowed)
            return usage_error(usage->command, "%s", error_message());
        if (!store(flag, allowed))
            return usage_error(usage->command, "%.*s takes %s, not '%s'", length, word, error_message(),
                               value);
        if (!flag->takes_several || !argv[*place + 1] || argv[*place + 1][0] == '-')
            return KEEP_GOING;
    }
}

int parse_flags(const struct usage *usage, int argc, char **argv)
{
    static char model_word[PATH_MAX + sizeof "--model="];
    const struct flag *model = find_flag(usage, "--model", strlen("--model"));
    const char *bare = NULL;
    int models = 0, status = KEEP_GOING;
    if (usage->rest)
        *usage->rest = argv + argc;
    for (int i = 1; i < argc && status == KEEP_GOING; i++) {
        char *word = argv[i];
        if (strcmp(word, "-h") == 0 || strcmp(word, "--help") == 0) {
            help_write(usage);
            return EXIT_SUCCESS;
        }
        if (usage->rest && (word[0] != '-' || strcmp(word, "--") == 0)) {
            *usage->rest = argv + i + (word[0] == '-');
            break;
        }
        if (word[0] != '-' && model && !bare && strlen(word) < PATH_MAX) {
            snprintf(model_word, sizeof model_word, "--model=%s", bare = word);
            word = argv[i] = model_word;
        }
        if (word[0] != '-' || !word[1])
            return usage_error(usage->command, "unexpected argument '%s'", word);
        const struct flag *flag = NULL;
        status = parse_flag(usage, argv, &i, &flag);
        models += flag && flag == model;
    }
    if (status == KEEP_GOING && bare && models > 1)
        return usage_error(usage->command, "unexpected argument '%s'", bare);
    return status;
}

bool copy_flags(const struct usage *usage, char **argv, const struct flag *const *tables, const char *except,
                struct words *words)
{
    for (char **word = argv + 1; *word; word++) {
        const struct mlx_flag *foreign = find_mlx_flag(usage->command, *word, strcspn(*word, "="));
        size_t length = foreign ? strcspn(*word, "=") : (size_t)name_length(*word);
        bool value_follows =
            !(*word)[length] && (foreign ? foreign->takes_value : !find_flag(usage, *word, length)->on);
        bool wanted = !foreign && find_flag(&(struct usage){.tables = tables}, *word, length) &&
                      !listed(except, ", ", *word, length);
        if (wanted && (!words_append(words, word[0]) || (value_follows && !words_append(words, word[1]))))
            return false;
        word += value_follows;
    }
    return true;
}

bool fail_naming_flag(const char *const (*settings_and_flags)[2])
{
    for (const char *const(*pair)[2] = settings_and_flags; yoke_error_code() == YOKE_INVALID && (*pair)[0];
         pair++)
        if (strncmp(error_message(), (*pair)[0], strlen((*pair)[0])) == 0)
            return failure("%s%s", (*pair)[1], error_message() + strlen((*pair)[0]));
    return false;
}
