#include "device/sampler.h"

#include <math.h>
#include <stdlib.h>

#include "base/floats.h"
#include "base/memory.h"
#include "base/random.h"

/* Tokens are looked at in runs, and most runs are judged by their largest logit alone. */
enum { RUN = 64, BISECTIONS = 16 };

/* The choice of one token. Tokens are in order of falling logit, and then of rising number. */
struct choosing {
    const struct sampler *sampler;
    const float *logits;
    size_t chunks, whole_runs;
    float last[RUN]; /* a chunk that is not whole, filled up with -INFINITY */
    float largest;
    uint64_t seed, draws;
};

/* A place in that order. The tokens before it have this logit and a lower number, or reach `above`. */
struct sort_position {
    float logit, above;
    size_t token;
};

/* A million tokens this far below the best have less than 1e-7 of its probability. */
static const float NEGLIGIBLE = -30;

static bool within(const char *name, float value, float least, float most)
{
    return (value >= least && value <= most) ||
           failure("%s is %g, but must be from %g to %g", name, value, least, most);
}

bool sampling_check(const struct sampling *sampling, size_t vocabulary)
{
    for (const struct score *bias = sampling->biases; bias && bias < sampling->biases + sampling->bias_count;
         bias++)
        if (bias->token < 0 || (size_t)bias->token >= vocabulary)
            return failure("logit_bias has the token %d, but the vocabulary has %zu", bias->token,
                           vocabulary);
    return within("temperature", sampling->temperature, 0, 1000) && within("top_p", sampling->top_p, 0, 1) &&
           within("min_p", sampling->min_p, 0, 1) &&
           within("repetition_penalty", sampling->repetition_penalty, 0, 1000) &&
           within("presence_penalty", sampling->presence_penalty, -1000, 1000) &&
           within("frequency_penalty", sampling->frequency_penalty, -1000, 1000) &&
           within("xtc_probability", sampling->xtc_probability, 0, 1) &&
           within("xtc_threshold", sampling->xtc_threshold, 0, 0.5f);
}

bool sampler_create(struct sampler *sampler, const struct sampling *sampling, size_t vocabulary)
{
    *sampler = (struct sampler){.sampling = *sampling, .vocabulary = vocabulary};
    return sampling_check(sampling, vocabulary) &&
           (sampler->logits = allocate(vocabulary, sizeof *sampler->logits)) &&
           (sampler->trimmed = allocate(vocabulary, sizeof *sampler->trimmed)) &&
           (sampler->peaks = allocate(divide_up(vocabulary, RUN), sizeof *sampler->peaks)) &&
           (sampler->cumulative = allocate(divide_up(vocabulary, RUN), sizeof *sampler->cumulative)) &&
           (sampler->counts = allocate(vocabulary, sizeof *sampler->counts));
}

void sampler_free(struct sampler *sampler)
{
    free(sampler->peaks);
    free(sampler->cumulative);
    free(sampler->counts);
    free(sampler->logits);
    free(sampler->trimmed);
    memset(sampler, 0, sizeof *sampler);
}

size_t likeliest(const float *logits, size_t count)
{
    size_t best = 0;
    /* Nearly every run has nothing better, and counting that vectorises. */
    for (size_t first = 0; first < count; first += RUN) {
        size_t end = smaller(first + RUN, count);
        float bar = logits[best];
        int better = 0;
        for (size_t i = first; i < end; i++)
            better += !(logits[i] <= bar);
        for (size_t i = first; better && i < end; i++) {
            if (isnan(logits[i]))
                return i;
            best = logits[i] > logits[best] ? i : best;
        }
    }
    return best;
}

static void penalise(const struct sampler *sampler, enum penalty penalty, float *logits,
                     const int32_t *recent, size_t count)
{
    const struct sampling *sampling = &sampler->sampling;
    float repetition = sampling->repetition_penalty ? sampling->repetition_penalty : 1;
    for (size_t i = 0; i < count; i++)
        sampler->counts[recent[i]]++;
    for (size_t i = 0; i < count; i++) {
        float *logit = &logits[recent[i]], times = (float)sampler->counts[recent[i]];
        if (times && penalty == PENALTY_REPETITION)
            *logit = *logit < 0 ? *logit * repetition : *logit / repetition;
        else if (times)
            *logit -= penalty == PENALTY_PRESENCE ? sampling->presence_penalty
                                                  : times * sampling->frequency_penalty;
        sampler->counts[recent[i]] = 0;
    }
}

static const float *run_of(const struct choosing *self, size_t chunk)
{
    return chunk < self->whole_runs ? self->logits + chunk * RUN : self->last;
}

static struct sort_position place_at(float logit, size_t token)
{
    return (struct sort_position){logit, nextafterf(logit, INFINITY), token};
}

