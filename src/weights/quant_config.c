#include "weights/quant_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>
#include <strings.h>

#include "base/json.h"
#include "weights/safetensors.h"

enum { MOST_PATTERNS = 1 << 16, LONGEST_PATTERN = 4096, MOST_MATCH_STEPS = 100000, LONGEST_NAME = 256 };

static size_t quant_config_size(const json_t *value)
{
    json_int_t size = json_integer_value(value);
    return size > 0 && size <= 1 << 20 ? size : 0;
}

void quant_config_block(const json_t *quantization, size_t block[2])
{
    json_t *sizes = json_member(quantization, "weight_block_size");
    for (json_entry *group = json_first(json_member(quantization, "config_groups")); group && !sizes;
         group = json_next(group))
        sizes = json_member(json_member(json_value(group), "weights"), "block_structure");
    for (size_t i = 0; i < 2; i++)
        block[i] = quant_config_size(json_array_get(sizes, i));
}

static bool search(const char *expression, const char *name, bool *found)
{
    int status;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, 0, &status, &offset, NULL);
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    if (code && data && limits) {
        pcre2_set_match_limit(limits, MOST_MATCH_STEPS);
        status = pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, data, limits);
    } else if (code) {
        status = PCRE2_ERROR_NOMEMORY;
    }
    *found = code && status >= 0;
    pcre2_match_context_free(limits);
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    if (*found || status == PCRE2_ERROR_NOMATCH)
        return true;
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(status, cause, sizeof cause);
    return failure("the pattern re:%.80s cannot be used: %s", expression, (const char *)cause);
}

/* A pattern is a module or its parent, with shell wildcards, or a regular expression after "re:". */
static bool covers(const char *pattern, const char *name, bool *covered)
{
    if (strlen(pattern) > LONGEST_PATTERN)
        return failure("a pattern is longer than the limit of %d bytes", LONGEST_PATTERN);
    if (strncmp(pattern, "re:", 3) == 0)
        return search(pattern + 3, name, covered);
    char parent[LONGEST_PATTERN + sizeof ".*"];
    snprintf(parent, sizeof parent, "%s.*", tensor_key(pattern));
    *covered = fnmatch(tensor_key(pattern), name, 0) == 0 || fnmatch(parent, name, 0) == 0;
    return true;
}

static bool any_covers(const json_t *owner, const char *list, const char *name, bool *covered)
{
    const json_t *patterns = json_member(owner, list);
    if (json_array_size(patterns) > MOST_PATTERNS)
        return failure("config.json: %s has more than the limit of %d patterns", list, MOST_PATTERNS);
    for (size_t i = 0; !*covered && i < json_array_size(patterns); i++) {
        const char *pattern = json_string_value(json_array_get(patterns, i));
        if (pattern && !covers(pattern, name, covered))
            return failure_within("config.json: %s", list);
    }
    return true;
}

/* The entry for a module or its nearest parent, in a table whose keys are full names. */
static const json_t *entry_of(const json_t *table, const char *name)
{
    static const char *const roots[] = {"model.", "model.language_model.", "language_model.model.",
                                        "language_model.", ""};
    for (size_t length = strlen(name); length > 0; length--)
        for (size_t i = 0; (!name[length] || name[length] == '.') && i < COUNT_OF(roots); i++) {
            char key[2 * LONGEST_NAME];
            snprintf(key, sizeof key, "%s%.*s", roots[i], (int)length, name);
            if (json_member(table, key))
                return json_member(table, key);
        }
    return NULL;
}

static bool is_embedding_or_head(const char *name)
{
    return strcmp(name, "embed_tokens") == 0 || strcmp(name, "lm_head") == 0;
}

/* compressed-tensors gives each group of modules a scheme. A module's name beats its class. */
static bool find_scheme(const json_t *groups, const char *name, const json_t **scheme)
{
    for (json_entry *entry = json_first(groups); entry; entry = json_next(entry)) {
        const json_t *group = json_value(entry);
        bool named = false, by_class = !json_member(group, "targets");
        if (!any_covers(group, "targets", name, &named) || !any_covers(group, "targets", "Linear", &by_class))
            return false;
        if (named || (by_class && !*scheme && !is_embedding_or_head(name)))
            *scheme = json_member(group, "weights");
        if (named)
            break;
    }
    return true;
}

static struct format fp8_format(size_t block_rows, size_t block_columns)
{
    return (struct format){.code = CODE_E4M3,
                           .bits = 8,
                           .group = round_up(block_columns, 32),
                           .scale = block_columns ? DTYPE_F32 : DTYPE_OTHER,
                           .factored = !block_columns,
                           .shared_scales = block_columns && block_rows % BATCH_ROWS == 0};
}

/* A group_size of 0 or less stands for whole rows. */
static bool integer_format(const json_t *settings, const char *bits_key, enum offset offset, size_t columns,
                           struct format *format)
{
    size_t bits = quant_config_size(json_member(settings, bits_key));
    size_t group = quant_config_size(json_member(settings, "group_size"));
    *format = (struct format){.code = CODE_UNSIGNED,
                              .bits = bits,
                              .group = round_up(group ? group : columns, 32),
                              .scale = DTYPE_BF16,
                              .offset = offset};
    return (bits >= 2 && bits <= 8 && bits != 7) ||
           failure("config.json: %s must be 2, 3, 4, 5, 6 or 8 for integer weights", bits_key);
}

