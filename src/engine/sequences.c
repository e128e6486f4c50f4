#include "engine/sequences.h"

#include "engine/steps.h"

static struct cached_sequence cached_of(struct sequence *sequence, size_t count)
{
    return (struct cached_sequence){sequence->tokens.ids, count, sequence->lists};
}

void replace_slot(struct scheduler *scheduler, uint32_t *held, uint32_t slot)
{
    struct page_pool *pool = &scheduler->pools[POOL_SLOTS];
    if (slot)
        page_share(pool, slot);
    if (*held)
        page_drop(pool, *held);
    *held = slot;
}

/* A window keeps what it would need after a wrong guess, and what a draft that is behind needs. */
bool sequence_cover(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    const struct leader *leader = scheduler->leader;
    const struct cache_spec *keeping = &leader->keeping;
    struct page_list *all = &sequence->lists[REACH_ALL];
    size_t first = smaller(sequence->sent, sequence->tokens.count);
    if (leader->guesser_cost.window)
        first = smaller(first, sequence->drafting.done);
    if (sequence->guesses.count)
        end = larger(end, guessed_end(sequence));
    if (keeping->sees_all) {
        prefixes_spare(&scheduler->prefixes, larger(divide_up(end, PAGE_TOKENS), all->count) - all->count);
        if (!pages_cover(&scheduler->pools[REACH_ALL], all, 0, end))
            return false;
    }
    return !keeping->window || pages_cover(&scheduler->pools[REACH_WINDOW], &sequence->lists[REACH_WINDOW],
                                           window_start(first, keeping->window), end);
}

struct seq_chunk sequence_run(const struct scheduler *scheduler, const struct sequence *sequence, size_t position,
                        size_t end)
{
    const struct state_checkpoints *trail = &sequence->trail;
    struct seq_chunk run = {position, end - position, .slot = sequence - scheduler->sequences,
                      .snapshots = {trail->first, trail->count, trail->slots}, .by_token = true};
    for (size_t reach = 0; reach < REACHES; reach++) {
        const struct page_list *list = &sequence->lists[reach];
        size_t needed = larger(divide_up(end, PAGE_TOKENS), list->first) - list->first;
        run.tables[reach] = (struct page_table){list->first, smaller(list->count, needed), list->pages};
    }
    return run;
}

/* Makes the guesser go on from a position, with whatever its cache has before that. */
static void place_drafting(struct scheduler *scheduler, struct sequence *sequence, size_t position,
                           uint32_t snapshot)
{
    sequence->drafting.done = position;
    buffer_truncate(&sequence->drafting.states, 0);
    replace_slot(scheduler, &sequence->drafting.restored, snapshot);
}

bool sequence_resume(struct scheduler *scheduler, struct sequence *sequence)
{
    size_t position = sequence->sent;
    uint32_t snapshot = 0;
    if (keeps_prefixes(scheduler) && position < sequence->first_wanted &&
        !prefixes_resume(&scheduler->prefixes, cached_of(sequence, sequence->first_wanted), &position,
                         &snapshot))
        return false;
    if (position == sequence->sent)
        return true;
    sequence->skipped += position - sequence->sent;
    sequence->sent = position;
    place_drafting(scheduler, sequence, position, snapshot);
    replace_slot(scheduler, &sequence->restored, 0);
    sequence->restored = snapshot;
    return true;
}

void sequence_keep_pages(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                         const struct page_table *snapshots)
{
    bool ends_prompt = end / PAGE_TOKENS == sequence->first_wanted / PAGE_TOKENS;
    if (keeps_prefixes(scheduler) && end / PAGE_TOKENS > position / PAGE_TOKENS)
        prefixes_add(&scheduler->prefixes, cached_of(sequence, end), snapshots, ends_prompt);
}

bool sequence_add_guess(struct sequence *sequence, struct draft_token guess)
{
    struct tokens *tokens = &sequence->tokens;
    if (!reserve(&tokens->ids, &tokens->capacity, guessed_end(sequence) + 1, sizeof *tokens->ids))
        return false;
    tokens->ids[guessed_end(sequence)] = guess.token;
    sequence->guesses.items[sequence->guesses.count++] = guess;
    return true;
}

static void void_runs(struct scheduler *scheduler, struct sequence *sequence, size_t first)
{
    for (size_t age = 0; age < scheduler->in_flight; age++) {
        const struct inflight_batch *flight = flight_at(scheduler, age);
        for (struct seq_chunk *run = flight->runs; run < flight->runs + flight->run_count; run++)
            if (&scheduler->sequences[run->slot] == sequence && run->count && run->position >= first) {
                run->count = 0;
                sequence->flights--;
            }
    }
}

/* Attention needs nothing more: later tokens write over the keys of wrong ones. */
void sequence_retract(struct scheduler *scheduler, struct sequence *sequence, size_t known)
{
    struct state_checkpoints *trail = &sequence->trail;
    uint32_t state = trail_slot(trail, known - 1);
    sequence->guesses.count = sequence->drafting.linked = 0;
    if (sequence->sent > known) {
        sequence->sent = known;
        replace_slot(scheduler, &sequence->restored, state);
        void_runs(scheduler, sequence, known);
    }
    if (sequence->drafting.done > known)
        place_drafting(scheduler, sequence, known, state);
    while (trail->count && trail->first + trail->count > known)
        replace_slot(scheduler, &trail->slots[--trail->count], 0);
}

static uint32_t *trail_entry(struct sequence *sequence, size_t position)
{
    struct state_checkpoints *trail = &sequence->trail;
    if (trail->count == 0)
        trail->first = smaller(sequence->sent, sequence->tokens.count - 1);
    trail->count = larger(trail->count, position + 1 - trail->first);
    return &trail->slots[position - trail->first];
}

