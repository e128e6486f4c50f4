#include "engine/sequences.h"

#include "engine/steps.h"

void replace_slot(struct scheduler *scheduler, uint32_t *held, uint32_t slot)
{
    struct block_pool *pool = &scheduler->pools[POOL_SLOTS];
    if (slot)
        page_share(pool, slot);
    if (*held)
        page_drop(pool, *held);
    *held = slot;
}

/* A window keeps what it would need after a wrong draft token, and what a draft model that is behind needs.
 */
bool sequence_cover(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    const struct cache_spec *cache_spec = &scheduler->info->cache_spec;
    struct page_list *all = &sequence->lists[CACHE_GROUP_FULL];
    size_t first = smaller(sequence->sent, sequence->tokens.count);
    if (scheduler->info->speculator.window)
        first = smaller(first, sequence->proposer.done);
    if (sequence->drafts.count)
        end = larger(end, drafted_end(sequence));
    if (cache_spec->sees_all) {
        prefix_cache_spare(&scheduler->prefix_cache,
                           larger(divide_up(end, PAGE_TOKENS), all->count) - all->count);
        if (!pages_cover(&scheduler->pools[CACHE_GROUP_FULL], all, 0, end))
            return false;
    }
    return !cache_spec->window ||
           pages_cover(&scheduler->pools[CACHE_GROUP_WINDOW], &sequence->lists[CACHE_GROUP_WINDOW],
                       window_start(first, cache_spec->window), end);
}

struct seq_chunk sequence_chunk(const struct scheduler *scheduler, const struct sequence *sequence,
                                size_t position, size_t end)
{
    const struct state_checkpoints *checkpoints = &sequence->checkpoints;
    struct seq_chunk chunk = {position, end - position, .slot = sequence - scheduler->sequences,
                              .snapshots = {checkpoints->first, checkpoints->count, checkpoints->slots},
                              .by_token = true};
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
        const struct page_list *list = &sequence->lists[cache_group];
        size_t needed = larger(divide_up(end, PAGE_TOKENS), list->first) - list->first;
        chunk.tables[cache_group] =
            (struct page_table){list->first, smaller(list->count, needed), list->pages};
    }
    return chunk;
}

/* Makes the speculator go on from a position, with whatever its cache has before that. */
static void place_proposer(struct scheduler *scheduler, struct sequence *sequence, size_t position,
                           uint32_t snapshot)
{
    sequence->proposer.done = position;
    buffer_truncate(&sequence->proposer.states, 0);
    replace_slot(scheduler, &sequence->proposer.restored, snapshot);
}

void sequence_skip_to(struct scheduler *scheduler, struct sequence *sequence, size_t position,
                      uint32_t snapshot)
{
    sequence->skipped += position - sequence->sent;
    sequence->sent = position;
    place_proposer(scheduler, sequence, position, snapshot);
    replace_slot(scheduler, &sequence->restored, 0);
    sequence->restored = snapshot;
}

bool sequence_resume(struct scheduler *scheduler, struct sequence *sequence)
{
    size_t position = sequence->sent;
    uint32_t snapshot = 0;
    if (has_prefix_cache(scheduler) && position < sequence->first_wanted &&
        !prefix_cache_resume(&scheduler->prefix_cache, cached_of(sequence, sequence->first_wanted), &position,
                             &snapshot))
        return false;
    if (position > sequence->sent)
        sequence_skip_to(scheduler, sequence, position, snapshot);
    return true;
}

void sequence_keep_pages(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                         const struct page_table *snapshots)
{
    bool ends_prompt = end / PAGE_TOKENS == sequence->first_wanted / PAGE_TOKENS;
    if (has_prefix_cache(scheduler) && end / PAGE_TOKENS > position / PAGE_TOKENS)
        prefix_cache_add(&scheduler->prefix_cache, cached_of(sequence, end), snapshots, ends_prompt);
}

