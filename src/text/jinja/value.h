/* Python's values. They are passed by value and point into the run's arena, the template or the JSON. */
#pragma once

#include <string.h>

#include "text/jinja/run.h"

enum kind {
    KIND_UNDEFINED, /* `text` is the name that was missing */
    KIND_NONE,
    KIND_BOOLEAN, /* `integer` is 0 or 1 */
    KIND_INTEGER,
    KIND_FLOAT,
    KIND_STRING, /* valid UTF-8 with no final NUL */
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE, /* starts at `integer` */
    KIND_DICT,  /* `items` holds a key and a value for each of `size` entries */
    KIND_KEYS,  /* three views, laid out as their dict is */
    KIND_VALUES,
    KIND_ITEMS,
    KIND_GENERATOR, /* `shared` is a list of what has not been taken yet */
    KIND_NAMESPACE, /* `shared` is a dict */
    KIND_LOOP,
    KIND_MACRO,
    KIND_BUILTIN,
};

struct value {
    enum kind kind;
    bool safe;   /* a string marked by `safe` or `escape`: it escapes HTML in what is added to it */
    size_t size; /* bytes of a string, or items */
    union {
        int64_t integer;
        double real;
        const char *text;
        struct value *items, *shared;
        struct jinja_scope *loop;
        const struct node *macro;
        const struct builtin *builtin;
    };
    union {
        struct spare *spare;         /* room behind a string, list or dict; NULL if it is borrowed */
        const char *digits;          /* of a float that stands for an integer beyond 64 bits, or NULL */
        int64_t step;                /* of a range */
        struct jinja_scope *closure; /* of a macro */
        struct value *receiver;      /* of a method */
    };
};

/* The arguments for "%.*s". */
#define SPELLED(string) (int)smaller((string).size, ERROR_CAPACITY), (string).text

static inline struct value value_empty(enum kind kind)
{
    return (struct value){.kind = kind};
}

static inline struct value value_boolean(bool truth)
{
    return (struct value){.kind = KIND_BOOLEAN, .integer = truth};
}

static inline struct value value_integer(int64_t integer)
{
    return (struct value){.kind = KIND_INTEGER, .integer = integer};
}

static inline struct value value_float(double real)
{
    return (struct value){.kind = KIND_FLOAT, .real = real};
}

static inline struct value value_string(const char *text, size_t size)
{
    return (struct value){.kind = KIND_STRING, .size = size, .text = text};
}

static inline struct value value_text(const char *text)
{
    return value_string(text, strlen(text));
}

static inline struct value value_undefined(struct value name)
{
    return (struct value){.kind = KIND_UNDEFINED, .size = name.size, .text = name.text};
}

static inline bool value_between(struct value value, enum kind first, enum kind last)
{
    return value.kind >= first && value.kind <= last;
}

static inline bool value_is_whole(struct value value)
{
    return value_between(value, KIND_BOOLEAN, KIND_INTEGER);
}

static inline bool value_is_number(struct value value)
{
    return value_between(value, KIND_BOOLEAN, KIND_FLOAT);
}

static inline bool value_is_iterable(struct value value)
{
    return value.kind == KIND_UNDEFINED || value_between(value, KIND_STRING, KIND_GENERATOR);
}

static inline bool value_spells(struct value string, const char *text)
{
    return string.size == strlen(text) && memcmp(string.text, text, string.size) == 0;
}

const char *value_kind_name(struct value value);

/* Fails with "cannot `action` a list", or with the name of an undefined value. */
_Noreturn void value_refuse(struct render_state *run, const char *action, struct value value);

bool value_truth(struct value value);
int64_t value_as_integer(struct render_state *run, struct value value);
double value_as_float(struct render_state *run, struct value value);
struct value value_as_string(struct render_state *run, struct value value);
struct value *value_box(struct render_state *run, struct value value);
struct value value_from_json(struct render_state *run, const json_t *json);

/* Adds `count` bytes, items or entries to a string, list or dict, and returns them to be filled. Other
 * copies of the value stay as they were, yet a run of additions takes linear time and memory. */
void *value_extend(struct render_state *run, struct value *value, size_t count);
void value_append(struct render_state *run, struct value *value, struct value more); /* of the same kind */
void value_push(struct render_state *run, struct value *list, struct value item);
void value_clear(struct value *value); /* keeps the memory, so there must be no other copy */

/* What iterating would give, as a value that value_item takes. It uses up a generator. */
struct value value_sequence(struct render_state *run, struct value value);
struct value value_item(struct value sequence, size_t index);
struct value value_list(struct render_state *run, struct value iterable);
struct value value_generator(struct render_state *run, struct value list);
size_t value_length(struct render_state *run, struct value value);

struct value *dict_find(struct render_state *run, struct value dict, struct value key);
void dict_set(struct render_state *run, struct value *dict, struct value key,
              struct value value); /* in place */
