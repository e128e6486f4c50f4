#include "engine/speculative/speculation.h"

#include "engine/sequences.h"
#include "engine/speculative/proposer.h"

enum {
    COPYING_LENGTH = 4, /* a hit after such a match makes its distance the habit */
    NEARBY = 8,         /* a match so close to the habit counts for */
    NEARBY_LENGTH = 2,  /* so many more tokens */
};

static const double PROMISING_CHANCE = 0.35;

static bool is_forced(const struct scheduler *scheduler)
{
    return scheduler->info->always_speculates;
}

/* The draft tokens that the next chunk takes for granted: those in flight, and its own first token if that is
 * one.
 */
static size_t presumed(const struct sequence *sequence)
{
    return sequence->sent + 1 - sequence->tokens.count;
}

/* How many draft tokens a sequence may have in all, once the next of its chunks is sent among so many. Half
 * of a step's rows are left to prompts. A completion's last token is never computed. */
static size_t max_draft_tokens(const struct scheduler *scheduler, const struct sequence *sequence,
                               size_t among)
{
    const struct draft_limit *draft_limit = &sequence->drafts.draft_limit;
    size_t longest = smaller(draft_limit->longest, scheduler->info->budget.context);
    size_t most = smaller(draft_limit->most, scheduler->info->max_draft_tokens);
    size_t rows = scheduler->info->budget.capacity.rows / 2 / among;
    if (!sequence->drafts.verified || most == 0 || rows == 0 || longest <= sequence->tokens.count)
        return 0;
    return smaller(smaller(presumed(sequence) + smaller(most, rows - 1), unverified_limit(scheduler)),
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
    struct draft_tokens *drafts = &sequence->drafts;
    while (drafted_end(sequence) > sequence->sent && drafts->count &&
           drafts->items[drafts->count - 1].match.distance)
        drafts->count--;
}

static struct draft_token look_up_next(const struct sequence *sequence)
{
    const struct draft_tokens *drafts = &sequence->drafts;
    size_t end = drafted_end(sequence), habit = drafts->habit;
    struct ngram_match match =
        drafts->count ? drafts->items[drafts->count - 1].match : (struct ngram_match){0};
    if (match.distance)
        match.length++;
    else
        match = ngram_find(sequence->tokens.ids, end, habit);
    bool nearby =
        habit && match.length && match.distance + NEARBY >= habit && match.distance <= habit + NEARBY;
    return (struct draft_token){sequence->tokens.ids[end - match.distance],
                                grade_of_match(match.length + (nearby ? NEARBY_LENGTH : 0)), match};
}

/* Adds draft tokens up to a limit, for as long as they have at least this chance. */
static bool look_up(const struct scheduler *scheduler, struct sequence *sequence, size_t limit, double least)
{
    while (scheduler->info->uses_ngrams && sequence->drafts.count < limit) {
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
    if (!scheduler->info->uses_ngrams || sequence->drafts.draft_limit.most == 0)
        return false;
    struct ngram_match match =
        ngram_find(sequence->tokens.ids, sequence->tokens.count, sequence->drafts.habit);
    return is_forced(scheduler) ||
           scheduler->draft_policy.hits[grade_of_match(match.length)].value >= PROMISING_CHANCE;
}

struct draft_plan {
    size_t drafts; /* that the sequence should have in all, once its chunk is sent */
    bool followed; /* whether another chunk is likely to follow before this one is back */
};

/* Weighs the draft tokens that were made, and if it `proposes`, those that the speculator could add. */
static struct draft_plan weigh(const struct scheduler *scheduler, const struct decode_batch *batch,
                               const struct sequence *sequence, bool proposes)
{
    const struct draft_policy *draft_policy = &scheduler->draft_policy;
    const struct draft_tokens *drafts = &sequence->drafts;
    size_t first = presumed(sequence), made = drafts->count;
    size_t limit = smaller(max_draft_tokens(scheduler, sequence, batch->count), proposes ? SIZE_MAX : made);
    const struct block_draft *block = scheduler->info->speculator.block;
    if (block && proposes)
        limit = smaller(limit, block->size - 1);
    if (limit < first || is_forced(scheduler))
        return (struct draft_plan){limit, limit > 0 && batch->stages > 1};

    double chances[MOST_UNVERIFIED + 1] = {0}, chance = 1;
    for (size_t i = 0; i <= limit; i++)
        chances[i] = i < made                    ? draft_policy->hits[drafts->items[i].grade].value
                     : has_speculator(scheduler) ? draft_policy->speculator.value
                     : i                         ? chances[i - 1]
                                                 : 0;
    for (size_t i = 0; i < first; i++)
        chance *= chances[i];
    if (first &&
        !draft_policy_favour_ahead(draft_policy, chance, first - smaller(first, made), batch->stages))
        return (struct draft_plan){0};
    size_t count =
        first + draft_policy_choose(draft_policy,
                                    &(struct draft_candidate){chances + first, made - smaller(made, first),
                                                              limit - first, batch->count, batch->stages,
                                                              block ? block->size - 1 : 1});
    chance = 1;
    for (size_t i = first; i <= count; i++)
        chance *= chances[i];
    return (struct draft_plan){count, draft_policy_favour_ahead(draft_policy, chance, 0, batch->stages)};
}

/* In each round the speculator adds one draft token, or a block, to every sequence that wants one and cannot
 * look up a better. */
static bool propose_drafts(struct scheduler *scheduler, const struct decode_batch *batch)
{
    struct sequence *wanting[MOST_SEQUENCES];
    size_t limits[MOST_SEQUENCES];
    for (size_t count = 1; count > 0;) {
        count = 0;
        for (size_t i = 0; i < batch->count; i++) {
            struct sequence *sequence = batch->sequences[i];
            limits[count] = max_draft_tokens(scheduler, sequence, batch->count);
            if (!look_up(scheduler, sequence, limits[count], scheduler->draft_policy.speculator.value))
                return false;
            if (weigh(scheduler, batch, sequence, true).drafts > sequence->drafts.count &&
                proposer_ready(scheduler, sequence))
                wanting[count++] = sequence;
        }
        if (!proposer_propose(scheduler, wanting, limits, count))
            return false;
    }
    return true;
}

bool speculation_plan(struct scheduler *scheduler, struct decode_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        drop_spare_lookups(batch->sequences[i]);
    if (has_speculator(scheduler) && !propose_drafts(scheduler, batch))
        return false;
    for (size_t i = 0; i < batch->count; i++) {
        struct sequence *sequence = batch->sequences[i];
        if (!look_up(scheduler, sequence, max_draft_tokens(scheduler, sequence, batch->count), 0))
            return false;
        struct draft_plan draft_plan = weigh(scheduler, batch, sequence, false);
        size_t end = sequence->tokens.count + draft_plan.drafts;
        batch->ends[i] =
            smaller(end, sequence_checkpoint_states(scheduler, sequence, end - !draft_plan.followed) + 1);
    }
    return true;
}

void speculation_verify(struct scheduler *scheduler, struct sequence *sequence, size_t known)
{
    struct draft_tokens *drafts = &sequence->drafts;
    const struct draft_token *draft = drafts->items;
    bool tried = drafts->count > 0 && sequence->tokens.count > known;
    bool hit = tried && sequence->tokens.ids[known] == draft->token;
    drafts->verified = true;
    if (drafts->count == 0 &&
        sequence->tokens.count > known) /* a step that was queued ahead has this token */
        return;
    if (tried)
        draft_policy_note_token(&scheduler->draft_policy, draft->grade, hit);
    if (!hit) {
        sequence_retract(scheduler, sequence, known);
        return;
    }
    drafts->counts.accepted += sequence->sent > known;
    if (draft->match.length >= COPYING_LENGTH)
        drafts->habit = draft->match.distance;
    memmove(drafts->items, drafts->items + 1, --drafts->count * sizeof *drafts->items);
}
