/* What draft tokens have gained and cost so far, and from that, how many are worth checking. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A draft token is graded by its evidence: the length of the match that it continues, or else the probability
 * that the speculator gave it. Each grade has a hit rate of its own. */
enum { MATCH_GRADES = 8, GRADES = 2 * MATCH_GRADES };

size_t grade_of_match(size_t length);
size_t grade_of_probability(double probability);

/* A mean that favours recent values. */
struct trend {
    double value, weight;
};

/* The logarithm of a step's seconds is a level, and a rise for each doubling of its rows. */
enum { TIME_TERMS = 10 };

struct draft_policy {
    struct trend hits[GRADES];
    struct trend speculator; /* its hit rate over all grades, for draft tokens that it has yet to make */
    struct trend round;      /* the seconds in which it makes one, or a block */
    size_t steps;            /* that were timed */
    double terms[TIME_TERMS], covariance[TIME_TERMS][TIME_TERMS]; /* of a Kalman filter */
};

void draft_policy_start(struct draft_policy *draft_policy);

/* Once for every token, whether or not its draft token was ever sent. */
void draft_policy_note_token(struct draft_policy *draft_policy, size_t grade, bool hit);
void draft_policy_note_round(struct draft_policy *draft_policy, double seconds);
void draft_policy_note_step(struct draft_policy *draft_policy, size_t rows,
                            double seconds); /* from sending it to its last token */

/* The draft tokens that one sequence could add to a step. */
struct draft_candidate {
    const double *chances; /* [most + 1]: of each, if those before it hit */
    size_t made, most;     /* any beyond `made` cost rounds */
    size_t sequences;      /* in the step, which are taken to speculate as much */
    size_t stages;         /* that it could keep busy with further steps; 1 if none */
    size_t per_round;      /* the draft tokens that a round makes */
};

/* The count that gives the most tokens a second. */
size_t draft_policy_choose(const struct draft_policy *draft_policy, const struct draft_candidate *prospect);

/* Whether to send a step behind one in flight, if it is of use with this chance and takes so many rounds. */
bool draft_policy_favour_ahead(const struct draft_policy *draft_policy, double chance, size_t rounds,
                               size_t stages);
