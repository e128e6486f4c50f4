/* What may follow `is`. */
#include "text/jinja/builtin.h"

#include "text/jinja/compare.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/unicode.h"

#define KINDS(first, last) ((2 << (last)) - (1 << (first)))
#define ONLY(kind) (1 << (kind))

static struct value test_kind(const struct jinja_call *call)
{
    return value_boolean(call->variant & ONLY(call->self.kind));
}

static struct value test_boolean(const struct jinja_call *call)
{
    return value_boolean(call->self.kind == KIND_BOOLEAN && call->self.integer == call->variant);
}

static struct value test_relation(const struct jinja_call *call)
{
    return value_boolean(value_related(call->run, call->self, call->variant, call->argument[0]));
}

static struct value test_in(const struct jinja_call *call)
{
    return value_boolean(value_contains(call->run, call->argument[0], call->self));
}

static struct value test_remainder(const struct jinja_call *call)
{
    struct value divisor = call->given[0] ? call->argument[0] : value_integer(2);
    struct value remainder = value_operate(call->run, call->self, REMAINDER, divisor);
    return value_boolean(value_equal(call->run, remainder, value_integer(call->variant)));
}

static struct value test_case(const struct jinja_call *call)
{
    return value_boolean(unicode_has_case(call->run, value_str(call->run, call->self), call->variant));
}

static struct value test_escaped(const struct jinja_call *call)
{
    return value_boolean(call->self.safe);
}

static struct value test_sameas(const struct jinja_call *call)
{
    struct value a = call->self, b = call->argument[0];
    if (a.kind != b.kind || a.kind == KIND_UNDEFINED)
        return value_boolean(false);
    if (a.kind <= KIND_STRING)
        return value_boolean(value_equal(call->run, a, b));
    return value_boolean(a.items == b.items && a.size == b.size && a.items);
}

static struct value test_name(const struct jinja_call *call)
{
    value_require_key(call->run, call->self);
    return value_boolean(call->self.kind == KIND_STRING &&
                         (call->variant ? builtin_test : builtin_filter)(call->self));
}

const struct builtin *builtin_test(struct value name)
{
    static const struct builtin tests[] = {
        {"boolean", "", test_kind, ONLY(KIND_BOOLEAN)},
        {"callable", "", test_kind, ONLY(KIND_UNDEFINED) | KINDS(KIND_LOOP, KIND_BUILTIN)},
        {"defined", "", test_kind, ~ONLY(KIND_UNDEFINED)},
        {"float", "", test_kind, ONLY(KIND_FLOAT)},
        {"integer", "", test_kind, ONLY(KIND_INTEGER)},
        {"iterable", "", test_kind, ONLY(KIND_UNDEFINED) | KINDS(KIND_STRING, KIND_GENERATOR)},
        {"mapping", "", test_kind, ONLY(KIND_DICT)},
        {"none", "", test_kind, ONLY(KIND_NONE)},
        {"number", "", test_kind, KINDS(KIND_BOOLEAN, KIND_FLOAT)},
        {"sequence", "", test_kind, ONLY(KIND_UNDEFINED) | KINDS(KIND_STRING, KIND_DICT)},
        {"string", "", test_kind, ONLY(KIND_STRING)},
        {"undefined", "", test_kind, ONLY(KIND_UNDEFINED)},
        {"false", "", test_boolean, false},
        {"true", "", test_boolean, true},
        {"==", "other", test_relation, EQUAL},
        {"eq", "other", test_relation, EQUAL},
        {"equalto", "other", test_relation, EQUAL},
        {"!=", "other", test_relation, UNEQUAL},
        {"ne", "other", test_relation, UNEQUAL},
        {"<", "other", test_relation, LESS},
        {"lt", "other", test_relation, LESS},
        {"lessthan", "other", test_relation, LESS},
        {"<=", "other", test_relation, LESS | EQUAL},
        {"le", "other", test_relation, LESS | EQUAL},
        {">", "other", test_relation, GREATER},
        {"gt", "other", test_relation, GREATER},
        {"greaterthan", "other", test_relation, GREATER},
        {">=", "other", test_relation, GREATER | EQUAL},
        {"ge", "other", test_relation, GREATER | EQUAL},
        {"in", "seq", test_in, 0},
        {"sameas", "other", test_sameas, 0},
        {"divisibleby", "num", test_remainder, 0},
        {"even", "", test_remainder, 0},
        {"odd", "", test_remainder, 1},
        {"lower", "", test_case, CASE_LOWER},
        {"upper", "", test_case, CASE_UPPER},
        {"escaped", "", test_escaped, 0},
        {"filter", "", test_name, false},
        {"test", "", test_name, true},
    };
    return builtin_find(tests, COUNT_OF(tests), name);
}
