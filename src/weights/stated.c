#include "weights/stated.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>

#include "base/json.h"
#include "weights/safetensors.h"

enum { MOST_PATTERNS = 1 << 16, LONGEST_PATTERN = 4096, MOST_MATCH_STEPS = 100000 };

/* compressed-tensors describes weights for groups of modules. Published files have one such group. */
static const json_t *first_scheme(const json_t *quantization)
{
    json_entry *first = json_first(json_member(quantization, "config_groups"));
    return first ? json_member(json_value(first), "weights") : NULL;
}

static size_t stated_size(const json_t *value)
{
    json_int_t size = json_integer_value(value);
    return size > 0 && size <= 1 << 20 ? size : 0;
}

void stated_block(const json_t *quantization, size_t block[2])
{
    json_t *sizes = json_member(quantization, "weight_block_size");
    sizes = sizes ? sizes : json_member(first_scheme(quantization), "block_structure");
    for (size_t i = 0; i < 2; i++)
        block[i] = stated_size(json_array_get(sizes, i));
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

static bool find_left_out(const json_t *quantization, const char *name, bool *left_out)
{
    static const char *const lists[] = {"modules_to_not_convert", "ignore", "exclude_modules"};
    *left_out = strcmp(name, "embed_tokens") == 0 || strcmp(name, "lm_head") == 0;
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        const json_t *patterns = json_member(quantization, lists[list]);
        if (json_array_size(patterns) > MOST_PATTERNS)
            return failure("config.json: %s has more than the limit of %d patterns", lists[list],
                           MOST_PATTERNS);
        for (size_t i = 0; !*left_out && i < json_array_size(patterns); i++) {
            const char *pattern = json_string_value(json_array_get(patterns, i));
            if (pattern && !covers(pattern, name, left_out))
                return failure_within("config.json: %s", lists[list]);
        }
    }
    return true;
}

static bool stated_by_mlx(const json_t *quantization, struct format *format)
{
    const char *mode = json_text(quantization, "mode");
    char affine[32];
    snprintf(affine, sizeof affine, "affine%zu", stated_size(json_member(quantization, "bits")));
    if (!format_parse(mode && strcmp(mode, "affine") != 0 ? mode : affine, format))
        return failure_within("config.json: quantization");
    format->factored = false;
    if (format->code == CODE_UNSIGNED) {
        format->group = round_up(larger(stated_size(json_member(quantization, "group_size")), 1), 32);
        format->scale = DTYPE_BF16;
    }
    return true;
}

bool stated_format(const json_t *quantization, const char *name, struct format *format)
{
    if (!quantization)
        return true;
    const char *method = json_text(quantization, "quant_method");
    if (!method && json_member(quantization, "bits"))
        return stated_by_mlx(quantization, format);
    bool left_out;
    if (!find_left_out(quantization, name, &left_out))
        return false;
    if (left_out)
        return true;
    const json_t *scheme = first_scheme(quantization);
    size_t bits = stated_size(json_member(scheme, "num_bits")), block[2];
    bool floats = json_text_is(scheme, "type", "float");
    stated_block(quantization, block);
    if (json_text_is(quantization, "quant_algo", "NVFP4") || (floats && bits == 4))
        return format_parse("nvfp4", format);
    if (json_text_is(quantization, "quant_method", "fp8") ||
        json_text_is(quantization, "quant_algo", "FP8") || (floats && bits == 8))
        *format = (struct format){.code = CODE_E4M3,
                                  .bits = 8,
                                  .group = round_up(block[1], 32),
                                  .scale = block[1] ? DTYPE_F32 : DTYPE_OTHER,
                                  .factored = !block[1],
                                  .shared_scales = block[1] && block[0] % BATCH_ROWS == 0};
    else if (bits == 4 || bits == 8)
        *format =
            (struct format){.code = CODE_UNSIGNED,
                            .bits = bits,
                            .group = round_up(larger(stated_size(json_member(scheme, "group_size")), 1), 32),
                            .scale = DTYPE_BF16,
                            .offset = OFFSET_MIDDLE};
    else
        return failure("config.json: random weights cannot be made for quant_method %s",
                       method ? method : "null");
    return true;
}
