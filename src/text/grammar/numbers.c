/* JSON numbers between two bounds. Texts are compared as decimals. Rounding to a double keeps their order, so
 * they are still within the bounds once parsed. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/automaton.h"
#include "text/grammar/schema.h"

enum { LARGEST_EXPONENT = 307, LARGEST_FACTOR = 1024, MOST_PLACES = 9, EXACT_DIGITS = 15 };

/* What a number must be a multiple of: factor / 10^places. A factor of 0 allows any. */
struct multiple_of {
    uint32_t factor;
    int places;
};

/* d.ddd times ten to the exponent. The digits end in no 0, so zero has none. */
struct decimal {
    int sign, exponent;
    char digits[24];
};

static const struct decimal zero = {0}, endless = {1, 999, "1"};
static const struct decimal largest_integer = {1, 18, "9223372036854775807"};

/* From an integer, or from what %e prints. */
static struct decimal read_decimal(const char *text)
{
    struct decimal decimal = {.sign = *text == '-' ? -1 : 1};
    size_t count = 0;
    for (; *text && *text != 'e'; text++)
        if (*text >= '0' && *text <= '9')
            decimal.digits[count++] = *text;
    decimal.exponent = *text ? (int)strtol(text + 1, NULL, 10) : (int)count - 1;
    while (count > 0 && decimal.digits[count - 1] == '0')
        decimal.digits[--count] = '\0';
    return count ? decimal : zero;
}

static struct decimal from_integer(long long value)
{
    char text[24];
    snprintf(text, sizeof text, "%lld", value);
    return read_decimal(text);
}

/* The fewest digits that give the value back, from the 15 that any decimal keeps. */
static int precision_of(double value)
{
    char text[40];
    for (int precision = 15; precision < 17; precision++) {
        snprintf(text, sizeof text, "%.*e", precision - 1, value);
        if (strtod(text, NULL) == value)
            return precision;
    }
    return 17;
}

/* Integers are not rounded when parsed, so where doubles skip some a bound needs all its digits. */
static struct decimal from_real(double value)
{
    char text[40];
    snprintf(text, sizeof text, "%.*e", fabs(value) >= 0x1p53 ? 20 : precision_of(value) - 1, value);
    return read_decimal(text);
}

static struct decimal from_json(const json_t *number)
{
    return json_is_real(number) ? from_real(json_number_value(number))
                                : from_integer(json_integer_value(number));
}

static struct decimal negative(struct decimal decimal)
{
    decimal.sign = -decimal.sign;
    return decimal;
}

static bool is_below(struct decimal a, struct decimal b)
{
    if (a.sign != b.sign)
        return a.sign < b.sign;
    int order = a.exponent != b.exponent ? a.exponent - b.exponent : strcmp(a.digits, b.digits);
    return a.sign < 0 ? order > 0 : order < 0;
}

static struct decimal greater(struct decimal a, struct decimal b)
{
    return is_below(a, b) ? b : a;
}

static struct decimal lesser(struct decimal a, struct decimal b)
{
    return is_below(a, b) ? a : b;
}

/* The condition that an unsigned number without an exponent is above the bound, or at it if `or_equal`. */
static void add_above(struct automaton *automaton, struct decimal bound, bool or_equal, bool negated)
{
    struct condition above = automaton_condition(automaton, negated);
    automaton_loop(automaton, above.end);
    int top = bound.exponent > 0 ? bound.exponent : 0, count = strlen(bound.digits);

    /* Three ways lead along the digits: equal so far, greater if as long, and greater only if longer. */
    uint32_t equal = above.start, ahead = automaton_junction(automaton), any = above.start;
    for (int power = top; power >= 0 || power > bound.exponent - count; power--) {
        int index = bound.exponent - power;
        uint32_t digit = index >= 0 && index < count ? bound.digits[index] : '0';
        if (power == -1)
            equal = automaton_range(automaton, equal, '.', '.');
        if (power >= 0) {
            uint32_t next = power == 0 ? above.end : automaton_junction(automaton);
            ahead = automaton_move(automaton, ahead, '0', '9', next);
            any = automaton_range(automaton, any, '0', '9');
        }
        if (digit < '9')
            automaton_move(automaton, equal, digit + 1, '9', ahead);
        equal = automaton_range(automaton, equal, digit, digit);
    }
    automaton_move(automaton, any, '0', '9', above.end);
    automaton_move(automaton, equal, '.', '0', equal);
    automaton_move(automaton, equal, '1', '9', above.end);
    if (or_equal)
        automaton_link(automaton, equal, above.end);
}