/* The logit with which any token of a chunk is before a place. That misses only ties in the place's own
 * chunk.
 */
static float bar_in(size_t chunk, struct sort_position place)
{
    return chunk < place.token / RUN ? place.logit : place.above;
}

static size_t ties_in_own_run(const struct choosing *self, struct sort_position place)
{
    size_t ties = 0;
    for (size_t token = place.token / RUN * RUN; token < place.token; token++)
        ties += self->logits[token] == place.logit;
    return ties;
}

static float higher(float a, float b)
{
    return a > b ? a : b;
}

/* Folded in quarters, which vectorises. */
static float peak_of(const float *chunk)
{
    _Static_assert(RUN == 4 * 4 * 4, "three folds");
    float folded[RUN / 4];
    for (size_t i = 0; i < RUN / 4; i++)
        folded[i] = higher(higher(chunk[i], chunk[i + 16]), higher(chunk[i + 32], chunk[i + 48]));
#pragma GCC unroll 1
    for (size_t i = 0; i < RUN / 16; i++)
        folded[i] = higher(higher(folded[i], folded[i + 4]), higher(folded[i + 8], folded[i + 12]));
    return higher(higher(folded[0], folded[1]), higher(folded[2], folded[3]));
}

/* For x from -80 to 0. It is off by at most 4e-6 of itself, about as much as by a logit's rounding. */
static inline float exponential(float x)
{
    float doublings = x * (float)M_LOG2E, shifted = doublings + 0x1.8p23f; /* which ends in the whole part */
    float part = doublings - (shifted - 0x1.8p23f);
    float power = (((0.0095828f * part + 0.0559064f) * part + 0.2402410f) * part + 0.6931242f) * part + 1;
    return float_from_bits(float_bits(power) + (float_bits(shifted) << 23));
}

/* Without the temperature, the best token's being 1. */
static inline float weight_of(float logit, float largest)
{
    return logit - largest >= NEGLIGIBLE ? exponential(logit - largest) : 0;
}

/* Adds the weights of a chunk's tokens to `total`, and of those that reach `bar` to `before`. */
static void weigh_run(const float *chunk, float largest, float bar, double *before, double *total)
{
    enum { LANES = 8 };
    float all[LANES] = {0}, some[LANES] = {0}, weights[RUN];
    for (size_t i = 0; i < RUN; i++)
        weights[i] = weight_of(chunk[i], largest);
    for (size_t first = 0; first < RUN; first += LANES)
#pragma GCC unroll 2
        for (size_t i = 0; i < LANES; i++) {
            float weight = weights[first + i];
            all[i] += weight;
            some[i] += chunk[first + i] >= bar ? weight : 0;
        }
    *total += ((all[0] + all[4]) + (all[1] + all[5])) + ((all[2] + all[6]) + (all[3] + all[7]));
    *before += ((some[0] + some[4]) + (some[1] + some[5])) + ((some[2] + some[6]) + (some[3] + some[7]));
}

static uint32_t count_reaching(const float *logits, size_t count, float bar)
{
    uint32_t reaching = 0;
    for (size_t i = 0; i < count; i++)
        reaching += logits[i] >= bar;
    return reaching;
}

/* A logit that all of the top k reach, since k peaks do; or else `low`. */
static float bar_of_top_k(const struct choosing *self, float low)
{
    float high = self->largest;
    for (size_t i = 0; i < BISECTIONS; i++) {
        float middle = low / 2 + high / 2;
        bool enough =
            count_reaching(self->sampler->peaks, self->chunks, middle) >= self->sampler->sampling.top_k;
        *(enough ? &low : &high) = middle;
    }
    return low;
}

static bool within_top_k(const struct choosing *self, struct sort_position place)
{
    size_t top_k = self->sampler->sampling.top_k, before = ties_in_own_run(self, place);
    for (size_t chunk = 0; chunk < self->chunks && before < top_k; chunk++)
        if (self->sampler->peaks[chunk] >= place.logit)
            before += count_reaching(run_of(self, chunk), RUN, bar_in(chunk, place));
    return before < top_k;
}

/* Runs with no token before the place are weighed only while they might change the answer. */
static bool within_top_p(const struct choosing *self, struct sort_position place)
{
    const float *peaks = self->sampler->peaks;
    double own = weight_of(place.logit, self->largest), top_p = self->sampler->sampling.top_p;
    double before = own * (double)ties_in_own_run(self, place), total = 0;
    for (size_t chunk = 0; chunk < self->chunks; chunk++)
        if (peaks[chunk] >= place.logit)
            weigh_run(run_of(self, chunk), self->largest, bar_in(chunk, place), &before, &total);
    if (before < top_p * total)
        return true;
    double most_left = 0;
    for (size_t chunk = 0; chunk < self->chunks; chunk++)
        most_left += peaks[chunk] < place.logit ? RUN * weight_of(peaks[chunk], self->largest) : 0;
    for (size_t chunk = 0;
         chunk < self->chunks && before >= top_p * total && before < top_p * (total + most_left); chunk++)
        if (peaks[chunk] < place.logit) {
            weigh_run(run_of(self, chunk), self->largest, place.above, &before, &total);
            most_left -= RUN * weight_of(peaks[chunk], self->largest);
        }
    return before < top_p * total;
}

