#include "engine/speculative/speculation.h"

#include "engine/sequences.h"
#include "engine/speculative/proposer.h"
#include "worker/speculator.h"

enum {
    COPYING_LENGTH = 4, /* a hit after such a match makes its distance the habit */
    NEARBY = 8,         /* a match so close to the habit counts for */
    NEARBY_LENGTH = 2,  /* so many more tokens */
};

static const double PROMISING_CHANCE = 0.35;

static const struct worker *stage_of(const struct scheduler *scheduler)
{
    return &scheduler->leader->stage;
}

static bool is_forced(const struct scheduler *scheduler)
{
    return stage_of(scheduler)->settings->speculation.always;
}

/* The guesses that the next run takes for granted: those in flight, and its own first token if that is one.
 */
static size_t presumed(const struct sequence *sequence)
{
    return sequence->sent + 1 - sequence->tokens.count;
}

/* How many guesses a sequence may have in all, once the next of its runs is sent among so many. Half of a
 * step's rows are left to prompts. A reply's last token is never computed. */
static size_t guess_limit(const struct scheduler *scheduler, const struct sequence *sequence, size_t among)
{
    const struct allowance *allowance = &sequence->guesses.allowance;
    size_t longest = smaller(allowance->longest, scheduler->leader->budget.context);
    size_t most = smaller(allowance->most, guesser_most(stage_of(scheduler)));
    size_t rows = stage_of(scheduler)->capacity.rows / 2 / among;
    if (!sequence->guesses.ripe || most == 0 || rows == 0 || longest <= sequence->tokens.count)
        return 0;
    return smaller(smaller(presumed(sequence) + smaller(most, rows - 1), unsettled_limit(scheduler)),
                   longest - sequence->tokens.count - 1);
}

bool speculation_may_lead(struct scheduler *scheduler, struct sequence *sequence)
{
    return sequence->flights && !waiting_in(sequence) &&
           presumed(sequence) <= guess_limit(scheduler, sequence, 1) &&
           sequence_lay_trail(scheduler, sequence, sequence->sent) == sequence->sent;
}

/* Those that are neither sent nor built upon cost nothing to look up again, and the guesser may do better. */
static void drop_spare_lookups(struct sequence *sequence)
{
    struct draft_tokens *guesses = &sequence->guesses;
    while (guessed_end(sequence) > sequence->sent && guesses->count &&
           guesses->items[guesses->count - 1].match.distance)
        guesses->count--;
}

static struct draft_token look_up_next(const struct sequence *sequence)
{
    const struct draft_tokens *guesses = &sequence->guesses;
    size_t end = guessed_end(sequence), habit = guesses->habit;
    struct ngram_match match = guesses->count ? guesses->items[guesses->count - 1].match : (struct ngram_match){0};
    if (match.distance)
        match.length++;
    else
        match = lookup_match(sequence->tokens.ids, end, habit);
    bool nearby =
        habit && match.length && match.distance + NEARBY >= habit && match.distance <= habit + NEARBY;
    return (struct draft_token){sequence->tokens.ids[end - match.distance],
                          grade_of_match(match.length + (nearby ? NEARBY_LENGTH : 0)), match};
}

/* Adds guesses up to a limit, for as long as they have at least this chance. */
static bool look_up(const struct scheduler *scheduler, struct sequence *sequence, size_t limit, double least)
{
    while (guesser_looks_up(stage_of(scheduler)) && sequence->guesses.count < limit) {
        struct draft_token guess = look_up_next(sequence);
        if (scheduler->odds.hits[guess.grade].value < least)
            break;
        if (!sequence_add_guess(sequence, guess))
            return false;
    }
    return true;
}

/* Queueing ahead saves a small part of a step, and an accepted draft token a whole one. */
bool speculation_is_promising(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct worker *stage = stage_of(scheduler);
    if (!guesser_looks_up(stage) || sequence->guesses.allowance.most == 0)
        return false;
    struct ngram_match match = lookup_match(sequence->tokens.ids, sequence->tokens.count, sequence->guesses.habit);
    return is_forced(scheduler) ||
           scheduler->odds.hits[grade_of_match(match.length)].value >= PROMISING_CHANCE;
}

