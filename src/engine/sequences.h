/* Inside the scheduler: one sequence's tokens, pages and states, apart from the steps that compute them. */
#pragma once

#include "engine/scheduler.h"

static inline bool has_prefix_cache(const struct scheduler *scheduler)
{
    return scheduler->prefix_cache.most[CACHE_GROUP_FULL] > 0;
}

static inline struct cached_sequence cached_of(struct sequence *sequence, size_t count)
{
    return (struct cached_sequence){sequence->tokens.ids, count, sequence->lists, &sequence->images};
}

static inline size_t waiting_in(const struct sequence *sequence)
{
    return sequence->tokens.count - smaller(sequence->sent, sequence->tokens.count);
}

static inline size_t drafted_end(const struct sequence *sequence)
{
    return sequence->tokens.count + sequence->drafts.count;
}

/* The most draft tokens that a sequence has, and the most tokens that its speculator is behind. Both together
 * fit a step, and so the pages that a window is given. */
static inline size_t unverified_limit(const struct scheduler *scheduler)
{
    return smaller(MOST_UNVERIFIED, scheduler->info->budget.capacity.rows / 2);
}

/* Drops the slot that `*held` is, if any, and shares another, which may be 0 too. */
void replace_slot(struct scheduler *scheduler, uint32_t *held, uint32_t slot);

/* Gives the sequence the pages with which to compute up to `end`. */
bool sequence_cover(struct scheduler *scheduler, struct sequence *sequence, size_t end);

/* A chunk that takes the snapshots of the state checkpoints. It lasts until the sequence is next covered. */
struct seq_chunk sequence_chunk(const struct scheduler *scheduler, const struct sequence *sequence,
                                size_t position, size_t end);

/* For a sequence whose pages hold the tokens up to there. It takes the hold on a snapshot; with 0, the state
 * is in its own slot. */
void sequence_skip_to(struct scheduler *scheduler, struct sequence *sequence, size_t position,
                      uint32_t snapshot);

/* Skips ahead in a prompt, if a prefix of it was kept. */
bool sequence_resume(struct scheduler *scheduler, struct sequence *sequence);

/* Adds to the prefix cache, if a page ends between these positions. */
void sequence_keep_pages(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                         const struct page_table *snapshots);

bool sequence_add_draft(struct sequence *sequence, struct draft_token draft);

/* Drops all draft tokens, and goes back to where no more than the first `known` tokens were sent. Chunks
 * beyond those become void. */
void sequence_retract(struct scheduler *scheduler, struct sequence *sequence, size_t known);

static inline uint32_t checkpoint_slot(const struct state_checkpoints *checkpoints, size_t position)
{
    return position - checkpoints->first < checkpoints->count
               ? checkpoints->slots[position - checkpoints->first]
               : 0;
}

/* Takes slots for the states to go back to, from that after the last known token up to `end`. Returns how far
 * it has them. */
size_t sequence_checkpoint_states(struct scheduler *scheduler, struct sequence *sequence, size_t end);

/* Takes one of the prefix cache's slots for the state after an unsent token, if it can. */
void sequence_checkpoint_state(struct scheduler *scheduler, struct sequence *sequence, size_t position);

void sequence_trim_checkpoints(struct scheduler *scheduler, struct sequence *sequence, size_t first);

/* Drops its pages, and keeps its tokens. */
void sequence_forget_cache(struct scheduler *scheduler, struct sequence *sequence);

/* Empties it, and tells its listener the thread's error. Returns whether the run goes on. */
bool sequence_fail(struct scheduler *scheduler, struct sequence *sequence, bool passing);