static double roll(struct choosing *self)
{
    return random_unit(self->seed, self->draws++);
}

/* Picks a chunk by the weight of its peak and any token in it, which stands by its weight over the peak's. So
 * the tokens come with their probabilities, though only the peaks and about RUN others were weighed. */
static struct sort_position draw_before(struct choosing *self, struct sort_position end)
{
    const float *peaks = self->sampler->peaks, temperature = self->sampler->sampling.temperature;
    double *cumulative = self->sampler->cumulative, total = 0;
    for (size_t chunk = 0; chunk < self->chunks; chunk++) {
        if (peaks[chunk] >= (chunk == end.token / RUN ? end.logit : bar_in(chunk, end)))
            total += weight_of((peaks[chunk] - self->largest) / temperature, 0);
        cumulative[chunk] = total;
    }
    for (;;) {
        double point = roll(self) * total;
        size_t chunk = 0;
        for (size_t count = self->chunks; count > 1; count -= count / 2)
            chunk += cumulative[chunk + count / 2 - 1] <= point ? count / 2 : 0;
        size_t offset = (size_t)(roll(self) * RUN), token = chunk * RUN + offset;
        float logit = run_of(self, chunk)[offset];
        if (logit >= (token < end.token ? end.logit : end.above) &&
            roll(self) < weight_of((logit - peaks[chunk]) / temperature, 0))
            return place_at(logit, token);
    }
}

static void survey(struct choosing *self, const struct sampler *sampler, const float *logits, float largest,
                   uint64_t seed)
{
    *self = (struct choosing){sampler,
                              logits,
                              divide_up(sampler->vocabulary, RUN),
                              sampler->vocabulary / RUN,
                              .largest = largest,
                              .seed = seed};
    for (size_t i = 0, token = self->whole_runs * RUN; i < RUN; i++, token++)
        self->last[i] = token < sampler->vocabulary ? logits[token] : -INFINITY;
    for (size_t chunk = 0; chunk < self->chunks; chunk++)
        sampler->peaks[chunk] = peak_of(run_of(self, chunk));
}

static bool has_nucleus(const struct sampling *sampling)
{
    return sampling->top_p > 0 && sampling->top_p < 1;
}

/* Nothing is sorted. A token is drawn, and if top-k or top-p rule it out, another from those before it. That
 * keeps the probabilities among the tokens that are allowed, and about halves the weight that is left each
 * time. */
static int32_t draw(const struct sampler *sampler, const float *logits, float largest, uint64_t seed)
{
    const struct sampling *sampling = &sampler->sampling;
    struct choosing self;
    survey(&self, sampler, logits, largest, seed);
    float least = largest + fmaxf(NEGLIGIBLE * sampling->temperature, logf(sampling->min_p));
    struct sort_position place = place_at(sampling->top_k ? bar_of_top_k(&self, least) : least, SIZE_MAX);
    do
        place = draw_before(&self, place);
    while ((sampling->top_k && !within_top_k(&self, place)) ||
           (has_nucleus(sampling) && !within_top_p(&self, place)));
    return (int32_t)place.token;
}

/* The least logit that top-p and min-p allow. */
static float bar_of_nucleus(const struct choosing *self)
{
    const struct sampling *sampling = &self->sampler->sampling;
    float low = self->largest + NEGLIGIBLE, high = has_nucleus(sampling) ? self->largest : -INFINITY;
    for (size_t i = 0; i < 2 * BISECTIONS && low < high; i++) {
        float middle = low / 2 + high / 2;
        *(within_top_p(self, place_at(middle, 0)) ? &high : &low) = middle;
    }
    return fmaxf(high, self->largest + logf(sampling->min_p));
}

