#include "engine/speculative/draft_policy.h"

#include <math.h>

#include "base/memory.h"

static const size_t LEAST_LENGTHS[MATCH_GRADES] = {0, 1, 2, 3, 4, 6, 10, 20};
static const double LEAST_PROBABILITIES[MATCH_GRADES] = {0, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95};

/* What is believed before any measuring. It is hopeful, since only what is tried gets measured, and for the
 * same reason beliefs drift back to it by a share for each token or step. */
static const double FIRST_HITS[GRADES] = {0.02, 0.1, 0.25, 0.4,  0.5, 0.7, 0.85, 0.93,
                                          0.2,  0.3, 0.4,  0.55, 0.7, 0.8, 0.9,  0.97};
static const double FIRST_SPECULATOR_HITS = 0.7, FIRST_WEIGHT = 4;
static const double FIRST_RISES[TIME_TERMS] = {0, 0.1, 0.15, 0.25, 0.35, 0.5, 0.6, 0.65, 0.65, 0.65};
static const double DRIFT = 0.001;

static const double MOST_HIT_WEIGHT = 48, MOST_ROUND_WEIGHT = 8;

/* Standard deviations, of logarithms. */
static const double RISE_DOUBT = 0.15, LEVEL_DOUBT = 0.5, LEVEL_WANDER = 0.02, STEP_NOISE = 0.1;
static const double OUTLIER = 2.5; /* in deviations; a stall counts as no more */

/* Steps of one size do not tell what fewer rows would save, so one in so many has half of its draft tokens.
 */
enum { PROBE_PERIOD = 16 };

static const double MARGIN = 1.03; /* by which drafting must beat plain decoding */

/* What a wasted step delays others by, as a share of what it might have saved: ranks may share a memory bus,
 * and rank 0 reads no result while it computes. */
static const double WASTE = 0.4;

size_t grade_of_match(size_t length)
{
    size_t grade = MATCH_GRADES - 1;
    while (length < LEAST_LENGTHS[grade])
        grade--;
    return grade;
}

size_t grade_of_probability(double probability)
{
    size_t grade = 0;
    while (grade + 1 < MATCH_GRADES && probability >= LEAST_PROBABILITIES[grade + 1])
        grade++;
    return MATCH_GRADES + grade;
}

void draft_policy_start(struct draft_policy *draft_policy)
{
    *draft_policy = (struct draft_policy){.speculator = {FIRST_SPECULATOR_HITS, FIRST_WEIGHT}};
    for (size_t grade = 0; grade < GRADES; grade++)
        draft_policy->hits[grade] = (struct trend){FIRST_HITS[grade], FIRST_WEIGHT};
    for (size_t i = 0; i < TIME_TERMS; i++) {
        draft_policy->terms[i] = FIRST_RISES[i];
        draft_policy->covariance[i][i] = pow(i ? RISE_DOUBT : LEVEL_DOUBT, 2);
    }
}

static void trend_add(struct trend *trend, double value, double most_weight)
{
    trend->weight = fmin(trend->weight + 1, most_weight);
    trend->value += (value - trend->value) / trend->weight;
}

void draft_policy_note_token(struct draft_policy *draft_policy, size_t grade, bool hit)
{
    trend_add(&draft_policy->hits[grade], hit, MOST_HIT_WEIGHT);
    if (grade >= MATCH_GRADES) {
        trend_add(&draft_policy->speculator, hit, MOST_HIT_WEIGHT);
    } else {
        draft_policy->speculator.value += DRIFT / 2 * (1 - draft_policy->speculator.value);
        draft_policy->round.value *= 1 - DRIFT / 2;
    }
}

/* The first rounds touch the speculator's memory, so a faster one is believed at once. */
void draft_policy_note_round(struct draft_policy *draft_policy, double seconds)
{
    struct trend *round = &draft_policy->round;
    if (round->weight == 0 || seconds < round->value / 2)
        *round = (struct trend){seconds, 1};
    else
        trend_add(round, fmin(seconds, 2 * round->value), MOST_ROUND_WEIGHT);
}

