/* Filters, tests, methods and functions, which are all called in one way. */
#pragma once

#include "text/jinja/value.h"

enum { MOST_PARAMETERS = 4 };

struct jinja_call {
    struct render_state *run;
    int variant;
    struct value self;                      /* what a filter, test or method applies to */
    struct value argument[MOST_PARAMETERS]; /* by parameter; none where not given */
    bool given[MOST_PARAMETERS];
    struct value positional, named; /* as written: a tuple and a dict, both gone after the call */
};

struct builtin {
    const char *name;
    /* Names with a space after each but the last. Optional ones start with '?'. NULL takes anything. */
    const char *parameters;
    struct value (*apply)(const struct jinja_call *call); /* NULL for what Python has and we refuse */
    int variant;                                          /* lets one function serve several names */
};

/* Each gives NULL if there is none of that name. */
const struct builtin *builtin_filter(struct value name);
const struct builtin *builtin_sequence_filter(struct value name);
const struct builtin *builtin_test(struct value name);
const struct builtin *builtin_function(struct value name);
const struct builtin *builtin_method(struct value owner, struct value name);
const struct builtin *builtin_find(const struct builtin *table, size_t count, struct value name);

/* Whether `name` is a method that would change its list or dict. The sandbox hides those. */
bool builtin_mutates(struct value owner, struct value name);

_Noreturn void builtin_refuse(struct render_state *run, const char *sort, struct value name);

struct value builtin_call(struct render_state *run, const struct builtin *builtin, const struct value *self,
                          struct value positional, struct value named);

void builtin_set_member(struct render_state *run, struct value namespace, struct value name,
                        struct value value);

/* An optional integer argument, for which none means `otherwise` too. */
static inline int64_t call_integer(const struct jinja_call *call, size_t index, int64_t otherwise)
{
    return call->argument[index].kind == KIND_NONE ? otherwise
                                                   : value_as_integer(call->run, call->argument[index]);
}