static uint64_t power_of_ten(int exponent)
{
    return exponent > 0 ? 10 * power_of_ten(exponent - 1) : 1;
}

/* A junction for each remainder: before the point, and after each count of digits behind it. */
static void add_multiple(struct automaton *automaton, struct multiple_of unit)
{
    struct condition multiple = automaton_condition(automaton, false);
    uint32_t factor = unit.factor, levels = unit.places ? unit.places + 2 : 1, base = multiple.end + 1;
    for (uint32_t i = 0; i < factor * levels; i++)
        automaton_junction(automaton);
    automaton_link(automaton, multiple.start, base);
    for (uint32_t level = 0; level < levels; level++)
        for (uint32_t rest = 0; rest < factor; rest++) {
            uint32_t at = base + level * factor + rest, next = level ? base + (level + 1) * factor : base;
            if (rest * power_of_ten(unit.places - (level ? (int)level - 1 : 0)) % factor == 0)
                automaton_link(automaton, at, multiple.end);
            if (level == 0 && unit.places)
                automaton_move(automaton, at, '.', '.', at + factor);
            for (uint32_t digit = 0; (level == 0 || level + 1 < levels) && digit < 10; digit++)
                automaton_move(automaton, at, '0' + digit, '0' + digit, next + (rest * 10 + digit) % factor);
        }
}

static grammar_rule finish_regex(struct automaton *automaton, const char *regex)
{
    rules_check(automaton->grammar, automaton_regex(automaton, (struct span){regex, strlen(regex)}, false));
    return automaton_finish(automaton, SPELL_BARE, UNLIMITED);
}

/* Without sign or exponent. Where doubles skip integers, there are neither
 * fractions nor multiples, which a validator would round. */
static grammar_rule plain_rule(struct grammar *grammar, struct decimal low, struct decimal high,
                               struct multiple_of unit)
{
    low = greater(low, zero);
    high = lesser(high, largest_integer);
    if (is_below(high, low))
        return RULE_NEVER;
    struct automaton automaton = {.grammar = grammar};
    add_above(&automaton, low, true, false);
    add_above(&automaton, high, false, true);
    if (unit.factor <= 1 && !unit.places)
        return finish_regex(&automaton, unit.factor ? "^(0|[1-9]\\d{0,18})$"
                                                    : "^([1-9]\\d{0,18}|0|(0|[1-9]\\d{0,14})\\.\\d{1,20})$");
    add_multiple(&automaton, unit);
    char regex[64];
    snprintf(regex, sizeof regex, "^(0|[1-9]\\d{0,%d})(\\.\\d+)?$", EXACT_DIGITS - 1 - unit.places);
    return finish_regex(&automaton, regex);
}

/* Without a sign, for the powers of ten that lie within the bounds whatever their digits. */
static grammar_rule scientific_rule(struct grammar *grammar, struct decimal low, struct decimal high)
{
    int least = low.sign > 0 ? low.exponent + (strcmp(low.digits, "1") != 0) : -LARGEST_EXPONENT;
    least = least < -LARGEST_EXPONENT ? -LARGEST_EXPONENT : least;
    int most = high.exponent > LARGEST_EXPONENT ? LARGEST_EXPONENT : high.exponent - 1;
    if (high.sign <= 0 || most < least)
        return RULE_NEVER;
    const struct multiple_of whole = {1, 0};
    grammar_rule padding = rule_optional(grammar, rule_bytes(grammar, '0', '0'));
    grammar_rule up = plain_rule(grammar, from_integer(least), from_integer(most), whole);
    grammar_rule down = plain_rule(grammar, from_integer(-most), from_integer(-least), whole);
    up = rule_pair(grammar, padding, up);
    grammar_rule exponents[] = {up, rule_text(grammar, "+", up),
                                rule_text(grammar, "-", rule_pair(grammar, padding, down))};
    return rule_pair(grammar,
                     finish_regex(&(struct automaton){.grammar = grammar}, "^[1-9](\\.\\d{1,20})?[eE]$"),
                     grammar_choice(grammar, exponents, COUNT_OF(exponents)));
}

static grammar_rule unsigned_rule(struct grammar *grammar, struct decimal low, struct decimal high,
                                  struct multiple_of unit)
{
    low = greater(low, zero);
    if (is_below(high, low))
        return RULE_NEVER;
    struct buffer description = {0};
    buffer_print(&description, "number %se%d %se%d %u %d", low.digits, low.exponent, high.digits,
                 high.exponent, unit.factor, unit.places);
    grammar_rule rule = rules_recall(grammar, &description);
    if (!rule)
        rule = rules_keep(grammar, &description,
                          rule_either(grammar, plain_rule(grammar, low, high, unit),
                                      unit.factor ? RULE_NEVER : scientific_rule(grammar, low, high)));
    buffer_free(&description);
    return rule;
}

