#include "models/blocks/rope.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"

enum rope_type { DEFAULT, LINEAR, LLAMA3, YARN, LONGROPE };

struct rope_scaling {
    enum rope_type kind;
    size_t width;
    double theta, factor, original; /* the last is the context of the first training */
    double low, high;               /* llama3: turns within that context; YaRN: pairs */
    double magnitude;
    const json_t *pair_factors; /* LongRoPE's */
};

static double yarn_magnitude(double factor, double weight)
{
    return factor > 1 ? 1 + 0.1 * weight * log(factor) : 1;
}

/* The pair that makes so many turns within the original context. */
static double pair_turning(const struct rope_scaling *scaling, double turns)
{
    return (double)scaling->width * log(scaling->original / (2 * M_PI * turns)) / (2 * log(scaling->theta));
}

static void read_yarn(const struct scope *s, struct rope_scaling *scaling)
{
    double mscale = config_real(s, "mscale", 0), all_dim = config_real(s, "mscale_all_dim", 0);
    double fast = config_real(s, "beta_fast", 0), slow = config_real(s, "beta_slow", 0);
    scaling->magnitude = config_positive(s, "attention_factor",
                                         mscale && all_dim ? yarn_magnitude(scaling->factor, mscale) /
                                                                 yarn_magnitude(scaling->factor, all_dim)
                                                           : yarn_magnitude(scaling->factor, 1));
    double low = pair_turning(scaling, fast ? fast : 32), high = pair_turning(scaling, slow ? slow : 1);
    bool whole = config_flag(s, "truncate", true);
    scaling->low = fmax(whole ? floor(low) : low, 0);
    scaling->high = fmin(whole ? ceil(high) : high, (double)scaling->width - 1);
    scaling->high += scaling->high == scaling->low ? 0.001 : 0;
}

/* transformers changes from short_factor to long_factor when a sequence outgrows the original context, which
 * would invalidate its KV cache. Like mlx-lm, we keep to the factors of the longest sequence. */
static void read_longrope(const struct scope *s, size_t context, struct rope_scaling *scaling)
{
    bool extended = (double)context > scaling->original;
    const char *key = extended ? "long_factor" : "short_factor";
    scaling->pair_factors = json_member(s->config, key);
    bool valid = json_array_size(scaling->pair_factors) == scaling->width / 2;
    for (size_t pair = 0; valid && pair < scaling->width / 2; pair++)
        valid = json_number_value(json_array_get(scaling->pair_factors, pair)) > 1e-30;
    config_require(s, valid, "%s must be a list of %zu positive numbers", key, scaling->width / 2);
    double usual = scaling->factor > 1 ? sqrt(1 + log(scaling->factor) / log(scaling->original)) : 1;
    scaling->magnitude = config_positive(s, "attention_factor", usual);
}

/* In F32, as the models were trained. */
static float frequency_of(const struct rope_scaling *scaling, size_t pair)
{
    float plain = 1 / powf((float)scaling->theta, (float)(2 * pair) / (float)scaling->width);
    if (scaling->kind == LONGROPE)
        return plain / (float)json_number_value(json_array_get(scaling->pair_factors, pair));
    double slowed = scaling->kind == LINEAR, span = scaling->high - scaling->low;
    if (scaling->kind == LLAMA3)
        slowed = 1 - (scaling->original * plain / (2 * M_PI) - scaling->low) / span;
    if (scaling->kind == YARN)
        slowed = ((double)pair - scaling->low) / span;
    float share = (float)fmin(fmax(slowed, 0), 1);
    return plain / (float)scaling->factor * share + plain * (1 - share);
}

static yoke_array *frequencies(struct graph *graph, const struct rope_scaling *scaling)
{
    float *numbers = allocate(scaling->width / 2, sizeof *numbers);
    for (size_t pair = 0; numbers && pair < scaling->width / 2; pair++)
        numbers[pair] = frequency_of(scaling, pair);
    yoke_array *array = numbers ? yoke_numbers(graph, SHAPE(scaling->width / 2), numbers) : graph_fail(graph);
    free(numbers);
    return array;
}

