/* JSON numbers between two bounds. Texts are compared as decimals. Rounding to a double keeps their order, so
 * they are still within the bounds once parsed. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/automaton.h"
#include "text/grammar/schema.h"

enum { LARGEST_EXPONENT = 307, LARGEST_FACTOR = 1000 };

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

/* A junction for each remainder. */
static void add_multiple(struct automaton *automaton, uint32_t factor)
{
    struct condition multiple = automaton_condition(automaton, false);
    for (uint32_t i = 1; i < factor; i++)
        automaton_junction(automaton);
    automaton_link(automaton, multiple.start, multiple.end);
    for (uint32_t i = 0; i < factor * 10; i++)
        automaton_move(automaton, multiple.end + i / 10, '0' + i % 10, '0' + i % 10,
                       multiple.end + i % factor);
}

static grammar_rule finish_regex(struct automaton *automaton, const char *regex)
{
    rules_check(automaton->grammar, automaton_regex(automaton, (struct span){regex, strlen(regex)}));
    return automaton_finish(automaton, SPELL_BARE, UNLIMITED);
}

/* Without sign or exponent. A factor of 0 allows fractions. Where doubles skip integers, there are neither
 * fractions nor multiples, which a validator would round. */
static grammar_rule plain_rule(struct grammar *grammar, struct decimal low, struct decimal high,
                               uint32_t factor)
{
    low = greater(low, zero);
    high = lesser(high, largest_integer);
    if (is_below(high, low))
        return RULE_NEVER;
    struct automaton automaton = {.grammar = grammar};
    add_above(&automaton, low, true, false);
    add_above(&automaton, high, false, true);
    if (factor > 1)
        add_multiple(&automaton, factor);
    return finish_regex(&automaton, factor > 1    ? "^(0|[1-9]\\d{0,14})$"
                                    : factor == 1 ? "^(0|[1-9]\\d{0,18})$"
                                                  : "^([1-9]\\d{0,18}|0|(0|[1-9]\\d{0,14})\\.\\d{1,20})$");
}

/* Without a sign, for the powers of ten that lie within the bounds whatever their digits. */
static grammar_rule scientific_rule(struct grammar *grammar, struct decimal low, struct decimal high)
{
    int least = low.sign > 0 ? low.exponent + (strcmp(low.digits, "1") != 0) : -LARGEST_EXPONENT;
    least = least < -LARGEST_EXPONENT ? -LARGEST_EXPONENT : least;
    int most = high.exponent > LARGEST_EXPONENT ? LARGEST_EXPONENT : high.exponent - 1;
    if (high.sign <= 0 || most < least)
        return RULE_NEVER;
    grammar_rule padding = rule_optional(grammar, rule_bytes(grammar, '0', '0'));
    grammar_rule up = plain_rule(grammar, from_integer(least), from_integer(most), 1);
    grammar_rule down = plain_rule(grammar, from_integer(-most), from_integer(-least), 1);
    up = rule_pair(grammar, padding, up);
    grammar_rule exponents[] = {up, rule_text(grammar, "+", up),
                                rule_text(grammar, "-", rule_pair(grammar, padding, down))};
    return rule_pair(grammar,
                     finish_regex(&(struct automaton){.grammar = grammar}, "^[1-9](\\.\\d{1,20})?[eE]$"),
                     grammar_choice(grammar, exponents, COUNT_OF(exponents)));
}

static grammar_rule unsigned_rule(struct grammar *grammar, struct decimal low, struct decimal high,
                                  uint32_t factor)
{
    low = greater(low, zero);
    if (is_below(high, low))
        return RULE_NEVER;
    struct buffer description = {0};
    buffer_print(&description, "number %se%d %se%d %u", low.digits, low.exponent, high.digits, high.exponent,
                 factor);
    grammar_rule rule = rules_recall(grammar, &description);
    if (!rule)
        rule = rules_keep(grammar, &description,
                          rule_either(grammar, plain_rule(grammar, low, high, factor),
                                      factor ? RULE_NEVER : scientific_rule(grammar, low, high)));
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

/* The least common multiple of `factor` and the parts' multipleOf. */
static uint32_t read_factor(struct compiler *compiler, uint32_t factor)
{
    for (size_t i = 0; i < compiler->count; i++) {
        const json_t *value = json_member(compiler->parts[i]->schema, "multipleOf");
        if (!value)
            continue;
        double unit = json_number_value(value);
        uint32_t step = larger(factor, 1);
        for (factor = step; unit >= 1 && factor <= LARGEST_FACTOR && fmod(factor, unit) != 0;)
            factor += step;
        if (unit < 1 || unit != floor(unit) || factor > LARGEST_FACTOR)
            return schema_refuse(compiler, compiler->parts[i], "multipleOf",
                                 "is supported only for whole numbers from 1 to %d", LARGEST_FACTOR);
    }
    return factor;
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
    uint32_t factor = read_factor(compiler, whole);
    if (constant) {
        struct decimal value = from_json(constant);
        bool remainder = factor && (json_is_real(constant) ? fmod(json_number_value(constant), factor) != 0
                                                           : json_integer_value(constant) % factor != 0);
        return remainder || is_below(value, low) || is_below(high, value) ? RULE_NEVER
                                                                          : constant_rule(grammar, constant);
    }
    grammar_rule below =
        low.sign < 0 ? unsigned_rule(grammar, negative(high), negative(low), factor) : RULE_NEVER;
    return rule_either(grammar, unsigned_rule(grammar, low, high, factor), rule_text(grammar, "-", below));
}
