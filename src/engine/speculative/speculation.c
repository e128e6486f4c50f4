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
    return &scheduler->leader->worker;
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
static size_t max_draft_tokens(const struct scheduler *scheduler, const struct sequence *sequence,
                               size_t among)
{
    const struct draft_limit *draft_limit = &sequence->guesses.draft_limit;
    size_t longest = smaller(draft_limit->longest, scheduler->leader->budget.context);
    size_t most = smaller(draft_limit->most, speculator_most(stage_of(scheduler)));
    size_t rows = stage_of(scheduler)->capacity.rows / 2 / among;
    if (!sequence->guesses.verified || most == 0 || rows == 0 || longest <= sequence->tokens.count)
        return 0;
    return smaller(smaller(presumed(sequence) + smaller(most, rows - 1), unsettled_limit(scheduler)),
                   longest - sequence->tokens.count - 1);
}

bool speculation_may_lead(struct scheduler *scheduler, struct sequence *sequence)
{
    return sequence->inflight_batches && !waiting_in(sequence) &&
           presumed(sequence) <= max_draft_tokens(scheduler, sequence, 1) &&
           sequence_checkpoint_states(scheduler, sequence, sequence->sent) == sequence->sent;
}

/* Those that are neither sent nor built upon cost nothing to look up again, and the speculator may do better.
 */
static void drop_spare_lookups(struct sequence *sequence)
{
    struct draft_tokens *guesses = &sequence->guesses;
    while (drafted_end(sequence) > sequence->sent && guesses->count &&
           guesses->items[guesses->count - 1].match.distance)
        guesses->count--;
}

static struct draft_token look_up_next(const struct sequence *sequence)
{
    const struct draft_tokens *guesses = &sequence->guesses;
    size_t end = drafted_end(sequence), habit = guesses->habit;
    struct ngram_match match =
        guesses->count ? guesses->items[guesses->count - 1].match : (struct ngram_match){0};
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
    while (speculator_uses_ngrams(stage_of(scheduler)) && sequence->guesses.count < limit) {
        struct draft_token draft = look_up_next(sequence);
        if (scheduler->draft_policy.hits[draft.grade].value < least)
            break;
        if (!sequence_add_draft(sequence, draft))
            return false;
    }
    return true;
}

/* Queueing ahead saves a small part of a step, and an accepted draft token a whole one. */
bool speculation_is_promising(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct worker *worker = stage_of(scheduler);
    if (!speculator_uses_ngrams(worker) || sequence->guesses.draft_limit.most == 0)
        return false;
    struct ngram_match match =
        lookup_match(sequence->tokens.ids, sequence->tokens.count, sequence->guesses.habit);
    return is_forced(scheduler) ||
           scheduler->draft_policy.hits[grade_of_match(match.length)].value >= PROMISING_CHANCE;
}

struct outlay {
    size_t guesses; /* that the sequence should have in all, once its chunk is sent */
    bool followed;  /* whether another run is likely to follow before this one is back */
};

/* Weighs the guesses that were made, and if it `drafts`, those that the speculator could add. */
static struct outlay weigh(const struct scheduler *scheduler, const struct decode_batch *batch,
                           const struct sequence *sequence, bool drafts)
{
    const struct draft_policy *draft_policy = &scheduler->draft_policy;
    const struct draft_tokens *guesses = &sequence->guesses;
    size_t first = presumed(sequence), made = guesses->count;
    size_t limit = smaller(max_draft_tokens(scheduler, sequence, batch->count), drafts ? SIZE_MAX : made);
    if (limit < first || is_forced(scheduler))
        return (struct outlay){limit, limit > 0 && batch->stages > 1};

    double chances[MOST_UNSETTLED + 1], chance = 1;
    for (size_t i = 0; i <= limit; i++)
        chances[i] = i < made                    ? draft_policy->hits[guesses->items[i].grade].value
                     : has_speculator(scheduler) ? draft_policy->speculator.value
                     : i                         ? chances[i - 1]
                                                 : 0;
    for (size_t i = 0; i < first; i++)
        chance *= chances[i];
    if (first &&
        !draft_policy_favour_ahead(draft_policy, chance, first - smaller(first, made), batch->stages))
        return (struct outlay){0};
    size_t count =
        first + draft_policy_choose(draft_policy,
                                    &(struct draft_candidate){chances + first, made - smaller(made, first),
                                                              limit - first, batch->count, batch->stages});
    chance = 1;
    for (size_t i = first; i <= count; i++)
        chance *= chances[i];
    return (struct outlay){count, draft_policy_favour_ahead(draft_policy, chance, 0, batch->stages)};
}

/* In each round the speculator adds one draft token to every sequence that wants one and cannot look up a
 * better. */
static bool draft_model(struct scheduler *scheduler, const struct decode_batch *batch)
{
    struct sequence *wanting[MOST_SEQUENCES];
    for (size_t count = 1; count > 0;) {
        count = 0;
        for (size_t i = 0; i < batch->count; i++) {
            struct sequence *sequence = batch->sequences[i];
            if (!look_up(scheduler, sequence, max_draft_tokens(scheduler, sequence, batch->count),
                         scheduler->draft_policy.speculator.value))
                return false;
            if (weigh(scheduler, batch, sequence, true).guesses > sequence->guesses.count &&
                proposer_ready(scheduler, sequence))
                wanting[count++] = sequence;
        }
        if (!proposer_propose(scheduler, wanting, count))
            return false;
    }
    return true;
}

bool speculation_plan(struct scheduler *scheduler, struct decode_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        drop_spare_lookups(batch->sequences[i]);
    if (has_speculator(scheduler) && !draft_model(scheduler, batch))
        return false;
    for (size_t i = 0; i < batch->count; i++) {
        struct sequence *sequence = batch->sequences[i];
        if (!look_up(scheduler, sequence, max_draft_tokens(scheduler, sequence, batch->count), 0))
            return false;
        struct outlay outlay = weigh(scheduler, batch, sequence, false);
        size_t end = sequence->tokens.count + outlay.guesses;
        batch->ends[i] =
            smaller(end, sequence_checkpoint_states(scheduler, sequence, end - !outlay.followed) + 1);
    }
    return true;
}

void speculation_verify(struct scheduler *scheduler, struct sequence *sequence, size_t known)
{
    struct draft_tokens *guesses = &sequence->guesses;
    const struct draft_token *draft = guesses->items;
    bool tried = guesses->count > 0 && sequence->tokens.count > known;
    bool hit = tried && sequence->tokens.ids[known] == draft->token;
    guesses->verified = true;
    if (guesses->count == 0 &&
        sequence->tokens.count > known) /* a step that was queued ahead has this token */
        return;
    if (tried)
        draft_policy_note_token(&scheduler->draft_policy, draft->grade, hit);
    if (!hit) {
        sequence_retract(scheduler, sequence, known);
        return;
    }
    guesses->tally.accepted += sequence->sent > known;
    if (draft->match.length >= COPYING_LENGTH)
        guesses->habit = draft->match.distance;
    memmove(guesses->items, guesses->items + 1, --guesses->count * sizeof *guesses->items);
}
