/* Regular expressions, as far as ECMAScript and Python agree on their syntax. Where the two disagree on a
 * meaning, as for \d beyond ASCII, a text must suit both. */
#include <stdlib.h>
#include <string.h>

#include "text/grammar/automaton.h"

enum { MOST_RANGES = 512, DEEPEST_GROUP = 64, MOST_REPEATS = 100000, SHORTHAND = -1 };

struct code_point_range {
    uint32_t low, high;
};

struct regex {
    struct automaton *automaton;
    struct span text;
    size_t at, depth;
    bool wide;                   /* within a negation: match what either dialect would */
    bool looking, has_lookahead; /* within one; anywhere */
    bool failed;
    struct code_point_range ranges[MOST_RANGES]; /* of the character class being read */
    size_t range_count;
};

static uint32_t refuse(struct regex *regex, const char *what)
{
    if (!regex->failed)
        error_set("has %s near byte %zu, which is not supported", what, regex->at);
    regex->failed = true;
    return 0;
}

/* The next byte, or -1 at the end and after any failure. */
static int peek(const struct regex *regex)
{
    bool stopped = regex->at == regex->text.size || regex->failed || regex->automaton->grammar->failed;
    return stopped ? -1 : (uint8_t)regex->text.data[regex->at];
}

static bool take(struct regex *regex, const char *word)
{
    struct span start = {word, strlen(word)};
    bool found = span_starts_with(span_between(regex->text, regex->at, regex->text.size), start);
    regex->at += found ? start.size : 0;
    return found;
}

/* Up to `most` digits, as a number that stops growing past any character. Fewer than `least` give -1. */
static int32_t take_number(struct regex *regex, int base, size_t least, size_t most)
{
    int32_t number = 0;
    size_t count = 0;
    for (; count < most; count++, regex->at++) {
        int byte = peek(regex), letter = byte | ' ';
        int digit = byte >= '0' && byte <= '9' ? byte - '0' : letter >= 'a' ? letter - 'a' + 10 : base;
        if (digit >= base)
            break;
        number = smaller(number * base + digit, LAST_CHARACTER + 1);
    }
    rules_spend(regex->automaton->grammar, count);
    return count < least ? -1 : number;
}

static void add_range(struct regex *regex, uint32_t low, uint32_t high)
{
    if (regex->range_count == MOST_RANGES)
        refuse(regex, "a class of so many ranges");
    else if (rules_spend(regex->automaton->grammar, sizeof(struct code_point_range)))
        regex->ranges[regex->range_count++] = (struct code_point_range){low, high};
}

static int compare_ranges(const void *first, const void *second)
{
    return (int)((const struct code_point_range *)first)->low -
           (int)((const struct code_point_range *)second)->low;
}

/* Replaces the ranges from `first` on by the gaps between them. */
static void invert(struct regex *regex, size_t first)
{
    size_t end = regex->range_count;
    qsort(regex->ranges + first, end - first, sizeof(struct code_point_range), compare_ranges);
    regex->range_count = first;
    uint32_t low = 0;
    for (size_t i = first; i < end; i++) {
        struct code_point_range range = regex->ranges[i];
        if (low < range.low)
            add_range(regex, low, range.low - 1);
        low = larger(low, range.high + 1);
    }
    if (low <= LAST_CHARACTER)
        add_range(regex, low, LAST_CHARACTER);
}

/* \d, \w, \s, or 'n' for the ends of lines. */
static void add_shorthand(struct regex *regex, int letter, bool negated, bool wide)
{
    static const struct {
        char letter;
        bool disputed;
        struct code_point_range range;
    } members[] = {
        {'d', false, {'0', '9'}},      {'d', true, {0x80, LAST_CHARACTER}},
        {'w', false, {'0', '9'}},      {'w', false, {'A', 'Z'}},
        {'w', false, {'_', '_'}},      {'w', false, {'a', 'z'}},
        {'s', false, {'\t', '\r'}},    {'w', true, {0x80, LAST_CHARACTER}},
        {'s', false, {' ', ' '}},      {'s', true, {0x1c, 0x1f}},
        {'s', true, {0x85, 0x85}},     {'s', true, {0xa0, 0xa0}},
        {'s', true, {0x1680, 0x1680}}, {'s', true, {0x2000, 0x200a}},
        {'s', true, {0x2028, 0x2029}}, {'s', true, {0x202f, 0x202f}},
        {'s', true, {0x205f, 0x205f}}, {'s', true, {0x3000, 0x3000}},
        {'s', true, {0xfeff, 0xfeff}}, {'n', false, {'\n', '\n'}},
        {'n', true, {'\r', '\r'}},     {'n', true, {0x2028, 0x2029}},
    };
    size_t first = regex->range_count;
    for (size_t i = 0; i < COUNT_OF(members); i++)
        if (members[i].letter == letter && (!members[i].disputed || wide != negated))
            add_range(regex, members[i].range.low, members[i].range.high);
    if (negated)
        invert(regex, first);
}

