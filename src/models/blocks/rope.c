#include "models/blocks/rope.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"

enum rope_type { DEFAULT, LINEAR, LLAMA3, PROPORTIONAL, YARN, LONGROPE };

struct rope_scaling {
    enum rope_type kind;
    size_t width, turning_pairs;    /* with the proportional type, the later pairs stand still */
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

static void read_yarn(const struct scope *s, bool unit_magnitude, struct rope_scaling *scaling)
{
    double mscale = config_real(s, "mscale", 0), all_dim = config_real(s, "mscale_all_dim", 0);
    double fast = config_real(s, "beta_fast", 0), slow = config_real(s, "beta_slow", 0);
    scaling->magnitude = config_positive(s, "attention_factor",
                                         unit_magnitude      ? 1
                                         : mscale && all_dim ? yarn_magnitude(scaling->factor, mscale) /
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
    if (scaling->kind == PROPORTIONAL)
        return pair < scaling->turning_pairs ? plain / (float)scaling->factor : 0;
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
static struct scope parameters_of(const struct scope *s, const struct rope_variant *variant)
{
    const char *key = config_has(s, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const json_t *given = json_member(config_has(s, key) ? s->config : s->defaults, key);
    config_require(s, !given || json_is_object(given), "%s must be an object", key);
    const json_t *own = variant->name ? json_member(given, variant->name) : NULL;
    if (variant->name && !own && variant->unscaled)
        return config_within(s, json_member(json_member(s->config, "rope_parameters"), variant->name));
    struct scope inner = config_within(s, own ? own : given);
    config_require(s, !config_has(&inner, "full_attention") && !config_has(&inner, "sliding_attention"),
                   "%s for each type of layer are not supported", key);
    return inner;
}

/* Dynamic NTK scaling starts only beyond the context, and M-RoPE differs only for images. */
static enum rope_type kind_of(const struct scope *s)
{
    static const enum rope_type kinds[] = {DEFAULT, DEFAULT, DEFAULT,  LINEAR,   LLAMA3,
                                           YARN,    YARN,    LONGROPE, LONGROPE, PROPORTIONAL};
    return kinds[config_word(
        s, config_has(s, "rope_type") ? "rope_type" : "type",
        "default|dynamic|mrope|linear|llama3|yarn|deepseek_yarn|longrope|su|proportional")];
}

static struct rope at_positions(struct rope r, yoke_array *positions)
{
    yoke_array *angles = yoke_multiply(positions, r.frequencies);
    r.cosines = yoke_scale(yoke_apply(OP_COS, angles), r.magnitude);
    r.sines = yoke_scale(yoke_apply(OP_SIN, angles), r.magnitude);
    return r;
}

struct rope rope_configure(const struct scope *s, struct decoder *decoder, size_t width, double partial)
{
    return rope_configure_variant(s, decoder, width, partial,
                                  &(struct rope_variant){.theta_key = "rope_theta"});
}

struct rope rope_configure_variant(const struct scope *s, struct decoder *decoder, size_t width,
                                   double partial, const struct rope_variant *variant)
{
    struct scope inner = parameters_of(s, variant);
    const struct scope *p = &inner;
    struct rope_scaling scaling = {.kind = kind_of(p), .factor = 1, .magnitude = 1};
    /* A variant's own key beats the rope_theta of parameters that all layers share. */
    bool shared = variant->name && config_has(s, variant->theta_key) &&
                  p->config == json_member(s->config, "rope_parameters");
    scaling.theta = config_has(p, "rope_theta") && !shared ? config_positive(p, "rope_theta", REQUIRED)
                                                           : config_positive(s, variant->theta_key, 10000);
    config_require(s, scaling.theta > 1, "rope_theta must be above 1");
    const char *key = "partial_rotary_factor";
    double turned = config_positive(config_has(p, key) ? p : s, key, partial ? partial : 1);
    scaling.turning_pairs = (size_t)((double)width * fmin(turned, 1) / 2);
    turned = variant->is_rotary_width || scaling.kind == PROPORTIONAL ? 1 : turned;
    config_require(s, partial ? turned <= 1 : turned == 1, "%s is %g, which this family cannot have", key,
                   turned);
    scaling.width = (size_t)((double)width * fmin(turned, 1));
    config_require(s, scaling.width > 0 && scaling.width % 2 == 0,
                   "RoPE rotates pairs, but would get %zu items of each head; check head_dim", scaling.width);
    key = "original_max_position_embeddings";
    scaling.original = (double)config_size(config_has(s, key) ? s : p, key, decoder->context);
    if (scaling.kind != DEFAULT)
        scaling.factor = config_positive(p, "factor",
                                         scaling.kind >= YARN ? (double)decoder->context / scaling.original
                                         : scaling.kind == PROPORTIONAL ? 1
                                                                        : REQUIRED);
    if (scaling.kind == LLAMA3) {
        scaling.low = config_positive(p, "low_freq_factor", 1);
        scaling.high = config_positive(p, "high_freq_factor", 4);
        config_require(s, scaling.high >= scaling.low, "high_freq_factor is below low_freq_factor");
    }
    if (scaling.kind == YARN) {
        read_yarn(p, variant->unit_magnitude, &scaling);
        decoder->context =
            larger(decoder->context, (size_t)fmin(scaling.factor * scaling.original, LARGEST_SIZE));
    }
    if (scaling.kind == LONGROPE)
        read_longrope(p, decoder->context, &scaling);
    yoke_array *positions = yoke_positions(s->graph);
    struct rope r = at_positions(
        (struct rope){.frequencies = frequencies(s->graph, &scaling), .magnitude = (float)scaling.magnitude},
        positions);
    double beta = config_real(p, "llama_4_scaling_beta", 0);
    r.all_dim_scale = (float)yarn_magnitude(scaling.factor, config_real(p, "mscale_all_dim", 0));
    r.query_scales = beta ? query_scales(positions, beta, scaling.original) : NULL;
    return r;
}

struct rope rope_multimodal(const struct scope *s, const struct rope *r)
{
    static const char key[] = "mrope_section";
    struct scope p = parameters_of(s, &(struct rope_variant){0});
    struct mrope mrope = {11, 10};
    if (config_has(&p, key))
        mrope = (struct mrope){config_large(&p, key, AXIS_ROW), config_large(&p, key, AXIS_COLUMN)};
    return at_positions(*r, yoke_mrope_positions(s->graph, width_of(r->frequencies), mrope));
}

struct rope rope_delayed(const struct rope *r, size_t tokens)
{
    return tokens ? at_positions(*r, yoke_shift(yoke_positions(r->frequencies->graph), -(float)tokens)) : *r;
}

struct rope rope_inverse(const struct rope *r)
{
    struct rope inverse = *r;
    inverse.sines = yoke_scale(r->sines, -1);
    return inverse;
}

yoke_array *rope(const struct rope *r, yoke_array *x)
{
    size_t turned = 2 * width_of(r->sines);
    if (!r->trailing || turned >= width_of(x))
        return yoke_rope(x, r->cosines, r->sines, r->adjacent);
    yoke_array *first = yoke_slice(x, 0, width_of(x) - turned);
    return yoke_join(first,
                     yoke_rope(yoke_slice(x, width_of(first), turned), r->cosines, r->sines, r->adjacent));
}
