/* Samples one row of logits in each block, with the same probabilities as the host's sampler but other random
 * numbers.
 *
 * Nothing is sorted. A token is drawn by Gumbel's method, and if top-k or top-p rule it out, another from
 * those before it. Tokens are in order of falling logit, and then of rising number. */

#define NEGLIGIBLE                                                                                           \
    (-30.0f) /* a million tokens this far below the best have less than 1e-7 of its probability */
#define BISECTIONS 32

struct sort_cursor {
    float logit;
    uint token;
};

struct row_sampler {
    DEVICE float *logits;
    DEVICE const uint *spared;
    THREADGROUP float *scratch;
    uint width, spared_count, thread_index, thread_count;
    float floor, ceiling; /* XTC leaves the logits between these, and the spared tokens above */
};

#define FOR_EACH_TOKEN(s) for (uint token = (s).thread_index; token < (s).width; token += (s).thread_count)

INLINE float reduce(struct row_sampler s, float x, bool largest)
{
    return block_reduce(x, largest, s.scratch, s.thread_index, s.thread_count);
}

INLINE bool is_before(float logit, uint token, struct sort_cursor place)
{
    return logit > place.logit || (logit == place.logit && token < place.token);
}

/* The first of all threads' places. Vocabularies are below 2^24, so a float holds a token. */
INLINE struct sort_cursor first_place(struct row_sampler s, struct sort_cursor own)
{
    struct sort_cursor first;
    first.logit = reduce(s, own.logit, true);
    first.token = (uint)-reduce(s, own.logit == first.logit ? -(float)own.token : -LARGEST_FLOAT, true);
    return first;
}

INLINE float logit_of(struct row_sampler s, uint token)
{
    float logit = s.logits[token];
    bool kept = logit <= s.ceiling;
    for (uint i = 0; !kept && i < s.spared_count; i++)
        kept = s.spared[i] == token;
    return kept && logit >= s.floor ? logit : MINUS_INFINITY;
}

INLINE struct sort_cursor first_after(struct row_sampler s, struct sort_cursor previous)
{
    struct sort_cursor best = {MINUS_INFINITY, 0};
    FOR_EACH_TOKEN (s) {
        struct sort_cursor place = {logit_of(s, token), token};
        if (place.logit > best.logit && is_before(previous.logit, previous.token, place))
            best = place;
    }
    return first_place(s, best);
}

/* Without the temperature, the best token's being 1. */
INLINE float weight_before(struct row_sampler s, struct sort_cursor place, float largest)
{
    float weight = 0.0f;
    FOR_EACH_TOKEN (s) {
        float logit = logit_of(s, token);
        if (logit - largest >= NEGLIGIBLE && is_before(logit, token, place))
            weight += expf(logit - largest);
    }
    return reduce(s, weight, false);
}

INLINE uint count_before(struct row_sampler s, struct sort_cursor place)
{
    uint count = 0;
    FOR_EACH_TOKEN (s)
        count += is_before(logit_of(s, token), token, place);
    return (uint)reduce(s, (float)count, false);
}