/* Gives a character, or adds the ranges of a SHORTHAND. */
static int32_t read_character(struct regex *regex, bool wide)
{
    static const char letters[] = "tnvfr";
    bool escaped = take(regex, "\\");
    if (peek(regex) < 0)
        return refuse(regex, "an early end");
    int32_t code = character_next(regex->text, &regex->at), letter = code | ' ';
    if (!escaped || !((letter >= 'a' && letter <= 'z') || (code >= '0' && code <= '9')))
        return code;
    if (strchr("dws", letter)) {
        add_shorthand(regex, letter, code != letter, wide);
        return SHORTHAND;
    }
    const char *control = strchr(letters, code);
    if (control)
        return '\t' + (control - letters);
    size_t digits = code == 'x' ? 2 : code == 'u' ? 4 : 0;
    if (!digits)
        return refuse(regex, (char[]){'\\', code, 0});
    code = take_number(regex, 16, digits, digits);
    return code < 0 || (code >= 0xd800 && code < 0xe000) ? refuse(regex, "such a character code")
                                                         : (uint32_t)code;
}

static void read_class(struct regex *regex)
{
    bool negated = take(regex, "^"), wide = regex->wide != negated;
    if (peek(regex) == ']')
        refuse(regex, "an empty class");
    while (peek(regex) >= 0 && peek(regex) != ']') {
        int32_t low = read_character(regex, wide), high = low;
        if (take(regex, "-")) {
            if (peek(regex) == ']' || low == SHORTHAND)
                add_range(regex, '-', '-');
            else if ((high = read_character(regex, wide)) < low)
                refuse(regex, "a range out of order");
        }
        if (low != SHORTHAND && low <= high)
            add_range(regex, low, high);
    }
    if (!take(regex, "]"))
        refuse(regex, "an unclosed class");
    if (negated)
        invert(regex, 0);
}

/* Each reads a piece of the expression that starts at the junction `from`, and gives the one where it ends.
 */
static uint32_t read_alternatives(struct regex *regex, uint32_t from);

static uint32_t read_lookahead(struct regex *regex, uint32_t from, bool negated)
{
    struct automaton *automaton = regex->automaton;
    if (regex->looking)
        return refuse(regex, "a lookahead within another");
    uint32_t start = automaton_junction(automaton), goal = automaton_junction(automaton);
    regex->looking = regex->has_lookahead = true;
    regex->wide ^= negated;
    automaton_link(automaton, read_alternatives(regex, start), goal);
    regex->wide ^= negated;
    regex->looking = false;
    uint32_t to = automaton_move(automaton, from, negated ? MOVE_UNLESS_AHEAD : MOVE_IF_AHEAD, start,
                                 automaton_junction(automaton));
    return take(regex, ")") ? to : refuse(regex, "an unclosed group");
}

static uint32_t read_group(struct regex *regex, uint32_t from)
{
    bool negated = take(regex, "?!");
    if (negated || take(regex, "?="))
        return read_lookahead(regex, from, negated);
    if (take(regex, "?<=") || take(regex, "?<!"))
        return refuse(regex, "a lookbehind");
    if (take(regex, "?<") || take(regex, "?P<")) {
        while (peek(regex) >= 0 && !take(regex, ">") && rules_spend(regex->automaton->grammar, 1))
            character_next(regex->text, &regex->at);
    } else if (!take(regex, "?:") && peek(regex) == '?') {
        return refuse(regex, "flags or a special group");
    }
    if (++regex->depth > DEEPEST_GROUP)
        return refuse(regex, "groups nested so deeply");
    uint32_t to = read_alternatives(regex, from);
    regex->depth--;
    return take(regex, ")") ? to : refuse(regex, "an unclosed group");
}

