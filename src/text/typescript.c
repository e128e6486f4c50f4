#include "text/typescript.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/output_parser/tool_prompt.h"

struct typescript_writer {
    struct buffer *text;
    json_t *definitions; /* the $defs seen so far */
    bool recursive;      /* a $ref names the parameters themselves */
    bool unsupported;
};

static int compare_keys(const void *first, const void *second)
{
    return strcmp(*(const char *const *)first, *(const char *const *)second);
}

static json_t *sorted_copy(json_t *value)
{
    if (!json_is_array(value) && !json_is_object(value))
        return json_incref(value);
    json_t *copy = json_is_array(value) ? json_new_array() : json_new_object();
    const char **keys = allocate(json_object_size(value) + 1, sizeof *keys);
    size_t count = 0;
    bool ok = copy && keys;
    for (json_entry *entry = json_first(value); ok && entry; entry = json_next(entry))
        keys[count++] = json_key(entry);
    if (ok)
        qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; ok && i < count; i++)
        ok = json_object_set_new(copy, keys[i], sorted_copy(json_get(value, keys[i]))) == 0;
    for (size_t i = 0; ok && i < json_array_size(value); i++)
        ok = json_array_append_new(copy, sorted_copy(json_array_get(value, i))) == 0;
    deallocate(keys);
    if (!ok)
        json_decref(copy);
    return ok ? copy : NULL;
}

/* As Python's str does, for all but containers. */
static void write_scalar(struct typescript_writer *writer, const json_t *value)
{
    if (json_is_string(value))
        buffer_append(writer->text, json_string_value(value), json_string_length(value));
    else if (json_is_boolean(value) || json_is_null(value))
        buffer_append_text(writer->text, json_is_null(value)   ? "None"
                                         : json_is_true(value) ? "True"
                                                               : "False");
    else
        tool_prompt_write_json(writer->text, value);
}

static void write_description(struct typescript_writer *writer, const json_t *owner, int indent)
{
    const char *line = json_text(owner, "description");
    for (bool more = line && *line; more; more = *line++) {
        int length = (int)strcspn(line, "\n");
        buffer_print(writer->text, length ? "%*s// %.*s\n" : "\n", indent, "", length, line);
        line += length;
    }
}

/* The type that decides how a schema is written, or NULL if another keyword does. */
static const char *plain_type(const json_t *schema)
{
    bool other = json_get(schema, "$ref") || json_get(schema, "anyOf") || json_get(schema, "enum");
    return other ? NULL : json_text(schema, "type");
}

static void write_comments(struct typescript_writer *writer, const json_t *schema, int indent)
{
    static const char *const limits[][2] = {
        {"string", "maxLength"}, {"string", "minLength"}, {"string", "pattern"},
        {"number", "maximum"},   {"number", "minimum"},   {"integer", "maximum"},
        {"integer", "minimum"},  {"array", "maxItems"},   {"array", "minItems"}};
    write_description(writer, schema, indent);
    const char *type = plain_type(schema);
    size_t count = 0;
    for (size_t i = 0; type && i < COUNT_OF(limits); i++) {
        if (strcmp(type, limits[i][0]) != 0 || !json_get(schema, limits[i][1]))
            continue;
        buffer_print(writer->text, "%*s%s%s: ", count ? 0 : indent, "", count ? ", " : "// ", limits[i][1]);
        write_scalar(writer, json_get(schema, limits[i][1]));
        count++;
    }
    buffer_append_text(writer->text, count ? "\n" : "");
}

static void write_type(struct typescript_writer *writer, const json_t *schema, int indent);

static void write_property(struct typescript_writer *writer, const json_entry *property, bool required,
                           int indent)
{
    const json_t *schema = json_value(property), *usual = json_member(schema, "default");
    write_comments(writer, schema, indent);
    if (usual) {
        buffer_print(writer->text, "%*s// Default: ", indent, "");
        if (json_is_boolean(usual))
            write_scalar(writer, usual);
        else
            tool_prompt_write_json(writer->text, usual);
        buffer_append_text(writer->text, "\n");
    }
    buffer_print(writer->text, "%*s%s%s: ", indent, "", json_key(property), required ? "" : "?");
    write_type(writer, schema, indent);
}

/* Required properties come first. The interface of recursive parameters has just its properties, in order. */
static void write_object(struct typescript_writer *writer, const json_t *schema, int indent,
                         bool is_interface)
{
    const json_t *names = json_member(schema, "required"),
                 *others = json_member(schema, "additionalProperties");
    json_t *required = json_new_object();
    for (size_t i = 0; i < json_array_size(names); i++)
        json_object_set_new(required, json_string_value(json_array_get(names, i)), json_true());
    if (json_is_object(json_member(schema, "$defs")))
        json_object_update(writer->definitions, json_member(schema, "$defs"));
    size_t count = 0;
    buffer_append_text(writer->text, "{");
    for (int pass = 0; pass < 2; pass++)
        for (json_entry *entry = json_first(json_member(schema, "properties")); entry;
             entry = json_next(entry)) {
            bool needed = json_get(required, json_key(entry));
            if (pass != (is_interface ? 0 : !needed))
                continue;
            buffer_append_text(writer->text, count++ ? ",\n" : "\n");
            write_property(writer, entry, needed, indent + 2);
        }
    if (others && !is_interface) {
        buffer_print(writer->text, "%s%*s[k: string]: ", count++ ? ",\n" : "\n", indent + 2, "");
        if (json_is_false(others))
            buffer_append_text(writer->text, "never");
        else
            write_type(writer, others, indent + 2);
    }
    buffer_print(writer->text, "%s%*s}", count ? "\n" : "", count ? indent : 0, "");
    json_decref(required);
}

