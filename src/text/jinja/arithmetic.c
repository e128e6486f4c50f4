#include "text/jinja/operators.h"

#include <math.h>

#include "text/jinja/number.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

static int64_t multiply(struct render_state *run, int64_t a, int64_t b)
{
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product))
        number_overflow(run);
    return product;
}

static int64_t operate_on_integers(struct render_state *run, int64_t a, enum jinja_operator operation,
                                   int64_t b)
{
    int64_t result = 1;
    switch (operation) {
    case ADD:
    case SUBTRACT:
        if (operation == ADD ? __builtin_add_overflow(a, b, &result) : __builtin_sub_overflow(a, b, &result))
            number_overflow(run);
        return result;
    case MULTIPLY:
        return multiply(run, a, b);
    case POWER:
        for (; b; b /= 2) {
            result = b % 2 ? multiply(run, result, a) : result;
            a = b > 1 ? multiply(run, a, a) : a;
        }
        return result;
    default:
        if (b == -1) /* the one divisor that can overflow */
            return operation == REMAINDER ? 0 : multiply(run, a, b);
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        return operation == REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
}

static double operate_on_floats(struct render_state *run, double a, enum jinja_operator operation, double b)
{
    switch (operation) {
    case ADD:
        return a + b;
    case SUBTRACT:
        return a - b;
    case MULTIPLY:
        return a * b;
    case DIVIDE:
        return a / b;
    case POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            run_fail(run, "%g ** %g is not a finite real number", a, b);
        return pow(a, b);
    default: {
        double rest = fmod(a, b);
        bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
        if (operation == REMAINDER)
            return rest == 0 ? copysign(0, b) : rounded_up ? rest + b : rest;
        double quotient = (a - rest) / b - rounded_up; /* whole, but for rounding */
        if (quotient == 0)
            return copysign(0, a / b);
        return floor(quotient) + (quotient - floor(quotient) > 0.5);
    }
    }
}

static struct value repeat(struct render_state *run, struct value sequence, int64_t times)
{
    struct value result = sequence;
    result.size = 0;
    size_t count = times > 0 && sequence.size ? smaller(times, JINJA_MEMORY_LIMIT) : 0;
    char *copies = value_extend(run, &result, count * sequence.size);
    size_t bytes = sequence.size * (sequence.kind == KIND_STRING ? 1 : sizeof sequence);
    for (size_t i = 0; i < count; i++)
        memcpy(copies + i * bytes, sequence.text, bytes);
    return result;
}

static struct value join(struct render_state *run, struct value a, struct value b)
{
    if (a.size == 0)
        return b;
    value_append(run, &a, b);
    return a;
}

struct value value_operate(struct render_state *run, struct value a, enum jinja_operator operation,
                           struct value b)
{
    static const char *const signs[] = {"+", "-", "*", "/", "//", "%", "**"};
    if (operation == CONCATENATE) {
        a.safe = b.safe = false;
        return join(run, value_str(run, a), value_str(run, b));
    }
    if (value_is_number(a) && value_is_number(b)) {
        if (operation >= DIVIDE && operation <= REMAINDER && !value_truth(b))
            run_fail(run, "division by zero");
        if (value_is_whole(a) && value_is_whole(b) && operation != DIVIDE &&
            (operation != POWER || b.integer >= 0))
            return value_integer(operate_on_integers(run, a.integer, operation, b.integer));
        return value_float(operate_on_floats(run, value_as_float(run, a), operation, value_as_float(run, b)));
    }
    if (operation == ADD && a.kind == b.kind && value_between(a, KIND_STRING, KIND_TUPLE))
        return join(run, string_within(run, b, a), string_within(run, a, b));
    if (operation == MULTIPLY && value_between(a, KIND_STRING, KIND_TUPLE) && value_is_whole(b))
        return repeat(run, a, b.integer);
    if (operation == MULTIPLY && value_between(b, KIND_STRING, KIND_TUPLE) && value_is_whole(a))
        return repeat(run, b, a.integer);
    if (operation == REMAINDER && a.kind == KIND_STRING)
        return value_format_percent(run, a, b);
    if (a.kind == KIND_UNDEFINED || b.kind == KIND_UNDEFINED)
        value_refuse(run, "calculate with", a.kind == KIND_UNDEFINED ? a : b);
    run_fail(run, "cannot apply '%s' to %s and %s", signs[operation], value_kind_name(a), value_kind_name(b));
}

struct value value_signed(struct render_state *run, struct value value, bool negate)
{
    if (value_is_whole(value))
        return value_integer(multiply(run, value.integer, negate ? -1 : 1));
    return value_float(negate ? -value_as_float(run, value) : value_as_float(run, value));
}
