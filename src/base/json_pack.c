#include <stdarg.h>
#include <string.h>

#include "base/json.h"

/* After a failure it goes on, since it has to take every reference. */
struct packer {
    const char *format;
    va_list arguments;
    bool failed;
};

static bool skip_sign(struct packer *packer, char sign)
{
    packer->format += strspn(packer->format, " ,:");
    bool found = *packer->format == sign;
    packer->format += found;
    return found;
}

static json_t *pack_string(struct packer *packer)
{
    const char *text = va_arg(packer->arguments, const char *);
    size_t size = skip_sign(packer, '%') ? va_arg(packer->arguments, size_t) : text ? strlen(text) : 0;
    if (*packer->format != '+')
        return text ? json_of_bytes(text, size) : NULL;
    struct buffer joined = {.failed = !text};
    buffer_append(&joined, text, size);
    while (skip_sign(packer, '+')) {
        text = va_arg(packer->arguments, const char *);
        joined.failed |= !text || !buffer_append_text(&joined, text);
    }
    json_t *string = joined.failed ? NULL : json_of_bytes(joined.data, joined.size);
    buffer_free(&joined);
    return string;
}

static json_t *pack_value(struct packer *packer);

static json_t *pack_container(struct packer *packer, json_t *container, char end)
{
    while (!skip_sign(packer, end)) {
        const char *key =
            end == '}' && skip_sign(packer, 's') ? va_arg(packer->arguments, const char *) : NULL;
        json_t *value = pack_value(packer);
        if (value)
            packer->failed |= (end == '}' ? json_object_set_new(container, key, value)
                                          : json_array_append_new(container, value)) != 0;
    }
    return container;
}

static json_t *pack_value(struct packer *packer)
{
    json_t *value = NULL;
    if (skip_sign(packer, '{'))
        value = pack_container(packer, json_new_object(), '}');
    else if (skip_sign(packer, '['))
        value = pack_container(packer, json_new_array(), ']');
    else if (skip_sign(packer, 's'))
        value = pack_string(packer);
    else if (skip_sign(packer, 'i'))
        value = json_integer(va_arg(packer->arguments, int));
    else if (skip_sign(packer, 'I'))
        value = json_integer(va_arg(packer->arguments, json_int_t));
    else if (skip_sign(packer, 'f'))
        value = json_real(va_arg(packer->arguments, double));
    else if (skip_sign(packer, 'b'))
        value = json_boolean(va_arg(packer->arguments, int));
    else if (skip_sign(packer, 'n'))
        value = json_null();
    else if (skip_sign(packer, 'o'))
        value = va_arg(packer->arguments, json_t *);
    else if (skip_sign(packer, 'O'))
        value = json_incref(va_arg(packer->arguments, json_t *));
    if (skip_sign(packer, '?') && !value)
        return json_null();
    packer->failed |= !skip_sign(packer, '*') && !value;
    return value;
}

json_t *json_pack(const char *format, ...)
{
    struct packer packer = {.format = format};
    va_start(packer.arguments, format);
    json_t *value = pack_value(&packer);
    va_end(packer.arguments);
    if (packer.failed)
        json_decref(value);
    return packer.failed ? NULL : value;
}