/* 1 + beta * log(1 + floor(position / original)) */
static yoke_array *query_scales(yoke_array *positions, double beta, double original)
{
    yoke_array *laps =
        yoke_apply(OP_FLOOR, yoke_divide(positions, yoke_scalar(positions->graph, (float)original)));
    yoke_array *scales = yoke_shift(yoke_scale(yoke_apply(OP_LOG, yoke_shift(laps, 1)), (float)beta), 1);
    return yoke_reshape(scales, SHAPE(DIM_TOKENS, 1, 1));
}

/* Older configs have rope_theta beside rope_scaling; newer ones have everything in rope_parameters. */
static struct scope parameters_of(const struct scope *s)
{
    const char *key = config_has(s, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    struct scope inner = *s;
    inner.config = json_member(config_has(s, key) ? s->config : s->defaults, key);
    inner.defaults = NULL;
    config_require(s, !inner.config || json_is_object(inner.config), "%s must be an object", key);
    config_require(s, !config_has(&inner, "full_attention") && !config_has(&inner, "sliding_attention"),
                   "%s for each type of layer are not supported", key);
    return inner;
}

/* Dynamic NTK scaling starts only beyond the context, and M-RoPE differs only for images. */
static enum rope_type kind_of(const struct scope *s)
{
    static const enum rope_type kinds[] = {DEFAULT, DEFAULT, DEFAULT, LINEAR, LLAMA3, YARN, YARN, LONGROPE};
    return kinds[config_word(s, config_has(s, "rope_type") ? "rope_type" : "type",
                             "default|dynamic|mrope|linear|llama3|yarn|deepseek_yarn|longrope")];
}

struct rope rope_configure(const struct scope *s, struct decoder *decoder, size_t width, double partial)
{
    struct scope inner = parameters_of(s);
    const struct scope *p = &inner;
    struct rope_scaling scaling = {.kind = kind_of(p), .factor = 1, .magnitude = 1};
    scaling.theta = config_positive(config_has(p, "rope_theta") ? p : s, "rope_theta", 10000);
    config_require(s, scaling.theta > 1, "rope_theta must be above 1");
    const char *key = "partial_rotary_factor";
    double turned = config_positive(config_has(p, key) ? p : s, key, partial ? partial : 1);
    config_require(s, partial ? turned <= 1 : turned == 1, "%s is %g, which this family cannot have", key,
                   turned);
    scaling.width = (size_t)((double)width * fmin(turned, 1));
    config_require(s, scaling.width > 0 && scaling.width % 2 == 0,
                   "RoPE rotates pairs, but would get %zu items of each head; check head_dim", scaling.width);
    key = "original_max_position_embeddings";
    scaling.original = (double)config_size(config_has(s, key) ? s : p, key, decoder->context);
    if (scaling.kind != DEFAULT)
        scaling.factor = config_positive(
            p, "factor", scaling.kind >= YARN ? (double)decoder->context / scaling.original : REQUIRED);
    if (scaling.kind == LLAMA3) {
        scaling.low = config_positive(p, "low_freq_factor", 1);
        scaling.high = config_positive(p, "high_freq_factor", 4);
        config_require(s, scaling.high >= scaling.low, "high_freq_factor is below low_freq_factor");
    }
    if (scaling.kind == YARN) {
        read_yarn(p, &scaling);
        decoder->context =
            larger(decoder->context, (size_t)fmin(scaling.factor * scaling.original, LARGEST_SIZE));
    }
    if (scaling.kind == LONGROPE)
        read_longrope(p, decoder->context, &scaling);
    yoke_array *positions = yoke_positions(s->graph);
    yoke_array *angles = yoke_multiply(positions, frequencies(s->graph, &scaling));
    double beta = config_real(p, "llama_4_scaling_beta", 0);
    struct rope r = {.all_dim_scale =
                         (float)yarn_magnitude(scaling.factor, config_real(p, "mscale_all_dim", 0))};
    r.cosines = yoke_scale(yoke_apply(OP_COS, angles), (float)scaling.magnitude);
    r.sines = yoke_scale(yoke_apply(OP_SIN, angles), (float)scaling.magnitude);
    r.query_scales = beta ? query_scales(positions, beta, scaling.original) : NULL;
    return r;
}

yoke_array *rope(const struct rope *r, yoke_array *x)
{
    return yoke_rope(x, r->cosines, r->sines, r->adjacent);
}