/* How much each term counts in a step of so many rows. */
static void weigh_terms(size_t rows, double weights[TIME_TERMS])
{
    double doublings = log2((double)rows);
    for (size_t i = 0; i < TIME_TERMS; i++)
        weights[i] = fmin(fmax(doublings + 1 - (double)i, 0), 1);
}

static void let_time_pass(struct draft_policy *draft_policy)
{
    for (size_t i = 0; i < TIME_TERMS; i++)
        for (size_t j = 0; j < TIME_TERMS; j++)
            draft_policy->covariance[i][j] *= (i ? 1 - DRIFT : 1) * (j ? 1 - DRIFT : 1);
    draft_policy->covariance[0][0] += LEVEL_WANDER * LEVEL_WANDER;
    for (size_t i = 1; i < TIME_TERMS; i++) {
        draft_policy->terms[i] += DRIFT * (FIRST_RISES[i] - draft_policy->terms[i]);
        draft_policy->covariance[i][i] += DRIFT * (2 - DRIFT) * RISE_DOUBT * RISE_DOUBT;
    }
}

void draft_policy_note_step(struct draft_policy *draft_policy, size_t rows, double seconds)
{
    double weights[TIME_TERMS], gains[TIME_TERMS] = {0};
    double surprise = log(fmax(seconds, 1e-9)), variance = STEP_NOISE * STEP_NOISE;
    weigh_terms(rows, weights);
    let_time_pass(draft_policy);
    for (size_t i = 0; i < TIME_TERMS; i++) {
        for (size_t j = 0; j < TIME_TERMS; j++)
            gains[i] += draft_policy->covariance[i][j] * weights[j];
        surprise -= weights[i] * draft_policy->terms[i];
        variance += weights[i] * gains[i];
    }
    if (draft_policy->steps++ == 0) {
        draft_policy->terms[0] += surprise;
        return;
    }
    surprise = copysign(fmin(fabs(surprise), OUTLIER * sqrt(variance)), surprise);
    for (size_t i = 0; i < TIME_TERMS; i++) {
        draft_policy->terms[i] += gains[i] / variance * surprise;
        for (size_t j = 0; j < TIME_TERMS; j++)
            draft_policy->covariance[i][j] -= gains[i] * gains[j] / variance;
    }
}

/* More rows never take less time, nor more for each. */
static double step_seconds(const struct draft_policy *draft_policy, size_t rows)
{
    double weights[TIME_TERMS], sum = draft_policy->terms[0];
    weigh_terms(rows, weights);
    for (size_t i = 1; i < TIME_TERMS; i++)
        sum += weights[i] * fmin(fmax(draft_policy->terms[i], 0), log(2));
    return exp(sum);
}

/* The share of a step's time that is saved if the next one follows it at once. */
static double overlap(size_t stages)
{
    return 1 - 1 / (double)stages;
}

bool draft_policy_favour_ahead(const struct draft_policy *draft_policy, double chance, size_t rounds,
                               size_t stages)
{
    double saved = step_seconds(draft_policy, 1) * overlap(stages);
    return draft_policy->steps &&
           (chance - WASTE * (1 - chance)) * saved > (double)rounds * draft_policy->round.value;
}

size_t draft_policy_choose(const struct draft_policy *draft_policy, const struct draft_candidate *prospect)
{
    double tokens = 1, chance = 1, best = 0;
    size_t choice = 0;
    for (size_t count = 0; draft_policy->steps && count <= prospect->most; count++) {
        chance *= prospect->chances[count];
        bool followed =
            draft_policy_favour_ahead(draft_policy, chance, count >= prospect->made, prospect->stages);
        double seconds = step_seconds(draft_policy, prospect->sequences * (1 + count)) *
                             (followed ? 1 - chance * overlap(prospect->stages) : 1) +
                         (double)divide_up(count - smaller(count, prospect->made), prospect->per_round) *
                             draft_policy->round.value;
        double speed = tokens / seconds * (count ? 1 : MARGIN);
        if (speed > best) {
            best = speed;
            choice = count;
        }
        tokens += chance;
    }
    return draft_policy->steps % PROBE_PERIOD == PROBE_PERIOD / 2 ? choice / 2 : choice;
}