struct outlay {
    size_t guesses; /* that the sequence should have in all, once its run is sent */
    bool followed;  /* whether another run is likely to follow before this one is back */
};

/* Weighs the guesses that were made, and if it `drafts`, those that the guesser could add. */
static struct outlay weigh(const struct scheduler *scheduler, const struct decode_batch *batch,
                           const struct sequence *sequence, bool drafts)
{
    const struct odds *odds = &scheduler->odds;
    const struct draft_tokens *guesses = &sequence->guesses;
    size_t first = presumed(sequence), made = guesses->count;
    size_t limit = smaller(guess_limit(scheduler, sequence, batch->count), drafts ? SIZE_MAX : made);
    if (limit < first || is_forced(scheduler))
        return (struct outlay){limit, limit > 0 && batch->stages > 1};

    double chances[MOST_UNSETTLED + 1], chance = 1;
    for (size_t i = 0; i <= limit; i++)
        chances[i] = i < made                 ? odds->hits[guesses->items[i].grade].value
                     : has_guesser(scheduler) ? odds->guesser.value
                     : i                      ? chances[i - 1]
                                              : 0;
    for (size_t i = 0; i < first; i++)
        chance *= chances[i];
    if (first && !odds_favour_ahead(odds, chance, first - smaller(first, made), batch->stages))
        return (struct outlay){0};
    size_t count = first + odds_choose(odds, &(struct draft_candidate){chances + first, made - smaller(made, first),
                                                                limit - first, batch->count, batch->stages});
    chance = 1;
    for (size_t i = first; i <= count; i++)
        chance *= chances[i];
    return (struct outlay){count, odds_favour_ahead(odds, chance, 0, batch->stages)};
}

/* In each round the guesser adds one guess to every sequence that wants one and cannot look up a better. */
static bool draft(struct scheduler *scheduler, const struct decode_batch *batch)
{
    struct sequence *wanting[MOST_SEQUENCES];
    for (size_t count = 1; count > 0;) {
        count = 0;
        for (size_t i = 0; i < batch->count; i++) {
            struct sequence *sequence = batch->sequences[i];
            if (!look_up(scheduler, sequence, guess_limit(scheduler, sequence, batch->count),
                         scheduler->odds.guesser.value))
                return false;
            if (weigh(scheduler, batch, sequence, true).guesses > sequence->guesses.count &&
                drafter_ready(scheduler, sequence))
                wanting[count++] = sequence;
        }
        if (!drafter_guess(scheduler, wanting, count))
            return false;
    }
    return true;
}

bool speculation_plan(struct scheduler *scheduler, struct decode_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        drop_spare_lookups(batch->sequences[i]);
    if (has_guesser(scheduler) && !draft(scheduler, batch))
        return false;
    for (size_t i = 0; i < batch->count; i++) {
        struct sequence *sequence = batch->sequences[i];
        if (!look_up(scheduler, sequence, guess_limit(scheduler, sequence, batch->count), 0))
            return false;
        struct outlay outlay = weigh(scheduler, batch, sequence, false);
        size_t end = sequence->tokens.count + outlay.guesses;
        batch->ends[i] = smaller(end, sequence_lay_trail(scheduler, sequence, end - !outlay.followed) + 1);
    }
    return true;
}

void speculation_settle(struct scheduler *scheduler, struct sequence *sequence, size_t known)
{
    struct draft_tokens *guesses = &sequence->guesses;
    const struct draft_token *guess = guesses->items;
    bool tried = guesses->count > 0 && sequence->tokens.count > known;
    bool hit = tried && sequence->tokens.ids[known] == guess->token;
    guesses->ripe = true;
    if (guesses->count == 0 &&
        sequence->tokens.count > known) /* a step that was queued ahead has this token */
        return;
    if (tried)
        odds_note_guess(&scheduler->odds, guess->grade, hit);
    if (!hit) {
        sequence_retract(scheduler, sequence, known);
        return;
    }
    guesses->tally.accepted += sequence->sent > known;
    if (guess->match.length >= COPYING_LENGTH)
        guesses->habit = guess->match.distance;
    memmove(guesses->items, guesses->items + 1, --guesses->count * sizeof *guesses->items);
}