INLINE uint mix_bits(uint x)
{
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

/* Small uniform numbers keep their precision, and give the large values with which rare tokens win. */
INLINE float gumbel(uint first_seed, uint second_seed, uint token)
{
    float uniform = ((float)mix_bits(mix_bits(token ^ first_seed) + second_seed) + 0.5f) * 2.3283064e-10f;
    return -logf(-log1pf(-(uniform < 0.99999994f ? uniform : 0.99999994f)));
}

INLINE uint draw(struct row_sampler s, DEVICE const struct sample_parameters *p, float largest, float top_p,
                 float log_min_p)
{
    struct sort_cursor end = {largest + maximum(NEGLIGIBLE * p->temperature, log_min_p), ~0u},
                       last = {MINUS_INFINITY, 0};
    bool has_nucleus = top_p > 0.0f && top_p < 1.0f;
    float nucleus = has_nucleus ? top_p * weight_before(s, last, largest) : 0.0f,
          temperature = p->temperature;
    for (uint first_seed = p->seed[0], second_seed = p->seed[1];; second_seed += 0x9e3779b9) {
        struct sort_cursor best = {MINUS_INFINITY, 0};
        FOR_EACH_TOKEN (s) {
            float logit = logit_of(s, token);
            if (!is_before(logit, token, end))
                continue;
            struct sort_cursor place = {
                (logit - largest) / temperature + gumbel(first_seed, second_seed, token), token};
            if (place.logit > best.logit)
                best = place;
        }
        end.token = first_place(s, best).token;
        end.logit = s.logits[end.token];
        if ((!p->top_k || count_before(s, end) < p->top_k) &&
            (!has_nucleus || weight_before(s, end, largest) < nucleus))
            return end.token;
    }
}

/* XTC keeps what top-p and min-p allow, less all tokens above a probability but the least likely of them. */
INLINE struct row_sampler exclude_top_choices(struct row_sampler s, DEVICE const struct sample_parameters *p,
                                              float largest)
{
    struct sort_cursor last = {MINUS_INFINITY, 0};
    bool has_nucleus = p->top_p > 0.0f && p->top_p < 1.0f;
    float low = largest + NEGLIGIBLE, high = has_nucleus ? largest : MINUS_INFINITY;
    float nucleus = p->top_p * weight_before(s, last, largest);
    for (uint i = 0; i < BISECTIONS && low < high; i++) {
        struct sort_cursor middle = {low / 2.0f + high / 2.0f, 0};
        if (weight_before(s, middle, largest) < nucleus)
            high = middle.logit;
        else
            low = middle.logit;
    }
    s.floor = maximum(high, largest + p->log_min_p);
    float threshold = largest + logf(p->xtc_threshold * weight_before(s, last, largest)),
          negated = MINUS_INFINITY;
    FOR_EACH_TOKEN (s)
        if (logit_of(s, token) > threshold)
            negated = maximum(negated, -s.logits[token]);
    s.ceiling = -reduce(s, negated, true);
    return s;
}

/* Returns whether the model's own logits were all finite. */
INLINE bool mask_logits(struct row_sampler s, DEVICE const struct sample_parameters *p,
                        DEVICE const uint *words)
{
    bool finite = true, forces = p->forces;
    uint mask = p->mask, forced = p->token;
    FOR_EACH_TOKEN (s) {
        finite = finite && is_finite(s.logits[token]);
        if (forces)
            s.logits[token] = token == forced ? 0.0f : MINUS_INFINITY;
        if (mask && !(words[mask + token / 32] >> token % 32 & 1))
            s.logits[token] = MINUS_INFINITY;
    }
    return reduce(s, finite ? 0.0f : 1.0f, true) == 0.0f;
}

INLINE void edit_logits(struct row_sampler s, DEVICE const struct logit_edit *edits, uint count)
{
    for (uint i = s.thread_index; i < count; i += s.thread_count) {
        float logit = s.logits[edits[i].token] + edits[i].bias;
        logit = logit < 0.0f ? logit * edits[i].repetition : logit / edits[i].repetition;
        s.logits[edits[i].token] = logit - edits[i].presence - edits[i].frequency;
    }
    barrier();
}

INLINE uint score_tokens(struct row_sampler s, uint alternatives, struct sort_cursor best, uint sample,
                         COHERENT DEVICE struct sample_result *result)
{
    struct sort_cursor last = {MINUS_INFINITY, 0}, place = best;
    float log_total = logf(weight_before(s, last, best.logit));
    if (s.thread_index == 0)
        result->logprobs[0] = s.logits[sample] - best.logit - log_total;
    uint count = 1;
    for (; count <= alternatives && place.logit > MINUS_INFINITY; count++) {
        if (s.thread_index == 0) {
            result->tokens[count] = place.token;
            result->logprobs[count] = place.logit - best.logit - log_total;
        }
        place = first_after(s, place);
    }
    return count;
}

KERNEL(sample, SAMPLE_THREADS)
{
    BEGIN_KERNEL;
    BUFFER(DEVICE float, logits, 0);
    BUFFER(COHERENT DEVICE struct sample_result, results, 1);
    BUFFER(DEVICE uint, sampled, 2);
    BUFFER(DEVICE const uint, words, 3);
    ARGUMENTS(uint, pitch);
    SHARED(float, scratch, SAMPLE_THREADS / WARP_LANES);
    DEVICE const struct sample_parameters *p = (DEVICE const struct sample_parameters *)words + block_x;
    COHERENT DEVICE struct sample_result *result = results + block_x;
    struct row_sampler s = {logits + (ulong)p->row * pitch,
                            words + p->spared,
                            scratch,
                            p->width,
                            p->spared_count,
                            thread_index,
                            thread_count,
                            MINUS_INFINITY,
                            -MINUS_INFINITY};
    bool finite = mask_logits(s, p, words);
    edit_logits(s, (DEVICE const struct logit_edit *)(words + p->edits), p->edit_count);
    struct sort_cursor start = {-MINUS_INFINITY, 0}, best = first_after(s, start);
    bool possible = finite && is_finite(best.logit);

    uint sample = !possible ? 0 : p->draws ? best.token : p->token;
    if (possible && p->draws && p->temperature > 0.0f) {
        struct row_sampler rest = s;
        if (p->excludes)
            rest = exclude_top_choices(s, p, best.logit);
        sample = p->excludes ? draw(rest, p, first_after(rest, start).logit, 0.0f, MINUS_INFINITY)
                             : draw(s, p, best.logit, p->top_p, p->log_min_p);
    }
    uint score_count = possible && p->scored ? score_tokens(s, p->alternatives, best, sample, result) : 0;
    if (thread_index == 0) {
        result->nonfinite = !finite;
        result->no_token = !possible;
        result->score_count = score_count;
        result->tokens[0] = sample;
        sampled[p->row] = sample;
        publish_stores();
    }
}