static int32_t draw_without_top_choices(const struct sampler *sampler, const float *logits, float largest,
                                        uint64_t seed)
{
    struct choosing self;
    survey(&self, sampler, logits, largest, seed);
    const struct sampling *sampling = &sampler->sampling;
    float bar = bar_of_nucleus(&self), ceiling = INFINITY, *trimmed = sampler->trimmed;
    double kept = 0, total = 0;
    for (size_t chunk = 0; chunk < self.chunks; chunk++)
        weigh_run(run_of(&self, chunk), largest, bar, &kept, &total);
    float threshold = largest + logf(sampling->xtc_threshold * (float)kept);
    for (size_t i = 0; i < sampler->vocabulary; i++)
        if (logits[i] >= bar && logits[i] > threshold)
            ceiling = fminf(ceiling, logits[i]);
    for (size_t i = 0; i < sampler->vocabulary; i++)
        trimmed[i] = logits[i] >= bar && logits[i] <= ceiling ? logits[i] : -INFINITY;
    for (size_t i = 0; i < sampling->spared.count; i++) {
        size_t token = sampling->spared.ids[i];
        if (token < sampler->vocabulary && logits[token] >= bar)
            trimmed[token] = logits[token];
    }
    struct sampler rest = *sampler;
    rest.sampling.top_p = rest.sampling.min_p = 0;
    return draw(&rest, trimmed, trimmed[likeliest(trimmed, sampler->vocabulary)], seed);
}

bool sampler_choose(struct sampler *sampler, float *logits, const int32_t *history, size_t count,
                    int32_t *token)
{
    const struct sampling *sampling = &sampler->sampling;
    for (size_t i = 0; i < sampling->bias_count; i++)
        logits[sampling->biases[i].token] += sampling->biases[i].value;
    for (enum penalty penalty = 0; penalty < PENALTIES; penalty++) {
        size_t recent = smaller(count, sampling->penalty_tokens[penalty]);
        penalise(sampler, penalty, logits, history + count - recent, recent);
    }
    size_t best = likeliest(logits, sampler->vocabulary);
    if (!isfinite(logits[best]))
        return failure("the logits after token %zu hold NaN or Inf; the weights may be damaged", count);
    uint64_t seed = random_bits(sampling->seed, count);
    bool excludes = random_unit(~seed, 0) < sampling->xtc_probability;
    *token = sampling->temperature == 0
                 ? (int32_t)best
                 : (excludes ? draw_without_top_choices : draw)(sampler, logits, logits[best], seed);
    return true;
}

size_t score_tokens(const float *logits, size_t count, int32_t token, size_t most, struct score *scores)
{
    float largest = logits[likeliest(logits, count)], bar = -INFINITY;
    double total = 0;
    size_t found = 0;
    for (size_t first = 0; first + RUN <= count; first += RUN)
        weigh_run(logits + first, largest, INFINITY, &(double){0}, &total);
    for (size_t i = count - count % RUN; i < count; i++)
        total += weight_of(logits[i], largest);
    for (size_t i = 0; most && i < count; i++) {
        if (!(logits[i] > bar))
            continue;
        size_t place = found < most ? ++found : most;
        for (; place > 1 && scores[place - 1].value < logits[i]; place--)
            scores[place] = scores[place - 1];
        scores[place] = (struct score){(int32_t)i, logits[i]};
        bar = found == most ? scores[most].value : bar;
    }
    scores[0] = (struct score){token, logits[token]};
    for (size_t i = 0; i <= found; i++)
        scores[i].value = (float)(scores[i].value - largest - log(total));
    return 1 + found;
}

static void mask_logits(const struct sample_request *request, float *restrict logits)
{
    const uint8_t *restrict allowed = request->allowed;
    size_t vocabulary = request->vocabulary;
    for (size_t i = 0; request->mode == SAMPLE_FORCE && i < vocabulary; i++)
        logits[i] = i == (size_t)request->token ? 0 : -INFINITY;
    for (size_t i = 0; allowed && i < vocabulary; i++) {
        float logit = logits[i];
        logits[i] = allowed[i] ? logit : -INFINITY;
    }
}

bool sampler_serve(struct sampler *sampler, const struct sample_request *request, const float *logits,
                   size_t width, struct sample *sample)
{
    size_t vocabulary = request->vocabulary;
    if (sampler->vocabulary != vocabulary) {
        sampler_free(sampler);
        if (!sampler_create(sampler, &(struct sampling){0}, vocabulary)) {
            sampler_free(sampler);
            return false;
        }
    }
    *sample = (struct sample){.status = SAMPLE_NONFINITE};
    width = smaller(width, vocabulary);
    if (!all_finite(logits, width))
        return true;
    memcpy(sampler->logits, logits, width * sizeof *logits);
    for (size_t i = width; i < vocabulary; i++)
        sampler->logits[i] = -INFINITY;
    if (request->mode == SAMPLE_SCORE) {
        sample->token = request->token;
    } else {
        sampler->sampling = *request->sampling;
        mask_logits(request, sampler->logits);
        sample->status = SAMPLE_NO_TOKEN;
        if (!sampler_choose(sampler, sampler->logits, request->history, request->history_count,
                            &sample->token))
            return true;
    }
    sample->status = SAMPLE_OK;
    if (request->scored)
        sample->score_count =
            score_tokens(sampler->logits, vocabulary, sample->token, request->alternatives, sample->scores);
    return true;
}