static bool quant_config_by_scheme(const json_t *scheme, size_t columns, struct format *format)
{
    size_t bits = quant_config_size(json_member(scheme, "num_bits"));
    bool mx = quant_config_size(json_member(scheme, "group_size")) == 32;
    const json_t *block = json_member(scheme, "block_structure");
    if (!json_text_is(scheme, "type", "float"))
        return integer_format(scheme, "num_bits",
                              json_is_false(json_member(scheme, "symmetric")) ? OFFSET_POINT : OFFSET_MIDDLE,
                              columns, format);
    if (bits == 4 || mx)
        return format_parse(bits == 8 ? "mxfp8" : mx ? "mxfp4" : "nvfp4", format);
    *format =
        fp8_format(quant_config_size(json_array_get(block, 0)), quant_config_size(json_array_get(block, 1)));
    return true;
}

/* ModelOpt's names, such as W4A16_NVFP4, say first or last what the weights are. */
static bool quant_config_by_modelopt(const char *algorithm, struct format *format)
{
    if (strstr(algorithm, "FP4"))
        return format_parse(strstr(algorithm, "MXFP4") ? "mxfp4" : "nvfp4", format);
    if (strcmp(algorithm, "MXFP8") == 0)
        return format_parse("mxfp8", format);
    size_t block = strcasestr(algorithm, "FP8_PB") ? 128 : 0;
    *format = fp8_format(block, block);
    return strncasecmp(algorithm, "FP8", 3) == 0 ||
           failure("config.json: quant_algo %.40s is not supported", algorithm);
}

static bool quant_config_by_mlx(const json_t *quantization, struct format *format)
{
    const char *mode = json_text(quantization, "mode");
    char affine[32];
    snprintf(affine, sizeof affine, "affine%zu", quant_config_size(json_member(quantization, "bits")));
    if (!format_parse(mode && strcmp(mode, "affine") != 0 ? mode : affine, format))
        return failure_within("config.json: quantization");
    format->factored = false;
    if (format->code == CODE_UNSIGNED) {
        format->group = round_up(larger(quant_config_size(json_member(quantization, "group_size")), 1), 32);
        format->scale = DTYPE_BF16;
    }
    return true;
}

static bool quant_config_by_method(const json_t *quantization, const struct weight *weight,
                                   struct format *format)
{
    const char *method = json_text(quantization, "quant_method");
    method = method ? method : "null";
    if (strcmp(method, "fp8") == 0 || strcmp(method, "fbgemm_fp8") == 0) {
        size_t block[2];
        quant_config_block(quantization, block);
        *format = fp8_format(block[0], block[1]);
        return true;
    }
    if (strcmp(method, "mxfp4") == 0 || strcmp(method, "mxfp8") == 0)
        return format_parse(method, format);
    if (strcmp(method, "awq") != 0 && strcmp(method, "gptq") != 0)
        return failure("config.json: random weights cannot be made for quant_method %.40s", method);
    if (json_is_true(json_member(quantization, "desc_act")) &&
        !json_is_true(json_member(quantization, "static_groups")) &&
        quant_config_size(json_member(quantization, "group_size"))) {
        *format = format_of_floats(DTYPE_F16);
        return true;
    }
    return integer_format(quantization, "bits", OFFSET_POINT, weight->columns, format);
}

bool quant_config_format(const json_t *quantization, struct weight *weight)
{
    static const char *const lists[] = {"modules_to_not_convert", "ignore", "exclude_modules"};
    struct format *format = &weight->format;
    if (!quantization)
        return true;
    if (!json_text(quantization, "quant_method") && json_member(quantization, "bits")) {
        const json_t *own = entry_of(quantization, weight->mlx_name ? weight->mlx_name : weight->name);
        return json_is_false(own) || quant_config_by_mlx(json_is_object(own) ? own : quantization, format);
    }
    char name[LONGEST_NAME];
    snprintf(name, sizeof name, "%s", weight->name);
    if (strchr(name, '*')) /* the first expert stands for all */
        *strchr(name, '*') = '0';
    bool left_out = false;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (!any_covers(quantization, lists[i], name, &left_out))
            return false;
    if (left_out)
        return true;

    const json_t *layers = json_member(quantization, "quantized_layers");
    if (json_object_size(layers)) {
        const char *algorithm = json_text(entry_of(layers, name), "quant_algo");
        return !algorithm || quant_config_by_modelopt(algorithm, format);
    }
    const json_t *groups = json_member(quantization, "config_groups"), *scheme = NULL;
    if (json_object_size(groups))
        return find_scheme(groups, name, &scheme) &&
               (!scheme || quant_config_by_scheme(scheme, weight->columns, format));
    if (is_embedding_or_head(name))
        return true;
    const char *algorithm = json_text(quantization, "quant_algo");
    if (!algorithm && json_get(quantization, "quant_algo")) /* only the KV cache is quantised */
        return true;
    return algorithm ? quant_config_by_modelopt(algorithm, format)
                     : quant_config_by_method(quantization, weight, format);
}
