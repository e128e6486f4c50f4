#include "cli/lora_config.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "base/file.h"

enum { LARGEST_CONFIG = 1 << 16 };

struct yaml_reader {
    yaml_document_t document;
    struct arena *arena;
    struct words *words;
};

typedef bool member_reader(struct yaml_reader *reader, const char *key, const yaml_node_t *value);

static const char *text_of(const yaml_node_t *node)
{
    return node && node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

static bool is_plain(const yaml_node_t *node, const char *word)
{
    return text_of(node) && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           strcasecmp(text_of(node), word) == 0;
}

static bool is_null(const yaml_node_t *node)
{
    return !node || is_plain(node, "") || is_plain(node, "~") || is_plain(node, "null");
}

static bool is_false(const yaml_node_t *node)
{
    return is_plain(node, "false") || is_plain(node, "no");
}

static const yaml_node_t *item_of(struct yaml_reader *reader, const yaml_node_t *list, size_t index)
{
    bool has = list->type == YAML_SEQUENCE_NODE &&
               index < (size_t)(list->data.sequence.items.top - list->data.sequence.items.start);
    return has ? yaml_document_get_node(&reader->document, list->data.sequence.items.start[index]) : NULL;
}

/* `value` is NULL for a flag that takes none. */
static bool add_flag(struct yaml_reader *reader, const char *key, const char *value)
{
    char *text = format_text("--%s%s%s", key, value ? "=" : "", value ? value : "");
    for (size_t i = 0; text && i < strlen(key); i++)
        text[2 + i] = (char)(key[i] == '_' ? '-' : key[i]);
    bool ok = text && words_append(reader->words, arena_copy(reader->arena, text, strlen(text)));
    free(text);
    return ok;
}

static bool add_scalar(struct yaml_reader *reader, const char *key, const yaml_node_t *value)
{
    if (!text_of(value))
        return failure("%s must be one value", key);
    return is_false(value) ||
           add_flag(reader, key, is_plain(value, "true") || is_plain(value, "yes") ? NULL : text_of(value));
}

static bool read_members(struct yaml_reader *reader, const char *name, const yaml_node_t *node,
                         member_reader *read)
{
    if (node->type != YAML_MAPPING_NODE)
        return failure("%s must be a mapping", name);
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start; pair < node->data.mapping.pairs.top;
         pair++) {
        const char *key = text_of(yaml_document_get_node(&reader->document, pair->key));
        const yaml_node_t *value = yaml_document_get_node(&reader->document, pair->value);
        if (!key)
            return failure("a key in %s is no text", name);
        if (!is_null(value) && !read(reader, key, value))
            return false;
    }
    return true;
}

static bool read_design(struct yaml_reader *reader, const char *key, const yaml_node_t *value)
{
    if (strcmp(key, "dropout") == 0)
        return (text_of(value) && strtod(text_of(value), NULL) == 0) ||
               failure("dropout is not supported; make it 0");
    if (strcmp(key, "keys") != 0)
        return add_scalar(reader, key, value);
    struct buffer keys = {0};
    for (size_t i = 0; text_of(item_of(reader, value, i)); i++)
        buffer_print(&keys, "%s%s", i ? "," : "", text_of(item_of(reader, value, i)));
    bool ok = !keys.failed &&
              (keys.size ? add_flag(reader, key, keys.data) : failure("keys must be a list of names"));
    buffer_free(&keys);
    return ok;
}

static bool read_optimizer(struct yaml_reader *reader, const char *key, const yaml_node_t *value)
{
    if (strcmp(key, "bias_correction") == 0)
        return !is_false(value) || add_flag(reader, "no_bias_correction", NULL);
    return strcmp(key, "weight_decay") == 0 ? add_scalar(reader, key, value)
                                            : failure("%s is not supported in optimizer_config", key);
}

static bool read_optimizers(struct yaml_reader *reader, const char *key, const yaml_node_t *value)
{
    return read_members(reader, key, value, read_optimizer);
}

static const yaml_node_t *member_of(struct yaml_reader *reader, const yaml_node_t *node, const char *key)
{
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         node->type == YAML_MAPPING_NODE && pair < node->data.mapping.pairs.top; pair++)
        if (is_plain(yaml_document_get_node(&reader->document, pair->key), key))
            return yaml_document_get_node(&reader->document, pair->value);
    return NULL;
}

/* The arguments are those of MLX's function of that name. */
static bool read_schedule(struct yaml_reader *reader, const yaml_node_t *schedule)
{
    const char *name = text_of(member_of(reader, schedule, "name"));
    const yaml_node_t *arguments = member_of(reader, schedule, "arguments");
    bool linear = name && strcmp(name, "linear_schedule") == 0;
    if (!(linear || (name && strcmp(name, "cosine_decay") == 0)) || !arguments ||
        !item_of(reader, arguments, 1))
        return failure("lr_schedule needs the name cosine_decay or linear_schedule, and its arguments");
    const struct {
        const char *key;
        const yaml_node_t *value;
    } flags[] = {{"learning_rate", item_of(reader, arguments, 0)},
                 {"decay_steps", item_of(reader, arguments, linear ? 2 : 1)},
                 {"last_learning_rate", item_of(reader, arguments, linear ? 1 : 2)},
                 {"warmup", member_of(reader, schedule, "warmup")},
                 {"first_learning_rate", member_of(reader, schedule, "warmup_init")}};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (!is_null(flags[i].value) && !add_scalar(reader, flags[i].key, flags[i].value))
            return false;
    return add_flag(reader, "lr_schedule", linear ? "linear" : "cosine");
}

static bool read_setting(struct yaml_reader *reader, const char *key, const yaml_node_t *value)
{
    if (strcmp(key, "lora_parameters") == 0)
        return read_members(reader, key, value, read_design);
    if (strcmp(key, "hf_dataset") == 0 && !is_false(value)) /* which is refused with a reason */
        return add_flag(reader, key, "");
    if (strcmp(key, "optimizer_config") == 0)
        return read_members(reader, key, value, read_optimizers);
    return (strcmp(key, "lr_schedule") == 0 && !text_of(value)) || add_scalar(reader, key, value);
}

/* The schedule comes last, since it wins over learning_rate. */
static bool read_document(struct yaml_reader *reader)
{
    const yaml_node_t *root = yaml_document_get_root_node(&reader->document);
    const yaml_node_t *schedule = root ? member_of(reader, root, "lr_schedule") : NULL;
    return !root || (read_members(reader, "the file", root, read_setting) &&
                     (!schedule || text_of(schedule) || read_schedule(reader, schedule)));
}

bool lora_config_read(const char *path, struct arena *arena, struct words *words)
{
    struct yaml_reader reader = {.arena = arena, .words = words};
    struct buffer text = {0};
    yaml_parser_t parser;
    bool ok = file_read_text(path, LARGEST_CONFIG, &text) && buffer_append(&text, "", 0) &&
              (yaml_parser_initialize(&parser) || failure("out of memory"));
    if (ok) {
        yaml_parser_set_input_string(&parser, (const unsigned char *)text.data, text.size);
        if (yaml_parser_load(&parser, &reader.document)) {
            ok = read_document(&reader) || failure_within("%s", path);
            yaml_document_delete(&reader.document);
        } else {
            ok = failure("%s, line %zu: %s", path, parser.problem_mark.line + 1,
                         parser.problem ? parser.problem : "out of memory");
        }
        yaml_parser_delete(&parser);
    }
    buffer_free(&text);
    return ok;
}