bool sequence_add_draft(struct sequence *sequence, struct draft_token draft)
{
    struct tokens *tokens = &sequence->tokens;
    if (!reserve(&tokens->ids, &tokens->capacity, drafted_end(sequence) + 1, sizeof *tokens->ids))
        return false;
    tokens->ids[drafted_end(sequence)] = draft.token;
    sequence->drafts.items[sequence->drafts.count++] = draft;
    return true;
}

static void void_chunks(struct scheduler *scheduler, struct sequence *sequence, size_t first)
{
    for (size_t age = 0; age < scheduler->in_flight; age++) {
        const struct inflight_batch *inflight = inflight_at(scheduler, age);
        for (struct seq_chunk *chunk = inflight->chunks; chunk < inflight->chunks + inflight->chunk_count;
             chunk++)
            if (&scheduler->sequences[chunk->slot] == sequence && chunk->count && chunk->position >= first) {
                chunk->count = 0;
                sequence->inflight_batches--;
            }
    }
}

/* Attention needs nothing more: later tokens write over the keys of wrong ones. */
void sequence_retract(struct scheduler *scheduler, struct sequence *sequence, size_t known)
{
    struct state_checkpoints *checkpoints = &sequence->checkpoints;
    uint32_t state = checkpoint_slot(checkpoints, known - 1);
    sequence->drafts.count = sequence->proposer.linked = 0;
    if (sequence->sent > known) {
        sequence->sent = known;
        replace_slot(scheduler, &sequence->restored, state);
        void_chunks(scheduler, sequence, known);
    }
    if (sequence->proposer.done > known)
        place_proposer(scheduler, sequence, known, state);
    while (checkpoints->count && checkpoints->first + checkpoints->count > known)
        replace_slot(scheduler, &checkpoints->slots[--checkpoints->count], 0);
}

static uint32_t *checkpoint_entry(struct sequence *sequence, size_t position)
{
    struct state_checkpoints *checkpoints = &sequence->checkpoints;
    if (checkpoints->count == 0)
        checkpoints->first = smaller(sequence->sent, sequence->tokens.count - 1);
    checkpoints->count = larger(checkpoints->count, position + 1 - checkpoints->first);
    return &checkpoints->slots[position - checkpoints->first];
}

/* A token that was sent without a slot has left no state. The prefix cache's share stays its own. */
size_t sequence_checkpoint_states(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    const struct prefix_cache *prefix_cache = &scheduler->prefix_cache;
    struct block_pool *pool = &scheduler->pools[POOL_SLOTS];
    size_t reserved = prefix_cache->most[POOL_SLOTS] - prefix_cache->held[POOL_SLOTS];
    for (size_t position = sequence->tokens.count - 1; prefix_cache->cache_spec.recurrent && position < end;
         position++) {
        if (checkpoint_slot(&sequence->checkpoints, position))
            continue;
        if (position < sequence->sent || pages_left(pool) <= reserved)
            return position;
        *checkpoint_entry(sequence, position) = page_take(pool);
    }
    return end;
}

void sequence_checkpoint_state(struct scheduler *scheduler, struct sequence *sequence, size_t position)
{
    uint32_t *slot = checkpoint_entry(sequence, position);
    if (!*slot)
        *slot = prefix_cache_take_slot(&scheduler->prefix_cache);
}

void sequence_trim_checkpoints(struct scheduler *scheduler, struct sequence *sequence, size_t first)
{
    struct state_checkpoints *checkpoints = &sequence->checkpoints,
                             rest = {larger(first, checkpoints->first), .count = 0};
    for (size_t i = 0; i < checkpoints->count; i++)
        if (checkpoints->first + i < first)
            replace_slot(scheduler, &checkpoints->slots[i], 0);
        else
            rest.slots[rest.count++] = checkpoints->slots[i];
    *checkpoints = rest;
}