static uint32_t read_atom(struct regex *regex, uint32_t from)
{
    struct automaton *automaton = regex->automaton;
    if (take(regex, "("))
        return read_group(regex, from);
    if (take(regex, "^"))
        return automaton_range(automaton, from, MOVE_AT_START, MOVE_AT_START);
    if (take(regex, "$")) {
        if (regex->wide) /* Python's also matches before a last newline */
            from = automaton_link(automaton, from, automaton_range(automaton, from, '\n', '\n'));
        return automaton_range(automaton, from, MOVE_AT_END, MOVE_AT_END);
    }
    if (take(regex, "*") || take(regex, "+") || take(regex, "?") || take(regex, "{"))
        return refuse(regex, "a quantifier with nothing to repeat");
    regex->range_count = 0;
    if (take(regex, "[")) {
        read_class(regex);
    } else if (take(regex, ".")) {
        add_shorthand(regex, 'n', true, regex->wide);
    } else {
        int32_t code = read_character(regex, regex->wide);
        if (code != SHORTHAND)
            add_range(regex, code, code);
    }
    uint32_t to = automaton_junction(automaton);
    for (size_t i = 0; i < regex->range_count; i++)
        automaton_move(automaton, from, regex->ranges[i].low, regex->ranges[i].high, to);
    return to;
}

/* Its `high` may be UNLIMITED. */
static struct code_point_range read_quantifier(struct regex *regex)
{
    struct code_point_range count = {0, UNLIMITED};
    if (take(regex, "+")) {
        count.low = 1;
    } else if (take(regex, "?")) {
        count.high = 1;
    } else if (take(regex, "{")) {
        int32_t least = take_number(regex, 10, 1, SIZE_MAX);
        int32_t most = take(regex, ",") ? take_number(regex, 10, 1, SIZE_MAX) : least;
        count = (struct code_point_range){least, most < 0 ? UNLIMITED : (uint32_t)most};
        if (!take(regex, "}") || count.low > count.high || least > MOST_REPEATS || most > MOST_REPEATS)
            refuse(regex, "such a count");
    } else if (!take(regex, "*")) {
        return (struct code_point_range){1, 1};
    }
    take(regex, "?"); /* laziness does not change whether there is a match */
    return count;
}

/* The atom is read again for each copy. */
static uint32_t read_repeat(struct regex *regex, uint32_t from)
{
    struct automaton *automaton = regex->automaton;
    size_t atom = regex->at;
    uint32_t start = automaton_junction(automaton), end = read_atom(regex, start);
    struct code_point_range count = read_quantifier(regex);
    size_t after = regex->at;
    uint32_t to = automaton_junction(automaton);
    for (uint32_t i = 0; i < count.high && !regex->failed && !automaton->grammar->failed; i++) {
        if (i > 0) {
            regex->at = atom;
            start = automaton_junction(automaton);
            end = read_atom(regex, start);
        }
        if (i >= count.low)
            automaton_link(automaton, from, to);
        automaton_link(automaton, from, start);
        from = end;
        if (count.high == UNLIMITED && i + 1 >= count.low) {
            automaton_link(automaton, end, start);
            break;
        }
    }
    regex->at = after;
    return automaton_link(automaton, from, to);
}

static uint32_t read_alternatives(struct regex *regex, uint32_t from)
{
    uint32_t to = automaton_junction(regex->automaton);
    do {
        uint32_t at = from;
        while (peek(regex) >= 0 && peek(regex) != '|' && peek(regex) != ')')
            at = read_repeat(regex, at);
        automaton_link(regex->automaton, at, to);
    } while (take(regex, "|"));
    return to;
}

bool automaton_regex(struct automaton *automaton, struct span text, bool negated)
{
    struct regex regex = {automaton, text, .wide = negated};
    struct condition condition = automaton_condition(automaton, negated);
    /* This anchors the other alternatives too, which only a negation cannot afford. */
    if (negated || !take(&regex, "^"))
        automaton_loop(automaton, condition.start);
    automaton_link(automaton, read_alternatives(&regex, condition.start),
                   automaton_loop(automaton, condition.end));
    if (peek(&regex) >= 0)
        refuse(&regex, "a stray )");
    if (regex.has_lookahead && !regex.failed)
        automaton_expand_lookaheads(automaton);
    return !regex.failed;
}