static void write_array(struct typescript_writer *writer, const json_t *schema, int indent)
{
    const json_t *items = json_member(schema, "items");
    items = !items || json_is_false(items) ? json_true() : items;
    buffer_append_text(writer->text, "Array<\n");
    size_t start = writer->text->size;
    write_comments(writer, items, indent + 2);
    bool commented = writer->text->size > start;
    if (commented)
        buffer_print(writer->text, "%*s", indent + 2, "");
    else if (!writer->text->failed)
        buffer_truncate(writer->text, start - 1);
    write_type(writer, items, commented ? indent + 2 : indent);
    buffer_print(writer->text, "%s%*s>", commented ? "\n" : "", commented ? indent : 0, "");
}

static void write_reference(struct typescript_writer *writer, const char *reference)
{
    static const char prefix[] = "#/$defs/";
    bool whole = reference && strcmp(reference, "#") == 0;
    const char *name = reference && text_starts_with(reference, prefix) ? strrchr(reference, '/') + 1 : NULL;
    writer->recursive |= whole;
    writer->unsupported |= !whole && !(name && json_get(writer->definitions, name));
    buffer_append_text(writer->text, name ? name : "parameters");
}

static void write_type_name(struct typescript_writer *writer, const char *type)
{
    static const char *const names[][2] = {{"integer", "number"}, {"object", "{}"}, {"array", "Array<any>"}};
    for (size_t i = 0; type && i < COUNT_OF(names); i++)
        type = strcmp(type, names[i][0]) == 0 ? names[i][1] : type;
    writer->unsupported |= !type;
    buffer_append_text(writer->text, type ? type : "");
}

static void write_union(struct typescript_writer *writer, const json_t *schema, int indent)
{
    const json_t *branches = json_get(schema, "anyOf"), *values = json_get(schema, "enum");
    const json_t *items = branches ? branches : values ? values : json_get(schema, "type");
    writer->unsupported |= !json_is_array(items);
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        buffer_append_text(writer->text, i ? " | " : "");
        if (branches) {
            write_type(writer, item, indent);
        } else if (values) {
            buffer_append_text(writer->text, json_is_string(item) ? "\"" : "");
            write_scalar(writer, item);
            buffer_append_text(writer->text, json_is_string(item) ? "\"" : "");
        } else {
            write_type_name(writer, json_string_value(item));
        }
    }
}

static void write_type(struct typescript_writer *writer, const json_t *schema, int indent)
{
    const char *type = plain_type(schema);
    if (json_is_boolean(schema) || (json_is_object(schema) && json_object_size(schema) == 0))
        buffer_append_text(writer->text, json_is_false(schema) ? "null" : "any");
    else if (json_get(schema, "$ref"))
        write_reference(writer, json_text(schema, "$ref"));
    else if (!type)
        write_union(writer, schema, indent);
    else if (strcmp(type, "object") == 0)
        write_object(writer, schema, indent, false);
    else if (strcmp(type, "array") == 0)
        write_array(writer, schema, indent);
    else
        write_type_name(writer, type);
}

static bool write_function(struct buffer *text, const json_t *function)
{
    const json_t *parameters = json_member(function, "parameters");
    struct buffer type = {0};
    struct typescript_writer writer = {.text = &type, .definitions = json_new_object()};
    write_object(&writer, parameters, 0, false); /* which also finds the definitions */
    writer.text = text;
    bool recursive = writer.recursive;
    if (recursive) {
        buffer_append_text(text, "interface parameters ");
        write_object(&writer, parameters, 0, true);
        buffer_append_text(text, "\n");
    }
    json_t *definitions = json_copy(writer.definitions);
    for (json_entry *entry = json_first(definitions); entry; entry = json_next(entry)) {
        write_description(&writer, json_value(entry), 0);
        buffer_print(text, "interface %s ", json_key(entry));
        write_type(&writer, json_value(entry), 0);
        buffer_append_text(text, "\n");
    }
    write_description(&writer, function, 0);
    const char *name = json_text(function, "name");
    text->failed |= type.failed;
    buffer_print(text, "type %s = (_: %s) => any;\n", name ? name : "function",
                 recursive || type.failed ? "parameters" : type.data);
    buffer_free(&type);
    json_decref(definitions);
    json_decref(writer.definitions);
    return !writer.unsupported;
}

bool typescript_declare_tools(json_t *variables)
{
    if (!json_array_size(json_member(variables, "tools")))
        return true;
    if (json_object_set_new(variables, "tools", sorted_copy(json_member(variables, "tools"))) != 0)
        return failure("out of memory");
    const json_t *tools = json_member(variables, "tools");
    struct buffer text = {0};
    bool supported = true, any = false;
    buffer_append_text(&text, "# Tools\n\n## functions\nnamespace functions {\n");
    for (size_t i = 0; supported && i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *function = json_member(tool, "function");
        if (json_text_is(tool, "type", "function") && json_object_size(function)) {
            supported = write_function(&text, function);
            any = true;
        }
    }
    bool ok = buffer_append_text(&text, "}\n") &&
              (!supported || !any ||
               json_object_set_new(variables, "tools_ts_str", json_of_bytes(text.data, text.size)) == 0);
    buffer_free(&text);
    return ok;
}