/* Keeps the KV cache of only so many tokens, which must be none or all if layers recur. */
static void shorten(struct scheduler *scheduler, struct sequence *sequence, size_t kept)
{
    sequence_retract(scheduler, sequence, sequence->tokens.count);
    sequence_trim_checkpoints(scheduler, sequence, SIZE_MAX);
    void_chunks(scheduler, sequence, kept);
    if (kept == 0)
        replace_slot(scheduler, &sequence->restored, 0);
    if (kept == 0 || kept < sequence->proposer.done)
        place_proposer(scheduler, sequence, kept, 0);
    size_t heard =
        (kept - sequence->proposer.done) * scheduler->info->model->decoder.state_width * sizeof(float);
    buffer_truncate(&sequence->proposer.states, smaller(sequence->proposer.states.size, heard));
    sequence->sent = kept;
    sequence->assumed = smaller(sequence->assumed, kept);
    sequence->drafts.verified = false;
}

size_t scheduler_reusable(const struct scheduler *scheduler, const struct sequence *sequence,
                          struct prompt prompt)
{
    const struct cache_spec *cache_spec = &scheduler->info->cache_spec;
    size_t kept = 0, most = smaller(smaller(prompt.count, sequence->sent),
                                    image_spans_mismatch(&sequence->images, prompt.images));
    while (kept < most && sequence->tokens.ids[kept] == prompt.tokens[kept])
        kept++;
    /* A recurrent state cannot go back, nor a window to keys that it gave up or never had. */
    bool lost =
        (cache_spec->recurrent && kept < sequence->sent) ||
        (cache_spec->window && kept < sequence->assumed) ||
        window_start(kept, cache_spec->window) / PAGE_TOKENS < sequence->lists[CACHE_GROUP_WINDOW].first;
    return lost ? 0 : kept;
}

bool scheduler_submit(struct scheduler *scheduler, struct sequence *sequence, struct prompt prompt,
                      size_t first_wanted)
{
    const int32_t *tokens = prompt.tokens;
    size_t count = prompt.count;
    const struct decoder *decoder = &scheduler->info->model->decoder;
    if (!model_check_tokens(scheduler->info->model, tokens, count) ||
        !model_check_images(scheduler->info->model, prompt.images))
        return false;
    if (count > scheduler->info->budget.context)
        return failure(
            "%zu tokens are within the model's context of %zu, but memory holds the KV cache of only %zu",
            count, decoder->context, scheduler->info->budget.context);
    size_t kept = scheduler_reusable(scheduler, sequence,
                                     (struct prompt){tokens, smaller(count, first_wanted), prompt.images});
    shorten(scheduler, sequence, kept);
    sequence->tokens.count = kept;
    sequence->drafts = (struct draft_tokens){0};
    sequence->first_wanted = sequence->unread = first_wanted;
    sequence->retries = sequence->awaits_image = 0;
    return image_spans_copy(&sequence->images, prompt.images) && sequence_cover(scheduler, sequence, kept) &&
           tokens_append(&sequence->tokens, tokens + kept, count - kept);
}

bool scheduler_assume(struct scheduler *scheduler, struct sequence *sequence, struct prompt prompt)
{
    size_t count = prompt.count;
    if (!scheduler_submit(scheduler, sequence, prompt, 0))
        return false;
    sequence->sent = sequence->assumed = sequence->first_wanted = sequence->unread = count;
    if (scheduler->info->speculator.window)
        place_proposer(scheduler, sequence, count, 0);
    scheduler->slots_touched = larger(scheduler->slots_touched, sequence - scheduler->sequences + 1);
    return sequence_cover(scheduler, sequence, count);
}

void sequence_forget_cache(struct scheduler *scheduler, struct sequence *sequence)
{
    shorten(scheduler, sequence, 0);
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
        pages_drop(&scheduler->pools[cache_group], &sequence->lists[cache_group]);
    sequence->skipped = 0;
    sequence->disk_stage = DISK_UNASKED;
}

void scheduler_release(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence_retract(scheduler, sequence, sequence->tokens.count);
    if (has_prefix_cache(scheduler))
        prefix_cache_add(&scheduler->prefix_cache, cached_of(sequence, sequence->sent),
                         &(struct page_table){0}, true);
    sequence_forget_cache(scheduler, sequence);
    sequence->tokens.count = sequence->images.count = 0;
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
