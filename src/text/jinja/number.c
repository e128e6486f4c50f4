#include "text/jinja/number.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/strings.h"

void number_overflow(struct render_state *run)
{
    run_fail(run, "integers beyond 64 bits are not supported");
}

static int digit_value(unsigned char digit)
{
    return isdigit(digit) ? digit - '0' : isalpha(digit) ? tolower(digit) - 'a' + 10 : INT8_MAX;
}

struct value number_read_integer(struct render_state *run, struct value string, int base)
{
    const char *at = string_terminated(run, string = string_trim(string, BOTH)), *end = at + string.size;
    int sign = *at == '-' ? -1 : 1;
    at += *at == '-' || *at == '+';
    int letter = *at == '0' ? tolower((unsigned char)at[1]) : 0;
    int named = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 0;
    if (named && (base == 0 || base == named)) {
        at += at[2] == '_' ? 3 : 2;
        base = named;
    } else if (base == 0) {
        base = *at == '0' ? 1 : 10; /* only more zeros may follow a zero */
    }
    int64_t integer = 0;
    for (;; at += *at == '_') {
        int digit = digit_value(*at++);
        if (digit >= base)
            return value_empty(KIND_UNDEFINED);
        if (__builtin_mul_overflow(integer, base, &integer) ||
            __builtin_add_overflow(integer, sign * digit, &integer))
            number_overflow(run);
        if (at == end)
            return value_integer(integer);
    }
}

struct value number_read_float(struct render_state *run, struct value string)
{
    string = string_trim(string, BOTH);
    char *plain = run_allocate(run, string.size + 1, 1), *end;
    size_t size = 0;
    for (size_t i = 0; i < string.size; i++) {
        bool grouping = string.text[i] == '_' && i > 0 && i + 1 < string.size &&
                        digit_value(string.text[i - 1]) < 10 && digit_value(string.text[i + 1]) < 10;
        if (!grouping)
            plain[size++] = string.text[i];
    }
    double real = strtod(plain, &end);
    bool only_in_c = strpbrk(plain, "xX(");
    return size && end == plain + size && !only_in_c ? value_float(real) : value_empty(KIND_UNDEFINED);
}

int64_t number_truncate(struct render_state *run, double real)
{
    if (!(real >= -0x1p63 && real < 0x1p63))
        number_overflow(run);
    return (int64_t)real;
}

/* Returns the digits of a finite, positive `real`, which is those times ten to `*exponent`. */
static uint64_t shortest_digits(double real, int *exponent)
{
    for (int decimals = 0;; decimals++) {
        char text[40], *at = text;
        snprintf(text, sizeof text, "%.*e", decimals, real);
        uint64_t nearest = 0;
        for (; *at != 'e'; at++)
            nearest = *at == '.' ? nearest : nearest * 10 + (*at - '0');
        *exponent = (int)strtol(at + 1, NULL, 10) - decimals;
        /* Above a power of two floats lie further apart, so there the next decimal up may be the one. */
        for (uint64_t digits = nearest; digits <= nearest + 1; digits++) {
            snprintf(text, sizeof text, "%" PRIu64 "e%d", digits, *exponent);
            if (strtod(text, NULL) == real)
                return digits;
        }
    }
}

void number_print_float(struct render_state *run, struct value *text, double real)
{
    static const char zeros[] = "0000000000000000";
    if (signbit(real) && !isnan(real))
        string_append(run, text, "-");
    if (!isfinite(real)) {
        string_append(run, text, isnan(real) ? "nan" : "inf");
        return;
    }
    run_spend(run, 200); /* the search is slow */
    char digits[24];
    int exponent, count = snprintf(digits, sizeof digits, "%" PRIu64, shortest_digits(fabs(real), &exponent));
    int point = count + exponent; /* digits before it */
    if (point < -3 || point > 16)
        string_print(run, text, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        string_print(run, text, "0.%.*s%s", -point, zeros, digits);
    else if (exponent >= 0)
        string_print(run, text, "%s%.*s.0", digits, exponent, zeros);
    else
        string_print(run, text, "%.*s.%s", point, digits, digits + point);
}