/* A token that was sent without a slot has left no state. The kept prefixes' share stays theirs. */
size_t sequence_lay_trail(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    const struct prefixes *prefixes = &scheduler->prefixes;
    struct page_pool *pool = &scheduler->pools[POOL_SLOTS];
    size_t reserved = prefixes->most[POOL_SLOTS] - prefixes->held[POOL_SLOTS];
    for (size_t position = sequence->tokens.count - 1; prefixes->keeping.recurrent && position < end;
         position++) {
        if (trail_slot(&sequence->trail, position))
            continue;
        if (position < sequence->sent || pages_left(pool) <= reserved)
            return position;
        *trail_entry(sequence, position) = page_take(pool);
    }
    return end;
}

void sequence_mark_trail(struct scheduler *scheduler, struct sequence *sequence, size_t position)
{
    uint32_t *slot = trail_entry(sequence, position);
    if (!*slot)
        *slot = prefixes_take_slot(&scheduler->prefixes);
}

void sequence_trim_trail(struct scheduler *scheduler, struct sequence *sequence, size_t first)
{
    struct state_checkpoints *trail = &sequence->trail, rest = {larger(first, trail->first), .count = 0};
    for (size_t i = 0; i < trail->count; i++)
        if (trail->first + i < first)
            replace_slot(scheduler, &trail->slots[i], 0);
        else
            rest.slots[rest.count++] = trail->slots[i];
    *trail = rest;
}

/* Keeps the cache of only so many tokens, which must be none or all if layers recur. */
static void shorten(struct scheduler *scheduler, struct sequence *sequence, size_t kept)
{
    sequence_retract(scheduler, sequence, sequence->tokens.count);
    sequence_trim_trail(scheduler, sequence, SIZE_MAX);
    void_runs(scheduler, sequence, kept);
    if (kept == 0)
        replace_slot(scheduler, &sequence->restored, 0);
    if (kept == 0 || kept < sequence->drafting.done)
        place_drafting(scheduler, sequence, kept, 0);
    size_t heard =
        (kept - sequence->drafting.done) * scheduler->leader->stage.model->decoder.hidden * sizeof(float);
    buffer_truncate(&sequence->drafting.states, smaller(sequence->drafting.states.size, heard));
    sequence->sent = kept;
    sequence->assumed = smaller(sequence->assumed, kept);
    sequence->guesses.ripe = false;
}

size_t scheduler_reusable(const struct scheduler *scheduler, const struct sequence *sequence,
                          const int32_t *tokens, size_t count)
{
    const struct cache_spec *keeping = &scheduler->leader->keeping;
    size_t kept = 0, most = smaller(count, sequence->sent);
    while (kept < most && sequence->tokens.ids[kept] == tokens[kept])
        kept++;
    /* A recurrent state cannot go back, nor a window to keys that it gave up or never had. */
    bool lost = (keeping->recurrent && kept < sequence->sent) ||
                (keeping->window && kept < sequence->assumed) ||
                window_start(kept, keeping->window) / PAGE_TOKENS < sequence->lists[REACH_WINDOW].first;
    return lost ? 0 : kept;
}

bool scheduler_submit(struct scheduler *scheduler, struct sequence *sequence, const int32_t *tokens,
                      size_t count, size_t first_wanted)
{
    const struct leader *leader = scheduler->leader;
    const struct decoder *decoder = &leader->stage.model->decoder;
    if (!model_check_tokens(leader->stage.model, tokens, count))
        return false;
    if (count > leader->budget.context)
        return failure(
            "%zu tokens are within the model's context of %zu, but memory holds the cache of only %zu", count,
            decoder->context, leader->budget.context);
    size_t kept = scheduler_reusable(scheduler, sequence, tokens, smaller(count, first_wanted));
    shorten(scheduler, sequence, kept);
    sequence->tokens.count = kept;
    sequence->guesses = (struct draft_tokens){0};
    sequence->first_wanted = sequence->unread = first_wanted;
    sequence->setbacks = 0;
    return sequence_cover(scheduler, sequence, kept) &&
           tokens_append(&sequence->tokens, tokens + kept, count - kept);
}

bool scheduler_assume(struct scheduler *scheduler, struct sequence *sequence, const int32_t *tokens,
                      size_t count)
{
    if (!scheduler_submit(scheduler, sequence, tokens, count, 0))
        return false;
    sequence->sent = sequence->assumed = sequence->first_wanted = sequence->unread = count;
    if (scheduler->leader->guesser_cost.window)
        place_drafting(scheduler, sequence, count, 0);
    scheduler->slots_touched = larger(scheduler->slots_touched, sequence - scheduler->sequences + 1);
    return sequence_cover(scheduler, sequence, count);
}

void sequence_forget_cache(struct scheduler *scheduler, struct sequence *sequence)
{
    shorten(scheduler, sequence, 0);
    for (size_t reach = 0; reach < REACHES; reach++)
        pages_drop(&scheduler->pools[reach], &sequence->lists[reach]);
    sequence->skipped = 0;
}

void scheduler_release(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence_retract(scheduler, sequence, sequence->tokens.count);
    if (keeps_prefixes(scheduler))
        prefixes_add(&scheduler->prefixes, cached_of(sequence, sequence->sent), &(struct page_table){0},
                     true);
    sequence_forget_cache(scheduler, sequence);
    sequence->tokens.count = 0;
    sequence->read = NULL;
    sequence->consumer = NULL;
    sequence->held = false;
}

bool sequence_fail(struct scheduler *scheduler, struct sequence *sequence, bool passing)
{
    sequence_forget_cache(scheduler, sequence);
    scheduler_release(scheduler, sequence);
    if (sequence->fail)
        sequence->fail(sequence, passing);
    return sequence->fail;
}