/* The tightest bound on one side, as if it were the lower. An exclusive one becomes the next double. */
static struct decimal read_bound(const struct compiler *compiler, const char *keyword, const char *exclusive,
                                 int sign)
{
    struct decimal bound = negative(endless);
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *at = json_member(compiler->parts[i]->schema, keyword);
        const json_t *beyond = json_member(compiler->parts[i]->schema, exclusive);
        if (json_is_true(beyond)) /* as draft 4 has it */
            beyond = at;
        if (at)
            bound = greater(bound, sign < 0 ? negative(from_json(at)) : from_json(at));
        if (json_is_number(beyond)) {
            double next = nextafter(sign * json_number_value(beyond), INFINITY);
            bound = greater(bound, isinf(next) ? endless : from_real(next));
        }
    }
    return bound;
}

/* A positive decimal as a unit. The factor is 0 if it is beyond the limits. */
static struct multiple_of unit_of(struct decimal value)
{
    int places = (int)strlen(value.digits) - 1 - value.exponent;
    if (value.sign <= 0 || strlen(value.digits) > 4 || places > MOST_PLACES || places < -3)
        return (struct multiple_of){0};
    return (struct multiple_of){strtoul(value.digits, NULL, 10) * power_of_ten(-places),
                                places > 0 ? places : 0};
}

static struct multiple_of common_multiple(struct multiple_of a, struct multiple_of b)
{
    int places = a.places > b.places ? a.places : b.places;
    uint64_t step = a.factor * power_of_ten(places - a.places),
             other = b.factor * power_of_ten(places - b.places);
    uint64_t divisor = step;
    for (uint64_t rest = other; rest;) {
        uint64_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    uint64_t factor = step / divisor * other;
    for (; places > 0 && factor % 10 == 0; places--)
        factor /= 10;
    return (struct multiple_of){smaller(factor, LARGEST_FACTOR + 1), places};
}

/* The least common multiple of the parts' multipleOf, and of 1 if the number is `whole`. */
static struct multiple_of read_unit(struct compiler *compiler, bool whole)
{
    struct multiple_of unit = {whole, 0};
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *value = json_member(compiler->parts[i]->schema, "multipleOf");
        if (!value)
            continue;
        struct multiple_of own = unit_of(from_json(value));
        unit = own.factor && unit.factor ? common_multiple(unit, own) : own;
        if (!unit.factor || unit.factor > LARGEST_FACTOR) {
            schema_refuse(compiler, compiler->parts[i], "multipleOf",
                          "is supported only for 1 to %d, divided by up to 10^%d", LARGEST_FACTOR,
                          MOST_PLACES);
            return (struct multiple_of){0};
        }
    }
    return unit;
}

static bool is_multiple(struct decimal value, struct multiple_of unit)
{
    int count = (int)strlen(value.digits), digits = value.exponent + 1 + unit.places;
    uint32_t rest = 0;
    for (int i = 0; i < digits; i++)
        rest = (rest * 10 + (i < count ? value.digits[i] - '0' : 0)) % unit.factor;
    return count == 0 || (count <= digits && rest == 0);
}

static grammar_rule constant_rule(struct grammar *grammar, const json_t *constant)
{
    struct buffer text = {0};
    json_t *copy = json_deep_copy(constant); /* which keeps the schema's spelling */
    json_append(&text, copy);
    json_decref(copy);
    grammar_rule rule =
        rules_check(grammar, !text.failed) ? rule_text(grammar, text.data, RULE_EMPTY) : RULE_NEVER;
    buffer_free(&text);
    return rule;
}

grammar_rule schema_number(struct compiler *compiler, const json_t *constant, bool whole)
{
    struct grammar *grammar = compiler->grammar;
    struct decimal low = read_bound(compiler, "minimum", "exclusiveMinimum", 1);
    struct decimal high = negative(read_bound(compiler, "maximum", "exclusiveMaximum", -1));
    struct multiple_of unit = read_unit(compiler, whole);
    if (constant) {
        struct decimal value = from_json(constant);
        bool remainder = unit.factor && !is_multiple(value, unit);
        return remainder || is_below(value, low) || is_below(high, value) ? RULE_NEVER
                                                                          : constant_rule(grammar, constant);
    }
    grammar_rule below =
        low.sign < 0 ? unsigned_rule(grammar, negative(high), negative(low), unit) : RULE_NEVER;
    return rule_either(grammar, unsigned_rule(grammar, low, high, unit), rule_text(grammar, "-", below));
}
