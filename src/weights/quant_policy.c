#include "weights/quant_policy.h"

#include <fnmatch.h>
#include <stdio.h>

static bool parse_exception(struct policy_exception *exception, struct arena *arena, const char *text,
                            size_t size)
{
    char *copy = arena_copy(arena, text, size), *pattern = arena_allocate(arena, size + 3, 1);
    if (!copy || !pattern)
        return false;
    char *equals = strchr(copy, '=');
    if (equals)
        *equals = '\0';
    snprintf(pattern, size + 3, "*%s*", tensor_key(copy));
    *exception = (struct policy_exception){.text = copy, .pattern = pattern, .quantize = equals};
    if (!*copy)
        return failure("an exception to quantising has an empty pattern");
    return !equals || format_parse(equals + 1, &exception->format);
}

bool quant_policy_parse(struct quant_policy *policy, struct arena *arena, const char *format,
                        const char *exceptions)
{
    *policy = (struct quant_policy){.quantize = format};
    if (format && !format_parse(format, &policy->format))
        return false;
    if (!exceptions)
        return true;
    size_t count = 1;
    for (const char *letter = exceptions; *letter; letter++)
        count += *letter == ',';
    if (!(policy->exceptions = arena_allocate(arena, count, sizeof *policy->exceptions)))
        return false;
    for (const char *item = exceptions; policy->exception_count < count; item += strcspn(item, ",") + 1) {
        item += strspn(item, " ");
        if (!parse_exception(&policy->exceptions[policy->exception_count++], arena, item, strcspn(item, ",")))
            return false;
    }
    return true;
}

void quant_policy_apply(struct quant_policy *policy, struct weight *weight, enum dtype dtype)
{
    const struct policy_exception *first = NULL;
    for (size_t i = 0; i < policy->exception_count; i++) {
        struct policy_exception *exception = &policy->exceptions[i];
        if (fnmatch(exception->pattern, weight->name, 0) == 0) {
            exception->matched = true;
            first = first ? first : exception;
        }
    }
    struct format format = first ? first->format : policy->format;
    if (!(first ? first->quantize : policy->quantize) || weight->format.bits <= format.bits ||
        weight->sensitive || weight->columns % format.group)
        return;
    if (format.code == CODE_UNSIGNED) /* MLX computes in the type of the scales */
        format.scale = format_dtype(&weight->format) ? format_dtype(&weight->format) : dtype;
    weight->format = format;
    policy->applied = true;
}

bool quant_policy_check(const struct quant_policy *policy)
{
    for (size_t i = 0; i < policy->exception_count; i++)
        if (!policy->exceptions[i].matched)
            return failure("no matrix matches the exception '%s'; names look like layers.0.mlp.down_proj",
                           policy->exceptions[i].text);
    return true;
}
