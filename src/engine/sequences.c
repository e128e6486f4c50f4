#include "engine/sequences.h"

bool sequence_cover(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    const struct keeping *keeping = &scheduler->leader->keeping;
    struct page_list *all = &sequence->lists[REACH_ALL];
    if (keeping->sees_all) {
        prefixes_spare(&scheduler->prefixes, larger(divide_up(end, PAGE_TOKENS), all->count) - all->count);
        if (!pages_cover(&scheduler->pools[REACH_ALL], all, 0, end))
            return false;
    }
    return !keeping->window || pages_cover(&scheduler->pools[REACH_WINDOW], &sequence->lists[REACH_WINDOW],
                                           window_start(sequence->sent, keeping->window), end);
}

size_t scheduler_reusable(const struct scheduler *scheduler, const struct sequence *sequence,
                          const int32_t *tokens, size_t count)
{
    const struct keeping *keeping = &scheduler->leader->keeping;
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
    sequence->assumed = smaller(sequence->assumed, kept);
    sequence->sent = sequence->tokens.count = kept;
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
    scheduler->slots_touched = larger(scheduler->slots_touched, sequence - scheduler->sequences + 1);
    return sequence_cover(scheduler, sequence, count);
}

struct sequence *scheduler_vacancy(const struct scheduler *scheduler)
{
    for (size_t i = 0; i < scheduler->sequence_count; i++)
        if (scheduler->sequences[i].tokens.count == 0 && scheduler->sequences[i].flights == 0)
            return &scheduler->sequences[i];
    return NULL;
}

void sequence_forget_cache(struct scheduler *scheduler, struct sequence *sequence)
{
    for (size_t reach = 0; reach < REACHES; reach++)
        pages_drop(&scheduler->pools[reach], &sequence->lists[reach]);
    sequence->sent = sequence->assumed = sequence->skipped = 0;
}

void scheduler_release(struct scheduler *scheduler, struct sequence *sequence)
{
    if (keeps_prefixes(scheduler))
        prefixes_add(&scheduler->prefixes, cached_of(sequence, sequence->sent), &(struct page_table){0},
                     true);
    sequence_forget_cache(scheduler, sequence);
    sequence->tokens.count = 0;
    sequence->read = NULL;
}

bool sequence_fail(struct scheduler *scheduler, struct sequence *sequence, bool passing)
{
    sequence_forget_cache(scheduler, sequence);
    scheduler_release(scheduler, sequence);
    if (sequence->fail)
        sequence->fail(sequence, passing);
    return sequence->fail;
}
